"""vLLM's dialect, spoken to one server.

Every reply is checked, because vLLM answers 200 to fields that it does not know. No request
carries `seed`, which can kill its CPU engine. `logprob_token_ids` corrupts the top-k
log-probabilities of other requests in its batch, so those two kinds take turns.
"""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, nullcontext
from typing import Any, Literal

from msgspec import Struct, to_builtins

from loomwork.clients import wire
from loomwork.clients.abilities import VLLM
from loomwork.clients.errors import BadReply
from loomwork.clients.http import Transport
from loomwork.clients.identity import Identity
from loomwork.clients.listing import Card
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
from loomwork.clients.turns import turn
from loomwork.clients.vllm_replies import Choice, Completion, Read, Sampled

# Below this vLLM decodes greedily, and then refuses n > 1.
_MIN_TEMPERATURE = 1e-5


def _sampling_fields(sampling: Sampling) -> dict[str, Any]:
    return {
        "max_tokens": sampling.max_tokens,
        "min_tokens": sampling.min_tokens,
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "min_p": 0.0,
        # So that the text is that of the tokens, as /detokenize gives it.
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
        "repetition_penalty": sampling.repetition_penalty,
        "stop": list(sampling.stop[: wire.MAX_STOP_STRINGS]) or None,
    }


def _added_fields(sampling: Sampling) -> dict[str, Any]:
    return sampling.added_fields(lambda schema: {"structured_outputs": {"json": schema}})


def _with(body: wire.CompletionRequest, added: dict[str, Any] | None) -> Struct | dict[str, Any]:
    return to_builtins(body) | added if added else body


