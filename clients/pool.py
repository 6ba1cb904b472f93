"""The replicas of one model, and the policy for faults: wait, retry, move on or give up."""

import asyncio
import itertools
import random
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from loomwork.clients.client import Client
from loomwork.clients.errors import BadReply, Overloaded, RequestRejected, RunStopped, ServerDown
from loomwork.clients.log import log
from loomwork.clients.replica import Replica, now

T = TypeVar("T")
C = TypeVar("C", bound=Client)
Call = Callable[[C], Awaitable[T]]

# A request is blamed after this many bad replies from a server that answers others well.
_MAX_STRIKES = 6
_MAX_OVERLOADS = 5
_WARNING_INTERVAL_SECONDS = 30.0


@dataclass(frozen=True)
class Patience:
    timeout_seconds: float = 600.0
    outage_seconds: float = 3600.0
    first_delay_seconds: float = 0.2
    max_delay_seconds: float = 10.0

    @property
    def quiet_seconds(self) -> float:
        """How long work waits for a replica when another could take it."""
        return min(3 * self.max_delay_seconds, self.timeout_seconds)

    def delay(self, num_faults: int) -> float:
        doubled = self.first_delay_seconds * 2.0 ** min(num_faults, 32)
        return min(doubled, self.max_delay_seconds) * random.uniform(0.5, 1)


class Displaced(Exception):
    """The replica that was named cannot take the request now. The caller places it again."""


class ReplicaPool(Generic[C]):
    """One replica always counts as up, so that requests wait out an outage by retrying on it."""

    def __init__(self, replicas: Sequence[Replica[C]], patience: Patience) -> None:
        self.replicas = replicas
        self.patience = patience
        self.canary: Call[C, object] | None = None  # of the last call to a named replica
        self._turns = itertools.cycle(replicas)
        self._failing_since: float | None = None
        self._next_warning = 0.0

    async def call(
        self, send: Call[C, T], replica: int | None = None, canary: Call[C, object] | None = None
    ) -> T:
        """Call a replica, or any if none is named, until it answers or patience runs out.

        A fault is the server's, and fails no row, unless `canary` (a trivial request of the same
        kind) succeeds while this request is refused or keeps getting bad replies.
        """
        if replica is not None:
            self.canary = canary
        timeout, num_faults, strikes = self.patience.timeout_seconds, 0, 0
        while True:
            chosen = self._any_replica() if replica is None else self.replicas[replica]
            await chosen.rested()
            num_cuts = chosen.window.num_cuts
            try:
                return await self._attempt(chosen, send, timeout)
            except Overloaded as error:
                self._rest(chosen, num_cuts, error)
                if replica is None:
                    continue
                if chosen.is_up:
                    await chosen.rested()
                raise Displaced from None  # to be sent again under the smaller window
            except TimeoutError:
                fault = f"{chosen.client.transport.url} gave no reply within {timeout:g} s"
                is_well = False
                timeout *= 2  # an honest but long request must get through in the end
            except ServerDown as error:
                chosen.is_doubted = True
                fault = str(error)
                is_well = self.can_spare(chosen) and await self.answers(
                    chosen, canary, self.patience.quiet_seconds
                )
            except (RequestRejected, BadReply) as error:
                fault = str(error)
                is_well = await self.answers(chosen, canary, self.patience.timeout_seconds)
                if isinstance(error, RequestRejected) and (is_well or canary is None):
                    raise
                if (strikes := strikes + is_well) == _MAX_STRIKES:
                    raise RequestRejected(fault) from error
            if not is_well:
                self.set_aside(chosen, fault)
            if chosen.is_up:
                self._bear(fault)
                await asyncio.sleep(self.patience.delay(num_faults))
                num_faults += 1
                if not is_well:
                    self.set_aside(chosen, fault)  # another may have come back meanwhile
            if replica is not None and not chosen.is_up:
                raise Displaced

    def can_spare(self, replica: Replica[C]) -> bool:
        return replica.is_up and sum(each.is_up for each in self.replicas) > 1

    def set_aside(self, replica: Replica[C], reason: str) -> None:
        """Its work moves to the others, if there are any."""
        if self.can_spare(replica):
            replica.is_up = False
            replica.is_doubted = True
            log.warning("moving work off a server", reason=reason)

    async def answers(
        self, replica: Replica[C], canary: Call[C, object] | None, timeout_seconds: float
    ) -> bool:
        if canary is None:
            return False
        try:
            async with replica.attempt(timeout_seconds):
                await _verify(replica)
                await canary(replica.client)
        except (TimeoutError, ServerDown, BadReply, RequestRejected):
            return False
        return True

    async def _attempt(self, replica: Replica[C], send: Call[C, T], timeout_seconds: float) -> T:
        async with replica.attempt(timeout_seconds):
            await _verify(replica)
            reply = await send(replica.client)
        self._failing_since = None
        return reply

    def _any_replica(self) -> Replica[C]:
        return next(replica for replica in self._turns if replica.is_up)

    def _rest(self, replica: Replica[C], num_cuts: int, error: Overloaded) -> None:
        replica.window.on_overload(num_cuts)
        replica.num_overloads += now() >= replica.rest_until  # refusals in one burst count once
        asked = error.retry_after_seconds
        # Short, since the smaller window is what takes the load off.
        seconds = max(asked, self.patience.delay(min(replica.num_overloads - 1, 2)))
        replica.rest_until = max(replica.rest_until, now() + seconds)
        if replica.num_overloads >= _MAX_OVERLOADS or asked > self.patience.quiet_seconds:
            self.set_aside(replica, str(error))
        if replica.is_up:
            self._bear(str(error), asked)

    def _bear(self, fault: str, wait_seconds: float = 0.0) -> None:
        """Stop the run if nothing will have been answered for too long."""
        if self._failing_since is None:
            self._failing_since = now()
        if now() + wait_seconds - self._failing_since >= self.patience.outage_seconds:
            waited = f"after {self.patience.outage_seconds:g} s"
            asked = f"on being asked to wait {wait_seconds:g} s"
            raise RunStopped(f"gave up {asked if wait_seconds else waited}: {fault}")
        if now() >= self._next_warning:
            self._next_warning = now() + _WARNING_INTERVAL_SECONDS
            log.warning("retrying a request", reason=fault)


async def _verify(replica: Replica[C]) -> None:
    if replica.is_doubted:
        await replica.client.verify()
        replica.is_doubted = False
