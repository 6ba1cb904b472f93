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
    Swapped,
    Throttled,
)
from loomwork.clients.log import log
from loomwork.clients.replica import Replica, now

type Call[C, T] = Callable[[C], Awaitable[T]]

# A request is blamed after this many bad replies from a server that answers others well.
_MAX_STRIKES = 6
_MAX_REJECTIONS = 2  # an outage may have ended between the first and the trivial request
# Once a retry has cured such a fault, faults are known to strike at random. Whatever their rate,
# so many then befall a good request, and spare the trivial ones, less than once in a billion.
_MAX_STRIKES_WHILE_ERRATIC = 20
_ERRATIC_SECONDS = 600.0
_STRIKES_TO_DISPLACE = 2
_MAX_OVERLOADS = 5
_WARNING_INTERVAL_SECONDS = 30.0


@dataclass(frozen=True)
class Patience:
    timeout_seconds: float = 600.0
    outage_seconds: float = 3600.0
    first_delay_seconds: float = 0.2
    max_delay_seconds: float = 10.0
    brief_seconds: float = 30.0  # the time-out for what needs no model, such as tokenizing
    # Less than a server takes to restart, so a restart is noticed though no request fails.
    trust_seconds: float = 10.0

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
    num_blames: int = 0  # the strikes that can fail it, which a refusal in between must not undo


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
        self._erratic_until = {False: 0.0, True: 0.0}  # by whether the fault was a rejection

    async def call[T](
        self,
        send: Call[C, T],
        pin: Pin | None = None,
        canary: Call[C, object] | None = None,
        is_brief: bool = False,
    ) -> T:
        """Call a replica, or any if none is named, until it answers or patience runs out.

        A fault is the server's, and fails no row, unless `canary` (a trivial request of the same
        kind) succeeds while this request is refused or keeps getting bad replies.
        """
        if pin:
            self.canary = canary
        record, num_faults = pin or Pin(0), 0
        strikes, was_rejected = record.num_blames, False
        seconds = self.patience.timeout_seconds
        seconds = min(seconds, self.patience.brief_seconds) if is_brief else seconds
        while True:
            replica = self.replicas[pin.replica] if pin else self._any_replica()
            await replica.rested()
            num_cuts = replica.window.num_cuts
            timeout = seconds * 2**record.num_timeouts
            try:
                reply = await self._attempt(replica, send, timeout)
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
                fault = str(error)
                is_worth_asking = self.can_spare(replica) or record.has_recourse
                is_well = is_worth_asking and await self.answers(replica, canary)
                if is_well and (strikes := strikes + 1) >= _STRIKES_TO_DISPLACE:
                    replica.window.on_overload(num_cuts)  # as when a gateway tires of waiting
            except LoomworkError as error:
                fault = str(error)
                is_well = await self._is_only_this_one(replica, send, canary, error)
                strikes, record.num_blames = strikes + is_well, record.num_blames + is_well
                if is_well:
                    self._failing_since = None  # many bad rows in a row are no outage
                    was_rejected = isinstance(error, RequestRejected)
                    if record.num_blames >= self._max_blames(was_rejected):
                        raise RequestRejected(fault) from error
                    if was_rejected and record.num_blames == 1:
                        continue
            else:
                if record.num_blames:
                    self._erratic_until[was_rejected] = now() + _ERRATIC_SECONDS
                return reply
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
            replica.doubt()
            replica.complaint = reason
            log.warning("moving work off a server", reason=reason)

    async def answers(
        self, replica: Replica[C], canary: Call[C, object] | None, timeout_seconds: float = 0
    ) -> bool:
        if canary is None:
            return False
        fault = await self._try(replica, canary, timeout_seconds or self.patience.quiet_seconds)
        if isinstance(fault, JobError | Swapped) and str(fault) != replica.complaint:
            replica.complaint = str(fault)
            log.warning("a server gets no work", reason=replica.complaint)
        return fault is None

    async def _try(
        self, replica: Replica[C], canary: Call[C, object], timeout_seconds: float
    ) -> Exception | None:
        try:
            async with replica.attempt(timeout_seconds):
                await replica.verify()
                await canary(replica.client)
        except (TimeoutError, LoomworkError) as error:
            return error
        return None

    def _max_blames(self, is_rejection: bool) -> int:
        if now() < self._erratic_until[is_rejection]:
            return _MAX_STRIKES_WHILE_ERRATIC
        return _MAX_REJECTIONS if is_rejection else _MAX_STRIKES

    async def _is_only_this_one(
        self,
        replica: Replica[C],
        send: Call[C, object],
        canary: Call[C, object] | None,
        error: LoomworkError,
    ) -> bool:
        """Whether the replica answers other requests. Raises `error` if a retry cannot help."""
        if isinstance(error, RunStopped):
            fault: Exception | None = error
        else:
            fault = await self._try(replica, canary or send, self.patience.timeout_seconds)
            if canary is None and isinstance(fault, RequestRejected):
                raise fault  # a call with no canary is trivial itself
        # A refused key, a lost model or an empty account ends a run only on its last replica.
        if replica.is_up and not self.can_spare(replica):
            if isinstance(fault, RunStopped):
                raise fault
            if isinstance(fault, JobError) and isinstance(error, JobError):
                raise error
        return fault is None

    async def _attempt[T](self, replica: Replica[C], send: Call[C, T], timeout_seconds: float) -> T:
        start = now()
        try:
            async with replica.attempt(timeout_seconds):
                await replica.verify()
                reply = await send(replica.client)
        except (TimeoutError, LoomworkError) as error:
            if not isinstance(error, Throttled):
                replica.doubt()
            raise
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
