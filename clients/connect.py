"""Finds a model on its servers."""

import asyncio
from collections.abc import Sequence

from loomwork.clients.errors import BadReply, JobError, RequestRejected, ServerDown
from loomwork.clients.http import Transport
from loomwork.clients.model import Model
from loomwork.clients.pool import Patience, ReplicaPool
from loomwork.clients.replica import Replica
from loomwork.clients.tasks import gather
from loomwork.clients.vllm import VllmClient, list_models
from loomwork.clients.wire import ModelCard

# A mistyped URL should fail in seconds, so the start of a run has little patience.
_START_ATTEMPTS = 4
_START_DELAY_SECONDS = 0.5
_LISTING_TIMEOUT_SECONDS = 10.0


async def connect(
    name: str | None,
    transports: Sequence[Transport],
    patience: Patience,
    max_in_flight: int | None = None,
) -> Model:
    """Find a model on every server. With no name, the first server must have only one."""
    cards, forms = [], set()
    listings = await gather(_list_models(transport) for transport in transports)
    for transport, listing in zip(transports, listings, strict=True):
        served = {card.id: card for card in listing}
        if name is None and len(served) == 1:
            [name] = served
        if name not in served:
            wanted = "name one with --model" if name is None else f"not {name}"
            raise JobError(f"{transport.url} serves {', '.join(served) or 'nothing'}: {wanted}")
        card = served[name]
        forms.add(card.quantize)
        if len(forms) > 1:
            raise JobError(f"{transport.url} quantises {name} otherwise than the servers before it")
        # vLLM gives no length for a LoRA adapter, which has that of the model beside it.
        lengths = [other.max_model_len for other in (card, *listing) if other.max_model_len]
        if not lengths:
            raise JobError(f"{transport.url} gives no max_model_len: it must be vLLM or Loomwork")
        cards.append(
            (lengths[0], Replica(VllmClient(transport, name), max_in_flight or card.max_in_flight))
        )
    assert name is not None
    pool = ReplicaPool([replica for _, replica in cards], patience)
    return Model(name, pool, min(length for length, _ in cards), card.task, card.quantize)


async def _list_models(transport: Transport) -> list[ModelCard]:
    for attempt in range(_START_ATTEMPTS):
        await asyncio.sleep(_START_DELAY_SECONDS if attempt else 0)
        try:
            async with asyncio.timeout(_LISTING_TIMEOUT_SECONDS):
                return await list_models(transport)
        except TimeoutError:
            fault = f"{transport.url} does not answer"
        except (ServerDown, BadReply, RequestRejected) as error:
            fault = str(error)
    raise JobError(f"cannot use the server: {fault}")
