"""An OpenAI-style API with no tokenizer, spoken to one server: SGLang, or a hosted service."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any, Literal

from loomwork.clients import wire
from loomwork.clients.abilities import Abilities, Dialect
from loomwork.clients.errors import BadReply, RequestRejected
from loomwork.clients.identity import Identity
from loomwork.clients.openai_endpoint import Endpoint
from loomwork.clients.openai_wire import Choice, Reply
from loomwork.clients.requests import (
    Dialogue,
    Prompt,
    Reading,
    Readout,
    Sample,
    Sampling,
    estimate_tokens,
    trivial_request,
)
from loomwork.clients.tasks import gather
from loomwork.clients.top_logprobs import reading_from


class OpenAiClient:
    """`endpoints` are one or both routes of a model."""

    def __init__(self, endpoints: Sequence[Endpoint], identity: Identity) -> None:
        first = endpoints[0]
        self.transport, self.model, self.usage = first.transport, first.model, first.usage
        self._endpoints = {endpoint.is_chat: endpoint for endpoint in endpoints}
        self._identity = identity
        routes = {endpoint.is_chat: endpoint.route for endpoint in endpoints}
        text, dialogue = routes.get(False), routes.get(True)
        dialect: Dialect = "openai" if text and dialogue else "completions" if text else "chat"
        max_choices = min(endpoint.max_choices for endpoint in endpoints)
        self.abilities = Abilities(dialect, text, dialogue, max_choices=max_choices)

    async def verify(self) -> None:
        if self._identity.is_listed:
            await self._identity.verify()
        else:
            endpoint = next(iter(self._endpoints.values()))
            await endpoint.complete(*trivial_request(endpoint.is_chat), {})

    async def sample(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[list[Sample]]:
        return await gather(self._sample(prompt, sampling) for prompt in prompts)

    async def read(self, prompts: Sequence[Prompt], readout: Readout) -> list[Reading]:
        return await gather(self._read(prompt, readout) for prompt in prompts)

    async def stream(self, prompt: Prompt, sampling: Sampling) -> AsyncGenerator[wire.Choice]:
        endpoint = self._endpoint_for(prompt)
        fields = endpoint.sampling_fields(sampling) | {"stream": True}
        fields |= {"stop": sampling.stop} if sampling.stop else {}  # nobody else looks for them
        body = endpoint.body(prompt, sampling.max_tokens, fields)
        async with aclosing(self.transport.events(endpoint.path, body, Reply)) as chunks:
            async for chunk in chunks:
                for choice in chunk.choices:
                    if choice.is_refused:
                        raise self._refusal()
                    is_cut = choice.finish_reason == "length"
                    yield wire.Choice(0, choice.content, "length" if is_cut else None)

    async def _sample(self, prompt: Prompt, sampling: Sampling) -> list[Sample]:
        endpoint = self._endpoint_for(prompt)
        n = sampling.n if sampling.temperature else 1
        fields = endpoint.sampling_fields(sampling)
        fields |= {"n": n} if n > 1 else {}
        fields |= endpoint.logprob_fields(1) if endpoint.num_top_tokens else {}
        reply = await self._complete(prompt, sampling.max_tokens, fields)
        if len(reply.choices) != n:
            raise BadReply(f"{self.transport.url} sent {len(reply.choices)} choices, not {n}")
        counted = reply.usage.completion_tokens if reply.usage and n == 1 else None
        samples = [
            _to_sample(choice, counted, sampling.max_tokens, "stop" in fields)
            for choice in reply.choices
        ]
        return samples * (sampling.n // n)

    async def _read(self, prompt: Prompt, readout: Readout) -> Reading:
        endpoint = self._endpoint_for(prompt)
        # At temperature 1 and unfiltered, since some servers report what they sample from.
        fields = endpoint.sampling_fields(Sampling())
        fields |= endpoint.logprob_fields(endpoint.num_top_tokens)
        reply = await self._complete(prompt, 1, fields)
        if (choice := reply.choices[0]).is_refused:
            raise self._refusal()
        if choice.has_lost_a_top_token:
            raise RequestRejected(
                f"{self.transport.url} merges tokens that are spelt alike in its top "
                'log-probabilities, so scores would be wrong. Set scorer.method = "votes"'
            )
        num_prompt_tokens = (reply.usage and reply.usage.prompt_tokens) or estimate_tokens(prompt)
        top = choice.first_top_logprobs
        return reading_from(self.transport.url, top, readout, num_prompt_tokens)

    async def _complete(self, prompt: Prompt, max_tokens: int, fields: dict[str, Any]) -> Reply:
        reply = await self._endpoint_for(prompt).complete(prompt, max_tokens, fields)
        await self._identity.check_reply(reply.model)
        return reply

    def _endpoint_for(self, prompt: Prompt) -> Endpoint:
        return self._endpoints[isinstance(prompt, Dialogue)]

    def _refusal(self) -> RequestRejected:
        return RequestRejected(f"{self.model} refused to answer, or a content filter stopped it")


def _to_sample(choice: Choice, counted: int | None, max_tokens: int, had_stop: bool) -> Sample:
    text, listed = choice.whole_text, choice.token_logprobs
    ended_by = choice.stop_reason if choice.matched_stop is None else choice.matched_stop
    finish: Literal["eos", "stop", "length", "refused"]
    if choice.is_refused:
        finish = "refused"
    elif choice.finish_reason == "length":
        finish = "length"
    elif isinstance(ended_by, str):
        finish, text = "stop", text + ended_by
    else:  # most APIs have one word for a stop string and for the end of a text
        finish = "stop" if had_stop and ended_by is None else "eos"
    if finish == "length":
        num_tokens = counted or max_tokens
    else:
        num_tokens = (
            counted or len(listed) or min(estimate_tokens(choice.thinking + text), max_tokens)
        )
    return Sample(
        text, [], wire.all_or_none(listed), finish, num_tokens=num_tokens, thinking=choice.thinking
    )
