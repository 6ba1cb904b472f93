"""One named model on one or more servers: all that the orchestrator sees of a server."""

from collections.abc import AsyncGenerator, Sequence

from msgspec.structs import replace

from loomwork.clients.errors import BadReply, JobError, RequestRejected
from loomwork.clients.pool import Call, ReplicaPool
from loomwork.clients.replica import Replica
from loomwork.clients.requests import Prompt, Reading, Readout, Sample, Sampling
from loomwork.clients.tasks import gather
from loomwork.clients.tokenizer import RemoteTokenizer
from loomwork.clients.vllm import VllmClient
from loomwork.clients.wire import Choice, Quantize, Task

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
        pool: ReplicaPool[VllmClient],
        context_tokens: int,
        task: Task = "causal",
        quantize: Quantize | None = None,
    ) -> None:
        self.task = task
        self.quantize = quantize
        self.name = name
        self.context_tokens = context_tokens
        self.max_batch_prompts = 1024
        self.tokenizer = RemoteTokenizer(pool)
        self.pool = pool

    async def sample(
        self, prompts: Sequence[Prompt], sampling: Sampling, replica: int | None = None
    ) -> list[list[Sample]]:
        return await self.pool.call(
            lambda client: client.sample(prompts, sampling), replica, _canary(sampling)
        )

    async def read(
        self, prompts: Sequence[Prompt], readout: Readout, replica: int | None = None
    ) -> list[Reading]:
        return await self.pool.call(
            lambda client: client.read(prompts, readout), replica, _canary(readout)
        )

    def stream(self, prompt: list[int], sampling: Sampling) -> AsyncGenerator[Choice]:
        """From the first replica, and never retried, since its pieces have been seen."""
        return self.pool.replicas[0].client.stream(prompt, sampling)

    async def check(self, kind: Sampling | Readout) -> None:
        """Refuse the job now if a replica cannot serve such requests, before every row fails."""

        async def check_replica(client: VllmClient) -> None:
            pool = ReplicaPool([Replica(client)], self.pool.patience)
            for attempts_left in reversed(range(_START_ATTEMPTS)):
                fault = await pool.call(lambda client: _fault_of(_canary(kind), client))
                if fault is None:
                    return
                if not attempts_left:
                    raise JobError(f"a server for {self.name} cannot do this job: {fault}")

        await gather(check_replica(each.client) for each in self.pool.replicas)


def _canary(kind: Sampling | Readout) -> Call[VllmClient, object]:
    """The smallest request of a kind."""
    if isinstance(kind, Readout):
        return lambda client: client.read(_CANARY, kind)
    return lambda client: client.sample(_CANARY, replace(kind, n=1, max_tokens=1, min_tokens=0))


async def _fault_of(send: Call[VllmClient, object], client: VllmClient) -> str | None:
    try:
        await send(client)
    except (BadReply, RequestRejected) as error:
        return str(error)
    return None
