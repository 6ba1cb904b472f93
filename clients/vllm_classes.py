"""vLLM's /classify, spoken to one server."""

from collections.abc import Sequence
from typing import Any

from loomwork.clients import wire
from loomwork.clients.errors import BadReply
from loomwork.clients.requests import ClassLogits, Prompt, Reading, estimate_tokens
from loomwork.clients.vllm import VllmClient


async def read_class_logits(
    client: VllmClient, prompts: Sequence[Prompt], query: ClassLogits
) -> list[Reading]:
    """Only `class_head.find_head` shows that a server really gives logits."""
    reply = await classify(client, prompts, False, query.add_special_tokens)
    # The server counts only the whole list. For token ids, the estimate is exact.
    return [
        Reading(each.probs, estimate_tokens(prompt))
        for each, prompt in zip(reply.data, prompts, strict=True)
    ]


async def classify(
    client: VllmClient,
    prompts: Sequence[Prompt],
    use_activation: bool,
    add_special_tokens: bool = True,
) -> wire.Classification:
    listed: list[Any] = list(prompts)  # tuples of ids encode as arrays
    body = wire.ClassifyRequest(
        client.model, listed, add_special_tokens=add_special_tokens, use_activation=use_activation
    )
    reply = await client.transport.call("/classify", body, wire.Classification)
    client.usage.prompt_tokens += reply.usage.prompt_tokens
    reply.data.sort(key=lambda each: each.index)
    url = client.transport.url
    if [each.index for each in reply.data] != list(range(len(prompts))):
        raise BadReply(f"{url} sent {len(reply.data)} results where {len(prompts)} were asked for")
    if not all(0 < len(each.probs) == reply.data[0].num_classes for each in reply.data):
        raise BadReply(f"{url} sent the wrong number of a classifier's outputs")
    if any(wire.LOGPROB_FLOOR in each.probs for each in reply.data):
        raise BadReply(f"{url} sent {wire.LOGPROB_FLOOR} as a classifier's output")
    return reply
