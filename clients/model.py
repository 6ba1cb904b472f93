"""One named model on one or more servers: all that the orchestrator sees of a server."""

import asyncio
from collections.abc import AsyncGenerator, Sequence

from msgspec.structs import replace

from loomwork.clients.errors import BadReply, JobError, RequestRejected, ServerDown
from loomwork.clients.http import Transport
from loomwork.clients.pool import Call, Patience, ReplicaPool
from loomwork.clients.requests import Prompt, Reading, Readout, Sample, Sampling
from loomwork.clients.tasks import gather
from loomwork.clients.tokenizer import RemoteTokenizer
from loomwork.clients.vllm import VllmClient, list_models
from loomwork.clients.wire import Choice, ModelCard, Quantize, Task

_DEFAULT_IN_FLIGHT = 256
# A mistyped URL should fail in seconds, so the start of a run has little patience.
_START_ATTEMPTS = 4
_START_DELAY_SECONDS = 0.5
_LISTING_TIMEOUT_SECONDS = 10.0
_CANARY = ["Hello"]


class Model:
    def __init__(
        self,
        name: str,
        pool: ReplicaPool,
        context_tokens: int,
        max_in_flight: int,
        task: Task = "causal",
        quantize: Quantize | None = None,
    ) -> None:
        self.task = task
        self.quantize = quantize
        self.name = name
        self.context_tokens = context_tokens
        self.max_in_flight = max_in_flight  # sequences, for each replica
        self.num_replicas = len(pool.replicas)
        self.tokenizer = RemoteTokenizer(pool)
        self._pool = pool

    async def sample(
        self, prompts: Sequence[Prompt], sampling: Sampling, replica: int = 0
    ) -> list[list[Sample]]:
        return await self._pool.call(
            lambda client: client.sample(prompts, sampling), replica, _canary(sampling)
        )

    async def read(
        self, prompts: Sequence[Prompt], readout: Readout, replica: int = 0
    ) -> list[Reading]:
        return await self._pool.call(
            lambda client: client.read(prompts, readout), replica, _canary(readout)
        )

    def stream(self, prompt: list[int], sampling: Sampling) -> AsyncGenerator[Choice]:
        """From the first replica, and never retried, since its pieces have been seen."""
        return self._pool.replicas[0].stream(prompt, sampling)

    async def check(self, kind: Sampling | Readout) -> None:
        """Refuse the job now if a replica cannot serve such requests, before every row fails."""

        async def check_replica(client: VllmClient) -> None:
            pool = ReplicaPool([client], self._pool.patience)
            for attempts_left in reversed(range(_START_ATTEMPTS)):
                fault = await pool.call(lambda client: _fault_of(_canary(kind), client))
                if fault is None:
                    return
                if not attempts_left:
                    raise JobError(f"a server for {self.name} cannot do this job: {fault}")

        await gather(check_replica(client) for client in self._pool.replicas)


def _canary(kind: Sampling | Readout) -> Call[object]:
    """The smallest request of a kind."""
    if isinstance(kind, Readout):
        return lambda client: client.read(_CANARY, kind)
    return lambda client: client.sample(_CANARY, replace(kind, n=1, max_tokens=1, min_tokens=0))


async def _fault_of(send: Call[object], client: VllmClient) -> str | None:
    try:
        await send(client)
    except (BadReply, RequestRejected) as error:
        return str(error)
    return None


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
        cards.append((lengths[0], card.max_in_flight or _DEFAULT_IN_FLIGHT))
    assert name is not None
    context_tokens, advised_in_flight = map(min, zip(*cards, strict=True))
    pool = ReplicaPool([VllmClient(transport, name) for transport in transports], patience)
    return Model(
        name, pool, context_tokens, max_in_flight or advised_in_flight, card.task, card.quantize
    )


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
