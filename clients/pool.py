"""The replicas of one model, and the policy for faults: wait, retry, move on or give up."""

import asyncio
import itertools
import random
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from loomwork.clients.client import Client
from loomwork.clients.errors import (
    JobError,
    LoomworkError,
    Overloaded,
    RequestRejected,
    RunStopped,
    ServerDown,
)
from loomwork.clients.log import log
from loomwork.clients.replica import Replica, now

type Call[C, T] = Callable[[C], Awaitable[T]]

# A request is blamed after this many bad replies from a server that answers others well.
_MAX_STRIKES = 6
_STRIKES_TO_DISPLACE = 2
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


@dataclass
class Pin:
    """Names the replica for a request, and carries what the request brings from earlier ones."""

    replica: int
    num_timeouts: int = 0  # each doubles the next: an honest but long request must get through
    has_recourse: bool = False  # the caller could split the request, or take it elsewhere


class Displaced(Exception):
    """The replica that was named cannot take the request now. The caller places it again."""


class Unwelcome(Exception):
    """The replica that was named answers others, and keeps failing this request."""


class ReplicaPool[C: Client]:
    """One replica always counts as up, so that requests wait out an outage by retrying on it."""

    def __init__(self, replicas: Sequence[Replica[C]], patience: Patience) -> None:
        self.replicas = replicas
        self.patience = patience
        self.canary: Call[C, object] | None = None  # of the last call to a named replica
        self.longest_seconds = 0.0  # that any answer has taken
        self._turns = itertools.cycle(replicas)
        self._failing_since: float | None = None
        self._next_warning = 0.0

    async def call[T](
        self, send: Call[C, T], pin: Pin | None = None, canary: Call[C, object] | None = None
    ) -> T:
        """Call a replica, or any if none is named, until it answers or patience runs out.

        A fault is the server's, and fails no row, unless `canary` (a trivial request of the same
        kind) succeeds while this request is refused or keeps getting bad replies.
        """
        if pin:
            self.canary = canary
        record, num_faults, strikes = pin or Pin(0), 0, 0
        while True:
            replica = self.replicas[pin.replica] if pin else self._any_replica()
            await replica.rested()
            num_cuts = replica.window.num_cuts
            timeout = self.patience.timeout_seconds * 2**record.num_timeouts
            try:
                return await self._attempt(replica, send, timeout)
            except Overloaded as error:
                self._rest(replica, num_cuts, error)
                if not pin:
                    continue
                if replica.is_up:
                    await replica.rested()
                raise Displaced from None  # to be sent again under the smaller window
            except TimeoutError:
                record.num_timeouts += 1
                fault = f"{replica.client.transport.url} gave no reply within {timeout:g} s"
                is_well = self.can_spare(replica) and await self.answers(replica, canary)
            except ServerDown as error:
                fault, replica.is_doubted = str(error), True
                is_worth_asking = self.can_spare(replica) or record.has_recourse
                is_well = is_worth_asking and await self.answers(replica, canary)
                if is_well and (strikes := strikes + 1) >= _STRIKES_TO_DISPLACE:
                    replica.window.on_overload(num_cuts)  # as when a gateway tires of waiting
            except LoomworkError as error:
                fault, is_well = str(error), await self._is_only_this_one(replica, canary, error)
                if is_well and (strikes := strikes + 1) >= _MAX_STRIKES:
                    raise RequestRejected(fault) from error
            if record.has_recourse and strikes >= _STRIKES_TO_DISPLACE:
                raise Unwelcome
            if not is_well:
                self.set_aside(replica, fault)
            if replica.is_up:
                self._bear(fault)
                await asyncio.sleep(self.patience.delay(num_faults))
                num_faults += 1
                if not is_well:
                    self.set_aside(replica, fault)  # another may have come back meanwhile
            if pin and not replica.is_up:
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
        self, replica: Replica[C], canary: Call[C, object] | None, timeout_seconds: float = 0
    ) -> bool:
        if canary is None:
            return False
        try:
            async with replica.attempt(timeout_seconds or self.patience.quiet_seconds):
                await _verify(replica)
                await canary(replica.client)
        except (TimeoutError, LoomworkError):
            return False
        return True

    async def _is_only_this_one(
        self, replica: Replica[C], canary: Call[C, object] | None, error: LoomworkError
    ) -> bool:
        """Whether the replica answers other requests. Raises `error` if a retry cannot help."""
        is_well = not isinstance(error, RunStopped) and await self.answers(
            replica, canary, self.patience.timeout_seconds
        )
        if isinstance(error, RequestRejected) and (is_well or canary is None):
            raise error
        # A refused key, a lost model or an empty account ends a run only on its last replica.
        is_last = replica.is_up and not self.can_spare(replica)
        if isinstance(error, JobError | RunStopped) and not is_well and is_last:
            raise error
        return is_well

    async def _attempt[T](self, replica: Replica[C], send: Call[C, T], timeout_seconds: float) -> T:
        start = now()
        async with replica.attempt(timeout_seconds):
            await _verify(replica)
            reply = await send(replica.client)
        self._failing_since = None
        self.longest_seconds = max(self.longest_seconds, now() - start)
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


async def _verify[C: Client](replica: Replica[C]) -> None:
    if replica.is_doubted:
        await replica.client.verify()
        replica.is_doubted = False
