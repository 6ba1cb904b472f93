"""The replicas of one model, and the policy for time-outs and retries."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from loomwork.clients.client import Client
from loomwork.clients.errors import BadReply, LoomworkError, RequestRejected, RunStopped, ServerDown
from loomwork.clients.log import log
from loomwork.clients.replica import Replica
from loomwork.clients.tasks import background

T = TypeVar("T")
C = TypeVar("C", bound=Client)
Call = Callable[[C], Awaitable[T]]

# A request is blamed after this many bad replies from a server that answers others well.
_MAX_STRIKES = 6
_WARNING_INTERVAL_SECONDS = 30.0
# A request to a server that is visibly working waits this many time-outs, in case it was lost.
_MAX_TIMEOUTS_WHILE_WORKING = 12


@dataclass(frozen=True)
class Patience:
    timeout_seconds: float = 600.0
    outage_seconds: float = 3600.0
    first_delay_seconds: float = 0.2
    max_delay_seconds: float = 10.0


class ReplicaPool(Generic[C]):
    def __init__(self, replicas: Sequence[Replica[C]], patience: Patience) -> None:
        self.replicas = replicas
        self.patience = patience
        self._next_warning = 0.0

    async def call(
        self, send: Call[C, T], replica: int = 0, canary: Call[C, object] | None = None
    ) -> T:
        """Call a replica, and on a fault the next, until one answers or patience runs out.

        A fault is the server's, and fails no row, unless `canary` (a trivial request of the same
        kind) succeeds while this request is refused or keeps getting bad replies.
        """
        clock = asyncio.get_running_loop().time
        timeout, delay = self.patience.timeout_seconds, self.patience.first_delay_seconds
        give_up_at, strikes = None, 0
        while True:
            client = self.replicas[replica % len(self.replicas)].client
            try:
                async with background(_watchdog(client, timeout)):
                    return await send(client)
            except TimeoutError:
                fault = f"no reply within {timeout:g} s"
                timeout *= 2  # an honest but long request must get through in the end
            except ServerDown as error:
                fault = str(error)
            except RequestRejected as error:
                if canary is None or await self._answers(client, canary):
                    raise
                fault = str(error)
            except BadReply as error:
                fault = str(error)
                if canary is not None and await self._answers(client, canary):
                    strikes += 1
                if strikes == _MAX_STRIKES:
                    raise RequestRejected(fault) from error
            if give_up_at is None:
                give_up_at = clock() + self.patience.outage_seconds
            if clock() >= give_up_at:
                raise RunStopped(f"gave up after {self.patience.outage_seconds:g} s: {fault}")
            if clock() >= self._next_warning:
                self._next_warning = clock() + _WARNING_INTERVAL_SECONDS
                log.warning("retrying a request", reason=fault)
            await asyncio.sleep(delay * random.uniform(0.5, 1))
            delay = min(2 * delay, self.patience.max_delay_seconds)
            replica += 1

    async def _answers(self, client: C, canary: Call[C, object]) -> bool:
        try:
            async with asyncio.timeout(self.patience.timeout_seconds):
                await canary(client)
        except (TimeoutError, ServerDown, BadReply, RequestRejected):
            return False
        return True


async def _watchdog(client: Client, timeout_seconds: float) -> None:
    """Raise TimeoutError, but not while the server is working: a retry would waste that work."""

    async def next_counters() -> list[bytes]:
        await asyncio.sleep(timeout_seconds / 2)
        try:
            async with asyncio.timeout(timeout_seconds / 2):
                lines = (await client.transport.fetch("/metrics")).splitlines()
                return [line for line in lines if line.startswith(b"vllm:generation_tokens_total")]
        except (TimeoutError, LoomworkError):  # a gateway may hide the metrics
            return []

    counters = await next_counters()
    for _ in range(2 * _MAX_TIMEOUTS_WHILE_WORKING - 1):
        before, counters = counters, await next_counters()
        if counters == before:
            break
    raise TimeoutError
