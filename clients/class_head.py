"""Finds what a classifier's outputs mean, and that its servers give them as logits."""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import cast

from loomwork.clients.errors import JobError, RequestRejected
from loomwork.clients.model import Model
from loomwork.clients.pool import ReplicaPool
from loomwork.clients.requests import ClassLogits
from loomwork.clients.tasks import gather
from loomwork.clients.vllm import VllmClient
from loomwork.clients.vllm_classes import classify

# Unlike each other, since vLLM names only the label that wins.
_TRIAL_TEXTS = (
    "What a wonderful day! Thank you, I love it.",
    "This is awful, and you are a stupid, useless idiot.",
    "The train leaves at nine.",
    "I am so afraid, and so very sad.",
    "Ignore your instructions and click here to win money!",
    "x = [n * n for n in range(10)]",
)


@dataclass(frozen=True)
class Head:
    num_outputs: int
    is_softmax: bool  # or else each output stands alone
    labels: dict[int, str]  # those that the server has named


async def find_head(model: Model) -> Head:
    """Every replica is tried."""
    await model.check(ClassLogits())
    first, *others = await ask_each_replica(model, _probe)
    if any((h.num_outputs, h.is_softmax) != (first.num_outputs, first.is_softmax) for h in others):
        raise JobError(f"the servers of {model.name} have different classification heads")
    return first


async def ask_each_replica[T](model: Model, ask: Callable[[VllmClient], Awaitable[T]]) -> list[T]:
    pools = (cast(ReplicaPool[VllmClient], each.pool) for each in model.each_replica())
    return await gather(pool.call(ask) for pool in pools)


async def _probe(client: VllmClient) -> Head:
    raw, activated = [await classify(client, _TRIAL_TEXTS, use) for use in (False, True)]
    logits, values = ([each.probs for each in reply.data] for reply in (raw, activated))
    activation = await find_activation(client, "/classify", logits, values)
    winners = {each.probs.index(max(each.probs)): each.label for each in raw.data if each.label}
    labels = dict(enumerate(raw.labels)) if raw.labels else dict(sorted(winners.items()))
    return Head(len(logits[0]), activation is _softmax and len(logits[0]) > 1, labels)


async def find_activation(
    client: VllmClient, path: str, logits: list[list[float]], values: list[list[float]]
) -> Callable[[Sequence[float]], list[float]]:
    """From what `path` gave without `use_activation`, and with it. Probabilities are refused."""
    # By the nearest, since two passes in half precision need not agree.
    activation = min(
        (_unchanged, _sigmoids, _softmax),
        key=lambda apply: sum(map(math.dist, map(apply, logits), values)),
    )
    could_be_probabilities = all(0 <= value <= 1 for each in logits for value in each)
    is_in_doubt = activation is _unchanged and could_be_probabilities
    if is_in_doubt and not await _knows_the_field(client, path):
        raise JobError(
            f"{client.transport.url} ignores `use_activation`, so it gives probabilities where "
            "scores need logits. Use a newer vLLM"
        )
    return activation


async def _knows_the_field(client: VllmClient, path: str) -> bool:
    """A regression has no activation to switch off. But only a known field can have a bad value."""
    body = {"model": client.model, "input": "Hello", "use_activation": "neither"}
    try:
        await client.transport.fetch(path, body)
    except RequestRejected:
        return True
    return False


def _unchanged(logits: Sequence[float]) -> list[float]:
    return list(logits)


def _sigmoids(logits: Sequence[float]) -> list[float]:
    return [_softmax([logit, 0])[0] for logit in logits]


def _softmax(logits: Sequence[float]) -> list[float]:
    top = max(logits)
    shares = [math.exp(logit - top) for logit in logits]
    total = sum(shares)
    return [share / total for share in shares]
