"""Finds a model on its servers."""

from collections.abc import Sequence
from dataclasses import replace

from loomwork.clients.abilities import Dialect
from loomwork.clients.discovery import Served, discover
from loomwork.clients.errors import JobError
from loomwork.clients.http import Transport
from loomwork.clients.model import UNKNOWN_CONTEXT, Model
from loomwork.clients.pool import Patience, ReplicaPool
from loomwork.clients.replica import Replica
from loomwork.clients.startup import Prober
from loomwork.clients.tasks import gather


async def connect(
    name: str | None,
    transports: Sequence[Transport],
    patience: Patience,
    max_in_flight: int | None = None,
    dialect: Dialect | None = None,
    context_tokens: int | None = None,
) -> Model:
    """Find a model on every server. With no name, the first server must have only one."""

    async def find(transport: Transport) -> Served:
        prober = Prober(transport.url, patience.timeout_seconds, patience.outage_seconds)
        return await discover(transport, name, dialect, prober)

    found = [] if name else [await find(transports[0])]
    name = name or found[0].client.model
    found += await gather(find(transport) for transport in transports[len(found) :])
    first = found[0]
    for other in found[1:]:
        _check_alike(first, other)
    replicas = [Replica(each.client, max_in_flight or each.max_in_flight) for each in found]
    lengths = [context_tokens, *(each.context_tokens for each in found)]
    max_choices = min(each.client.abilities.max_choices for each in found)
    return Model(
        name,
        ReplicaPool(replicas, patience),
        min(filter(None, lengths), default=UNKNOWN_CONTEXT),
        first.task,
        first.quantize,
        replace(first.client.abilities, max_choices=max_choices),
    )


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
