"""vLLM's `prompt_logprobs`, spoken to one server."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Raw, Struct

from loomwork.clients import wire
from loomwork.clients.errors import BadReply
from loomwork.clients.requests import Likelihood, Prompt, Reading
from loomwork.clients.vllm import VllmClient
from loomwork.clients.vllm_replies import Choice, Completion


class _Scored(Choice):
    prompt_logprobs: list[Raw] | None = None  # those before the start are never decoded


class _Entry(Struct, gc=False):
    logprob: float


_decode_position = msgspec.json.Decoder(dict[str, _Entry]).decode


async def read_likelihoods(
    client: VllmClient, prompts: Sequence[Prompt], query: Likelihood
) -> list[Reading]:
    """Each reading has one value, which is 0 for a prompt that ends before the start."""
    fields: dict[str, Any] = {"max_tokens": 1, "temperature": 0.0, "prompt_logprobs": 0}
    choices = await client.complete(
        Completion[_Scored], prompts, n=1, logprobs=None, return_token_ids=False, **fields
    )
    url = client.transport.url
    return [
        _to_reading(url, prompt, choice.prompt_logprobs, max(1, query.start))
        for prompt, choice in zip(prompts, choices, strict=True)
    ]


def _to_reading(url: str, prompt: Prompt, positions: list[Raw] | None, start: int) -> Reading:
    if not positions or (isinstance(prompt, tuple) and len(positions) != len(prompt)):
        raise BadReply(f"{url} sent no `prompt_logprobs`, or the wrong number of them")
    total = 0.0
    for position in positions[start:]:
        try:
            [entry] = _decode_position(position).values()  # the prompt's own token alone
        except (msgspec.DecodeError, ValueError):
            raise BadReply(f"{url} sent `prompt_logprobs` of the wrong shape") from None
        if not wire.is_logprob(entry.logprob):
            raise BadReply(f"{url} sent {entry.logprob} as a log-probability")
        total += entry.logprob
    return Reading([total], len(positions))
