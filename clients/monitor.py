"""Watches a replica: reads its metrics, notices when it is stuck, and tries it while it is down."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from loomwork.clients.errors import LoomworkError
from loomwork.clients.log import log
from loomwork.clients.pool import ReplicaPool
from loomwork.clients.replica import Replica, now
from loomwork.clients.report import Report, parse_report
from loomwork.clients.tasks import background

_TICK_SECONDS = 1.0
# A page costs the server some milliseconds, so it is read each tick only if that can help.
_TICKS_PER_REPORT = 5
_REPORT_TIMEOUT_SECONDS = 5.0
_MAX_FIRST_TRIES = 3
_STALL_FACTOR = 3
# A counter falls when a server restarts. If it often does, the URL is a load balancer's, and a
# page tells of only one of the servers behind it.
_MAX_FALLS = 3
_FALL_MEMORY_SECONDS = 120.0


class Monitor:
    def __init__(
        self, pool: ReplicaPool[Any], replica: Replica[Any], on_change: Callable[[], None]
    ) -> None:
        self._pool = pool
        self._replica = replica
        self._on_change = on_change
        self._url = replica.client.transport.url
        self._tick_seconds = min(_TICK_SECONDS, pool.patience.quiet_seconds / 20)

    async def run(self) -> None:
        """Until cancelled."""
        async with background(self._follow_metrics()):
            while True:
                await asyncio.sleep(self._tick_seconds)
                await (self._check_for_stall() if self._replica.is_up else self._await_recovery())
                self._on_change()

    async def _follow_metrics(self) -> None:
        replica = self._replica
        falls: deque[float] = deque(maxlen=_MAX_FALLS)
        num_tries = 0
        while replica.report or num_tries < _MAX_FIRST_TRIES:
            num_tries += replica.is_up
            if report := await self._read_report():
                before = replica.report.num_generated_tokens if replica.report else 0
                if report.num_generated_tokens < before:
                    falls.append(now())
                    if len(falls) == _MAX_FALLS and now() - falls[0] < _FALL_MEMORY_SECONDS:
                        break
                if report.num_generated_tokens != before:
                    replica.on_sign_of_life()
                    replica.extend_attempts()
                if report.num_waiting is not None:
                    replica.window.on_report(report.num_running, report.num_waiting)
                replica.report = report
            replica.is_surveyed = True
            self._on_change()
            for _ in range(_TICKS_PER_REPORT):
                await asyncio.sleep(self._tick_seconds)
                if replica.window.wants_report:
                    break
        replica.report = None
        replica.window.forget_reports()

    async def _read_report(self) -> Report | None:
        client = self._replica.client
        with suppress(TimeoutError, LoomworkError):  # a gateway may hide the metrics
            async with asyncio.timeout(_REPORT_TIMEOUT_SECONDS):
                return parse_report(await client.transport.fetch("/metrics"), client.model)
        return None

    async def _check_for_stall(self) -> None:
        pool, replica = self._pool, self._replica
        # Longer each time, so that work which is merely slow gets done somewhere.
        seconds = self._stall_seconds * 2**replica.num_stalls
        if replica.silent_seconds < seconds or not pool.can_spare(replica):
            return
        if await pool.answers(replica, pool.canary or _verify, seconds / 3):
            replica.on_sign_of_life()
        elif replica.silent_seconds >= seconds and pool.can_spare(replica):
            replica.num_stalls += 1
            pool.set_aside(replica, f"{self._url} has done nothing for {seconds:g} s")

    async def _await_recovery(self) -> None:
        pool, replica = self._pool, self._replica
        for num_tries in itertools.count():
            self._on_change()
            is_resting = now() < replica.rest_until
            if replica.silent_seconds >= self._stall_seconds and not is_resting:
                replica.end_attempts()
            await asyncio.sleep(pool.patience.delay(num_tries))
            if now() >= replica.rest_until:
                if await pool.answers(replica, pool.canary or _verify):
                    break
                replica.window.on_outage()
        replica.is_up, replica.num_overloads = True, 0
        log.info("a server is back", url=self._url)

    @property
    def _stall_seconds(self) -> float:
        """A server whose every slot is busy answers nothing either, until a response ends."""
        return max(self._pool.patience.quiet_seconds, _STALL_FACTOR * self._pool.longest_seconds)


async def _verify(client: Any) -> None:
    await client.verify()
