"""Finds what a token classifier's servers report, and that they give it as logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from loomwork.clients.class_head import Head, ask_each_replica, find_activation
from loomwork.clients.errors import BadReply, JobError, Refused, RequestRejected, ServerError
from loomwork.clients.model import Model
from loomwork.clients.vllm import VllmClient
from loomwork.clients.vllm_pooling import pool

_TRIAL_STEPS = ("Two and two make four", "So I am a teapot", "Yes")


@dataclass(frozen=True)
class TokenHead:
    outputs: Head
    is_stepwise: bool  # its servers report the separator's places, and no others
    bos_token: str | None  # None unless a server says


async def find_token_head(model: Model, separator_ids: Sequence[int]) -> TokenHead:
    """Every replica is tried."""
    first, *others = await ask_each_replica(model, partial(_probe, separator_ids))
    shape = first.outputs.num_outputs, first.is_stepwise
    if any((each.outputs.num_outputs, each.is_stepwise) != shape for each in others):
        raise JobError(f"the servers of {model.name} have different classification heads")
    return first


async def rates_tokens(model: Model) -> bool:
    """Whether a model that has failed as another kind of classifier is one of these."""
    return all(await ask_each_replica(model, _answers))


async def _answers(client: VllmClient) -> bool:
    try:
        await pool(client, [tuple(await client.tokenize(_TRIAL_STEPS[0], False))], False)
    except (Refused, RequestRejected, BadReply):
        return False
    return True


async def _probe(separator_ids: Sequence[int], client: VllmClient) -> TokenHead:
    prompt: list[int] = []
    for step in _TRIAL_STEPS:
        prompt += [*await client.tokenize(step, False), *separator_ids]
    try:
        raw, activated = [await pool(client, [tuple(prompt)], use) for use in (False, True)]
    except ServerError:
        raise  # it may pass, so the pool tries again
    except (Refused, RequestRejected, BadReply) as error:
        raise JobError(
            f"{client.model} is not served as a token classifier. If it gives one score for a "
            f'whole text, set kind = "reward". ({error})'
        ) from error
    logits, values = raw.data[0].data, activated.data[0].data
    if len(logits) not in (len(prompt), prompt.count(separator_ids[-1])):
        raise JobError(
            f"{client.transport.url} reports {client.model} at one token only, which is not the "
            "separator: set scorer.separator to the one that the model was trained with"
        )
    width = len(logits[0])
    if len(values) != len(logits) or not all(0 < len(row) == width for row in logits + values):
        raise JobError(f"{client.transport.url} sent the wrong number of a classifier's outputs")
    await find_activation(client, "/pooling", logits, values)
    # transformers trains every token classifier with a softmax.
    outputs = Head(width, width > 1, dict(enumerate(raw.labels or ())))
    return TokenHead(outputs, len(logits) < len(prompt), raw.bos_token)
