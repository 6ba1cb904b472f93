"""vLLM's /pooling, spoken to one server."""

from collections.abc import Sequence
from typing import Any

from loomwork.clients.pooling_wire import Pooling, PoolingRequest
from loomwork.clients.requests import Prompt, Reading
from loomwork.clients.token_logits import TokenLogits
from loomwork.clients.vllm import VllmClient


async def read_token_logits(
    client: VllmClient, prompts: Sequence[Prompt], query: TokenLogits
) -> list[Reading]:
    """Only `token_head.find_token_head` shows that a server really gives logits."""
    # A text comes only from a health check, and has no known places.
    listed = [each if isinstance(each, tuple) else (query.token_id,) for each in prompts]
    reply = await pool(client, listed, False, query.token_id)
    readings = []
    for prompt, pooled in zip(listed, reply.data, strict=True):
        places, rows = [i for i, each in enumerate(prompt) if each == query.token_id], pooled.data
        if len(rows) == len(prompt):
            rows = [rows[place] for place in places]
        if len(rows) != len(places):
            raise client.bad_reply(
                f"outputs for {len(rows)} of {len(prompt)} tokens, where {len(places)} are read"
            )
        if any(len(row) != query.num_outputs for row in rows):
            raise client.bad_reply("the wrong number of a classifier's outputs")
        readings.append(Reading([value for row in rows for value in row], len(prompt)))
    return readings


async def pool(
    client: VllmClient,
    prompts: Sequence[tuple[int, ...]],
    use_activation: bool,
    at_token_id: int | None = None,
) -> Pooling:
    listed: list[Any] = list(prompts)  # tuples of ids encode as arrays
    body = PoolingRequest(
        listed, client.model, "token_classify", False, use_activation, at_token_id=at_token_id
    )
    reply = await client.transport.call("/pooling", body, Pooling)
    client.usage.prompt_tokens += reply.usage.prompt_tokens
    reply.data.sort(key=lambda each: each.index)
    if [each.index for each in reply.data] != list(range(len(prompts))):
        raise client.bad_reply(f"{len(reply.data)} results where {len(prompts)} were asked for")
    return reply
