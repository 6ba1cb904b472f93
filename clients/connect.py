"""Finds a model on its servers."""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

from loomwork.clients.abilities import Dialect
from loomwork.clients.client import Speaker
from loomwork.clients.discovery import Served, discover
from loomwork.clients.errors import JobError, LoomworkError, RunStopped, Unreachable
from loomwork.clients.http import Transport
from loomwork.clients.identity import ANY_WEIGHTS, IF_THE_SAME
from loomwork.clients.log import log
from loomwork.clients.model import UNKNOWN_CONTEXT, Model
from loomwork.clients.pool import Patience, ReplicaPool
from loomwork.clients.replica import Replica
from loomwork.clients.requests import Usage
from loomwork.clients.startup import Prober
from loomwork.clients.tasks import gather
from loomwork.clients.window import Window

# That a busy server can hold up the start, if there are others. It joins them later.
_MAX_HOLD_UP_SECONDS = 300.0


async def connect(
    name: str | None,
    transports: Sequence[Transport],
    patience: Patience,
    max_in_flight: int | None = None,
    dialect: Dialect | None = None,
    context_tokens: int | None = None,
    weights: str | None = None,
) -> Model:
    """Find a model on every server that is up. With no name, the first must have only one."""

    async def find(transport: Transport) -> Served:
        seconds = min(patience.outage_seconds, _MAX_HOLD_UP_SECONDS if transports[1:] else math.inf)
        prober = Prober(transport.url, patience.timeout_seconds, seconds)
        return await discover(transport, name, dialect, prober)

    async def try_to_find(transport: Transport) -> Served | LoomworkError:
        try:
            return await find(transport)
        except (Unreachable, RunStopped) as error:
            return error

    async def take_in(replica: Replica[Speaker]) -> None:
        late = await find(replica.client.transport)
        _check_alike(first, late)
        _hold_to(weights, late)
        too_short = (late.context_tokens or UNKNOWN_CONTEXT) < model.context_tokens
        if too_short or late.client.abilities.max_choices < model.abilities.max_choices:
            raise JobError(f"{late.client.transport.url} takes less than the other servers")
        late.identity.min_context_tokens = model.context_tokens
        replica.client, replica.window = late.client, Window(max_in_flight or late.max_in_flight)

    outcomes: list[Served | LoomworkError] = []
    while not name and len(outcomes) < len(transports):
        outcomes.append(outcome := await try_to_find(transports[len(outcomes)]))
        name = outcome.client.model if isinstance(outcome, Served) else None
    outcomes += await gather(try_to_find(transport) for transport in transports[len(outcomes) :])
    if not (found := [each for each in outcomes if isinstance(each, Served)]):
        raise cast(LoomworkError, outcomes[0])
    first = found[0]
    reported = (each.identity.weights for each in found)
    weights = weights or next(filter(None, reported), None)
    replicas = []
    for transport, outcome in zip(transports, outcomes, strict=True):
        if isinstance(outcome, Served):
            _check_alike(first, outcome)
            _hold_to(weights, outcome)
            replicas.append(Replica(outcome.client, max_in_flight or outcome.max_in_flight))
        else:
            log.warning("starting without a server, until it answers", reason=str(outcome))
            replicas.append(_absent(transport, first.client.model, take_in))
    if first.identity.is_self_hosted:
        for replica in replicas:
            replica.trust_seconds = patience.trust_seconds
    lengths = [context_tokens, *(each.context_tokens for each in found)]
    max_choices = min(each.client.abilities.max_choices for each in found)
    model = Model(
        first.client.model,
        ReplicaPool(replicas, patience),
        min(filter(None, lengths), default=UNKNOWN_CONTEXT),
        first.task,
        first.quantize,
        replace(first.client.abilities, max_choices=max_choices),
        weights,
    )
    for each in found:
        each.identity.min_context_tokens = model.context_tokens
    return model


class _AbsentClient:
    """Stands for a server that is yet to be seen. `verify`, which is called first, replaces it."""

    verify: Callable[[], Awaitable[None]]

    def __init__(self, transport: Transport, model: str) -> None:
        self.transport = transport
        self.model = model
        self.usage = Usage()


def _absent(
    transport: Transport, model: str, take_in: Callable[[Replica[Speaker]], Awaitable[None]]
) -> Replica[Speaker]:
    client = _AbsentClient(transport, model)
    replica = Replica(cast(Speaker, client))
    client.verify = partial(take_in, replica)
    replica.is_up = False
    replica.doubt()
    return replica


def _hold_to(weights: str | None, served: Served) -> None:
    """A server that does not say what it has loaded is believed."""
    if not weights:
        return
    identity = served.identity
    if weights != ANY_WEIGHTS and identity.weights not in (None, weights):
        raise JobError(
            f"{served.client.transport.url} serves {served.client.model} with the weights "
            f"{identity.weights}, but this run's are {weights}. {IF_THE_SAME}"
        )
    identity.weights = weights


def _check_alike(first: Served, other: Served) -> None:
    ours, theirs = first.client.abilities, other.client.abilities
    url, name = other.client.transport.url, other.client.model
    if theirs.dialect != ours.dialect:
        raise JobError(
            f"the servers of {name} must be of one dialect, but {first.client.transport.url} "
            f"speaks {ours.dialect} and {url} {theirs.dialect}"
        )
    if theirs != ours:
        raise JobError(f"{url} takes other fields for {name} than the servers before it")
    if other.quantize != first.quantize:
        raise JobError(f"{url} quantises {name} otherwise than the servers before it")