class VllmClient:
    def __init__(self, transport: Transport, model: str, identity: Identity | None = None) -> None:
        self.transport = transport
        self.model = model
        self._identity = identity or Identity(transport, Card(model), ())
        self.usage = Usage()
        self.abilities = VLLM

    async def verify(self) -> None:
        await self._identity.verify()

    async def sample(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[list[Sample]]:
        """`sampling.n` samples for each prompt. Only the first four stop strings are sent."""
        n = sampling.n if sampling.temperature >= _MIN_TEMPERATURE else 1
        fields = _sampling_fields(sampling) | {"trace_top_k": sampling.trace_top_k}
        added = _added_fields(sampling)
        choices = await self.complete(Completion[Sampled], prompts, n=n, added=added, **fields)
        samples = [self._to_sample(choice, sampling) for choice in choices]
        return [samples[i : i + n] * (sampling.n // n) for i in range(0, len(samples), n)]

    async def stream(self, prompt: Prompt, sampling: Sampling) -> AsyncGenerator[wire.Choice]:
        listed: Any = prompt
        fields = _sampling_fields(sampling)
        body = wire.CompletionRequest(listed, model=self.model, stream=True, **fields)
        events = self.transport.events(
            "/v1/completions", _with(body, _added_fields(sampling)), wire.Completion
        )
        async with aclosing(events):
            async for chunk in events:
                for choice in chunk.choices:
                    yield choice

    async def read(self, prompts: Sequence[Prompt], readout: Readout) -> list[Reading]:
        choices = await self.complete(
            Completion[Read],
            prompts,
            n=1,
            max_tokens=1,
            temperature=0.0,
            logprob_token_ids=list(readout.token_ids),
            return_tokens_as_token_ids=True,
            add_special_tokens=readout.add_special_tokens,
        )
        keys = [wire.token_key(token_id) for token_id in readout.token_ids]
        return [self._to_reading(choice, keys) for choice in choices]

    async def tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        body = wire.TokenizeRequest(self.model, text, add_special_tokens=add_special_tokens)
        return await self._tokenize(body)

    async def tokenize_chat(
        self, messages: list[Message], is_open: bool, framing: Framing
    ) -> list[int]:
        body = wire.TokenizeRequest(
            self.model, messages=messages, add_generation_prompt=is_open, **framing
        )
        return await self._tokenize(body)

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        body = wire.DetokenizeRequest(list(token_ids), self.model)
        return (await self.transport.call("/detokenize", body, wire.Detokenized)).prompt

    async def complete[C: Choice](
        self,
        reply_type: type[Completion[C]],
        prompts: Sequence[Prompt],
        n: int,
        added: dict[str, Any] | None = None,
        **fields: Any,
    ) -> list[C]:
        listed: list[Any] = list(prompts)  # tuples of ids encode as arrays
        fields = {"logprobs": 0, "return_token_ids": True} | fields
        body = wire.CompletionRequest(listed, model=self.model, n=n, **fields)
        kind = "named" if body.logprob_token_ids else "top-k" if body.logprobs else None
        async with turn(self.transport.url, kind) if kind else nullcontext():
            reply = await self.transport.call("/v1/completions", _with(body, added), reply_type)
        if reply.usage:
            self.usage.prompt_tokens += reply.usage.prompt_tokens
            self.usage.generated_tokens += reply.usage.completion_tokens
        await self._identity.check_reply(reply.model)
        choices = sorted(reply.choices, key=lambda choice: choice.index)
        if [choice.index for choice in choices] != list(range(len(prompts) * n)):
            raise self.bad_reply(f"{len(choices)} choices where {len(prompts) * n} were asked for")
        return choices

    async def _tokenize(self, body: wire.TokenizeRequest) -> list[int]:
        reply = await self.transport.call("/tokenize", body, wire.Tokenized)
        if len(reply.tokens) != reply.count:
            raise self.bad_reply(f"{len(reply.tokens)} tokens where it counts {reply.count}")
        return reply.tokens

    def _to_sample(self, choice: Sampled, sampling: Sampling) -> Sample:
        ids, logprobs, max_tokens = choice.token_ids, choice.logprobs, sampling.max_tokens
        if not ids or logprobs is None:
            raise self.bad_reply("no token ids or no log-probabilities")
        if not len(ids) == len(logprobs.tokens) == len(logprobs.token_logprobs) <= max_tokens:
            raise self.bad_reply("the wrong number of tokens or log-probabilities")
        self.check_logprobs(logprobs.token_logprobs)
        routing, trace = choice.routing, tuple(map(bytes, choice.trace))
        is_traced = bool(sampling.trace_top_k)
        if (routing and len(routing) != len(ids)) or len(trace) != len(ids) * is_traced:
            raise self.bad_reply("a pair's routes or trace for the wrong number of tokens")
        text, ends_mid_character = choice.text, False
        finish: Literal["eos", "stop", "length"]
        if isinstance(choice.stop_reason, str):
            text, finish = text + choice.stop_reason, "stop"
        elif choice.finish_reason == "stop":
            finish = "eos"
        else:
            # A token that ends inside a character is listed as "" or U+FFFD. Its text is withheld.
            finish, last = "length", logprobs.tokens[-1]
            ends_mid_character = not (last and REPLACEMENT not in last and text.endswith(last))
        values, pieces = logprobs.token_logprobs, tuple(logprobs.tokens) if routing else ()
        return Sample(text, ids, values, finish, ends_mid_character, 0, routing, trace, pieces)

    def _to_reading(self, choice: Read, keys: list[str]) -> Reading:
        num_prompt_tokens = choice.num_prompt_tokens
        if not (choice.logprobs and choice.logprobs.top_logprobs and num_prompt_tokens):
            raise self.bad_reply("no token ids or no log-probabilities")
        try:
            logprobs = list(map(choice.logprobs.top_logprobs[0].__getitem__, keys))
        except KeyError:
            raise self.bad_reply("no values for `logprob_token_ids`, which a judge needs") from None
        self.check_logprobs(logprobs)
        return Reading(logprobs, num_prompt_tokens)

    def check_logprobs(self, logprobs: list[float]) -> None:
        for value in (min(logprobs), max(logprobs)):  # JSON has no NaN
            if not wire.LOGPROB_FLOOR < value <= wire.LOGPROB_CEILING:
                raise self.bad_reply(f"{value} as a log-probability")

    def bad_reply(self, what: str) -> BadReply:
        return BadReply(f"{self.transport.url} sent {what}")
