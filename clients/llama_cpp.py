"""llama.cpp's own API, spoken to one server. Unlike its OpenAI routes, it gives token ids."""

import hashlib
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any, Literal

from msgspec import Struct

from loomwork.clients import wire
from loomwork.clients.abilities import Abilities, Route
from loomwork.clients.errors import BadReply, RequestRejected
from loomwork.clients.http import Transport
from loomwork.clients.identity import Identity
from loomwork.clients.requests import (
    REPLACEMENT,
    Framing,
    Message,
    Prompt,
    Reading,
    Readout,
    Sample,
    Sampling,
    Usage,
)
from loomwork.clients.tasks import gather
from loomwork.clients.top_logprobs import reading_from

_NUM_TOP_TOKENS = 64
# The server runs all output through a chat parser, and answers 500 if it starts inside a
# character, as a step may. This parser matches without reading anything.
_IDLE_PARSER = '{"parsers":[{"type":"epsilon"}],"rules":{},"root":0}'
# Of the ChatML template that the server reports, and applies, for a model that has none.
_STAND_IN_TEMPLATE_SHA256 = "cc145ac597328b60dbce2631dce17c0c84bb6a87b2380cc0473e2e1291965db7"


class _Slot(Struct):
    n_ctx: int


class Props(Struct):
    total_slots: int
    default_generation_settings: _Slot
    chat_template: str = ""


class _Token(Struct):
    token: str
    logprob: float | None
    top_logprobs: list["_Token"] = []


class _Completion(Struct):
    content: str
    tokens: list[int] = []
    stop_type: Literal["eos", "word", "limit", "none"] = "none"
    stopping_word: str = ""
    tokens_evaluated: int = 0
    completion_probabilities: list[_Token] = []
    model: object = None


class _Tokens(Struct):
    tokens: list[int]


class _Text(Struct):
    content: str


def _sampling_fields(sampling: Sampling) -> dict[str, Any]:
    """Everything that the server's command line could have set otherwise, in vLLM's order."""
    return {
        "n_predict": sampling.max_tokens,
        "samplers": ["penalties", "top_k", "temperature", "top_p"],
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "repeat_penalty": sampling.repetition_penalty,
        "repeat_last_n": -1,
        "presence_penalty": 0,
        "frequency_penalty": 0,
        "dynatemp_range": 0,
        "mirostat": 0,
        "seed": -1,
        "stop": sampling.stop,
    } | sampling.added_fields(lambda schema: {"json_schema": schema})


class LlamaCppClient:
    def __init__(self, transport: Transport, model: str, identity: Identity, props: Props) -> None:
        self.transport = transport
        self.model = model
        self._identity = identity
        self.usage = Usage()
        route = Route(frozenset({"top_k", "repetition_penalty"}), "top_logprobs")
        self.abilities = Abilities("llama.cpp", route, max_choices=props.total_slots)
        digest = hashlib.sha256(props.chat_template.encode()).hexdigest()
        self._has_template = bool(props.chat_template) and digest != _STAND_IN_TEMPLATE_SHA256

    async def verify(self) -> None:
        await self._identity.verify()

    async def sample(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[list[Sample]]:
        fields = _sampling_fields(sampling) | {"n_probs": 1}
        replies = await gather(self._complete(prompt, sampling.n, fields) for prompt in prompts)
        return [[_to_sample(choice) for choice in choices] for choices in replies]

    async def stream(self, prompt: Prompt, sampling: Sampling) -> AsyncGenerator[wire.Choice]:
        body = self._body(prompt, _sampling_fields(sampling) | {"stream": True})
        async with aclosing(self.transport.events("/completion", body, _Completion)) as chunks:
            async for chunk in chunks:
                if chunk.stop_type != "none":  # no [DONE] follows
                    is_cut = chunk.stop_type == "limit"
                    yield wire.Choice(0, chunk.content, "length" if is_cut else "stop")
                    return
                yield wire.Choice(0, chunk.content, None)

    async def read(self, prompts: Sequence[Prompt], readout: Readout) -> list[Reading]:
        return await gather(self._read(prompt, readout) for prompt in prompts)

    async def tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        body = {"model": self.model, "content": text, "add_special": add_special_tokens}
        return (await self.transport.call("/tokenize", body, _Tokens)).tokens

    async def tokenize_chat(
        self, messages: list[Message], is_open: bool, framing: Framing
    ) -> list[int]:
        if not self._has_template:
            raise RequestRejected(f"{self.model} has no chat template")
        body = {
            "model": self.model,
            "messages": messages,
            "add_generation_prompt": is_open,
            **framing,
        }
        text = (await self.transport.call("/apply-template", body, wire.Detokenized)).prompt
        # Some builds leave the template's BOS to the tokenizer, and others write it.
        bare, framed = await gather(self.tokenize(text, add) for add in (False, True))
        return bare if bare[:1] == framed[:1] else framed[:1] + bare

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        body = {"model": self.model, "tokens": token_ids}
        return (await self.transport.call("/detokenize", body, _Text)).content

    async def _read(self, prompt: Prompt, readout: Readout) -> Reading:
        if isinstance(prompt, str) and not readout.add_special_tokens:  # text always gets a BOS
            prompt = tuple(await self.tokenize(prompt, False))
        # Nothing is listed beside a token that is part of a character, so a letter is forced.
        # The probabilities are those from before the bias.
        fields = _sampling_fields(Sampling(temperature=0.0))
        fields |= {"n_probs": _NUM_TOP_TOKENS, "logit_bias": [["a", 1000]]}
        [choice] = await self._complete(prompt, 1, fields)
        positions = choice.completion_probabilities[:1]
        top = [(each.token, each.logprob) for first in positions for each in first.top_logprobs]
        return reading_from(self.transport.url, top, readout, choice.tokens_evaluated)

    async def _complete(self, prompt: Prompt, n: int, fields: dict[str, Any]) -> list[_Completion]:
        body = self._body(prompt, fields | {"n_cmpl": n, "return_tokens": True})
        if n == 1:
            choices = [await self.transport.call("/completion", body, _Completion)]
        else:
            choices = await self.transport.call("/completion", body, list[_Completion])
        if len(choices) != n or not all(c.tokens and c.stop_type != "none" for c in choices):
            raise BadReply(f"{self.transport.url} sent too few choices, or an unfinished one")
        self.usage.prompt_tokens += choices[0].tokens_evaluated
        self.usage.generated_tokens += sum(len(choice.tokens) for choice in choices)
        await self._identity.check_reply(choices[0].model)
        return choices

    def _body(self, prompt: Prompt, fields: dict[str, Any]) -> dict[str, Any]:
        return {"model": self.model, "prompt": prompt, "chat_parser": _IDLE_PARSER} | fields


def _to_sample(choice: _Completion) -> Sample:
    text, ids = choice.content, choice.tokens
    # None is listed for a stop string's tokens, or for one that ends inside a character.
    logprobs = wire.all_or_none([token.logprob for token in choice.completion_probabilities])
    if len(logprobs) != len(ids):
        logprobs = []
    if choice.stop_type == "word":
        return Sample(text + choice.stopping_word, ids, logprobs, "stop")
    if choice.stop_type == "eos":
        return Sample(text, ids, logprobs, "eos")
    return Sample(text, ids, logprobs, "length", text.endswith(REPLACEMENT))
