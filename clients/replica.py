"""One server of a model, and what is known of it: its health, its room and its speed."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from loomwork.clients.client import Client
from loomwork.clients.errors import Throttled
from loomwork.clients.report import Report
from loomwork.clients.window import Window

# A request to a server that is visibly working waits this many time-outs, in case it was lost.
_MAX_TIMEOUTS_WHILE_WORKING = 12
_RATE_MEMORY_SECONDS = 30.0


def now() -> float:
    return asyncio.get_running_loop().time()


class Replica[C: Client]:
    def __init__(self, client: C, max_in_flight: int | None = None) -> None:
        self.client = client
        self.window = Window(max_in_flight)
        self.report: Report | None = None
        self.is_surveyed = False  # its metrics have been asked for
        self.is_up = True
        self.trust_seconds = math.inf  # after which its model is verified again, fault or no fault
        self.complaint = ""  # the last reason that was logged for keeping it aside
        self.num_overloads = 0  # in a row
        self.num_stalls = 0  # in a row
        self.rest_until = 0.0
        self._last_sign = 0.0
        self._num_doubts = self._num_settled_doubts = 0
        self._trusted_at = -math.inf
        self._attempts: dict[asyncio.Timeout, tuple[float, float]] = {}  # each one's start and span
        self._counted_at = self._busy_seconds = self._num_delivered = 0.0

    @property
    def is_open(self) -> bool:
        return self.is_up and self.is_surveyed and now() >= self.rest_until

    @property
    def rate(self) -> float:
        """Sequences that it has lately delivered in a second of having work. 0 if unknown."""
        return self._num_delivered / self._busy_seconds if self._busy_seconds else 0.0

    @property
    def silent_seconds(self) -> float:
        """For how long it has had a request and shown no sign of working."""
        for start, _ in self._attempts.values():
            return now() - max(start, self._last_sign)
        return 0.0

    def doubt(self) -> None:
        """It may have been away, and come back with another model."""
        self._num_doubts += 1

    async def verify(self) -> None:
        """Before each request. A doubt that arises meanwhile is left for the next."""
        num_doubts, start = self._num_doubts, now()
        if num_doubts > self._num_settled_doubts or start - self._trusted_at > self.trust_seconds:
            try:
                await self.client.verify()
            except Throttled as error:
                # Or under a harsh rate limit, each request would have to pass it twice in a row.
                self._trusted_at = start + error.retry_after_seconds
                raise
            self._num_settled_doubts, self._trusted_at = num_doubts, start

    def count_sent(self, num_sequences: int) -> None:
        if not self.window.num_in_flight:
            self._counted_at = now()
        self.window.num_in_flight += num_sequences

    def count_returned(self, num_sequences: int, is_delivered: bool) -> None:
        self.window.num_in_flight -= num_sequences
        seconds, self._counted_at = now() - self._counted_at, now()
        kept = math.exp(-seconds / _RATE_MEMORY_SECONDS)
        self._busy_seconds = self._busy_seconds * kept + seconds
        self._num_delivered = self._num_delivered * kept + num_sequences * is_delivered
        if is_delivered:
            self.num_overloads = self.num_stalls = 0
            self.on_sign_of_life()

    def on_sign_of_life(self) -> None:
        self._last_sign = now()

    async def rested(self) -> None:
        while (seconds := self.rest_until - now()) > 0:  # noqa: ASYNC110 (a rest may be extended)
            await asyncio.sleep(seconds)

    @asynccontextmanager
    async def attempt(self, timeout_seconds: float) -> AsyncIterator[None]:
        async with asyncio.timeout(timeout_seconds) as timeout:
            self._attempts[timeout] = now(), timeout_seconds
            try:
                yield
            finally:
                del self._attempts[timeout]

    def extend_attempts(self) -> None:
        """Start their time-outs again: to retry them would waste the work that has been done."""
        for timeout, (start, span) in self._attempts.items():
            if not timeout.expired():
                timeout.reschedule(min(now() + span, start + _MAX_TIMEOUTS_WHILE_WORKING * span))

    def end_attempts(self) -> None:
        for timeout in self._attempts:
            if not timeout.expired():
                timeout.reschedule(now())
