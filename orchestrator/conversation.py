"""A talk with a job's generator, one streamed reply at a time."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

from loomwork.clients.errors import JobError, RequestRejected
from loomwork.clients.log import log
from loomwork.clients.model import Model
from loomwork.clients.requests import Dialogue, Framing, Message, Prompt, estimate_tokens
from loomwork.clients.wire import MAX_STOP_STRINGS
from loomwork.orchestrator.access import resolve_chat
from loomwork.orchestrator.generator import settle_sampling
from loomwork.orchestrator.job import Job
from loomwork.orchestrator.models import (
    open_models,
    with_default_model,
)
from loomwork.orchestrator.provider import LocalProvider
from loomwork.orchestrator.settings.models import GeneratorSettings
from loomwork.orchestrator.steps import sampling_for


class Conversation:
    """Without a chat template, each text is continued by itself."""

    def __init__(
        self,
        model: Model,
        settings: GeneratorSettings,
        chat: bool,
        system: str | None,
        framing: Framing,
    ) -> None:
        self.was_cut_off = False
        self._model = model
        self._settings = settings
        self._chat = chat
        self._framing = framing
        self._opening = [{"role": "system", "content": system}] if system else []
        self._turns: list[Message] = []

    def reset(self) -> None:
        self._turns = []

    async def reply_to(self, text: str) -> AsyncGenerator[str]:
        """A reply that is stopped early is remembered as far as it came."""
        turns, prompt = await self._fit([*self._turns, {"role": "user", "content": text}])
        room = self._model.context_tokens - estimate_tokens(prompt)
        max_tokens = min(self._settings.max_tokens, room)
        sampling = sampling_for(self._settings, 1, max_tokens, self._settings.min_tokens)
        reply, self.was_cut_off = "", False
        async with aclosing(self._model.stream(prompt, sampling)) as pieces:
            async for piece in pieces:
                reply += piece.text
                if self._chat:
                    self._turns = [*turns, {"role": "assistant", "content": reply}]
                self.was_cut_off |= piece.finish_reason == "length"
                yield piece.text

    async def _fit(self, turns: list[Message]) -> tuple[list[Message], Prompt]:
        """The latest turns that leave room for a reply, and their prompt."""
        context = self._model.context_tokens
        max_prompt_tokens = max(context - self._settings.max_tokens, context // 2)
        for first in range(0, len(turns), 2):
            prompt = await self._encode(turns[first:])
            if (size := estimate_tokens(prompt)) <= max_prompt_tokens:
                break
        if size >= context:
            raise RequestRejected(f"that is {size} tokens, and the context holds {context}")
        if first:
            log.info("the context is full, so the oldest turns are forgotten", turns=first)
        return turns[first:], prompt

    async def _encode(self, turns: list[Message]) -> Prompt:
        tokenizer = self._model.tokenizer
        if not tokenizer:
            return (
                Dialogue.of(self._opening + turns, self._framing)
                if self._chat
                else turns[-1]["content"]
            )
        messages = await tokenizer.escape_messages(self._opening + turns)
        if self._chat:
            return tuple(await tokenizer.encode_chat(messages, framing=self._framing))
        return tuple(await tokenizer.encode(messages[-1]["content"], add_special_tokens=True))


@asynccontextmanager
async def open_conversation(
    job: Job, system: str | None, provider: LocalProvider, log_file: Path
) -> AsyncIterator[Conversation]:
    if len(job.generator.stop) > MAX_STOP_STRINGS:
        raise JobError(f"a chat can have {MAX_STOP_STRINGS} stop strings at most")
    if job.generator.json_schema is not None:
        raise JobError("a chat cannot validate a reply, so leave out generator.json_schema")
    # A person is waiting, so a server that has gone is reported at once.
    generator = job.generator.model_copy(update={"outage_seconds": 0})
    job = await with_default_model(job.model_copy(update={"generator": generator}), provider)
    async with open_models(job, provider, log_file) as models:
        model = models.by_role["generator"]
        chat = await resolve_chat(model, job.input.chat, "input.chat")
        settings = settle_sampling(job.generator, model, chat)
        if system and not chat:
            raise JobError("a system prompt needs a chat template, and none is in use")
        log.info("ready", model=model.name, chat_template=chat)
        yield Conversation(model, settings, chat, system, job.input.framing)
