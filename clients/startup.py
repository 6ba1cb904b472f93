"""Retries for the start of a run, before there is a pool to make them."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from loomwork.clients.errors import (
    BadReply,
    Overloaded,
    Refused,
    RequestRejected,
    RunStopped,
    ServerDown,
    Unreachable,
)
from loomwork.clients.log import log

# A mistyped URL should fail in seconds, so the start of a run has little patience.
START_ATTEMPTS = 8
_DELAY_SECONDS = 0.2
# Short, so that a server which refuses nine calls in ten is soon found free.
_MAX_DELAY_SECONDS = 1.0
_MIN_BUSY_SECONDS = 20.0  # probing itself can run into a rate limit
_WARNING_INTERVAL_SECONDS = 30.0
_MAX_TIMEOUTS = 4
# How a working server shows that it lacks what a probe asked for.
LACKS = (Refused, RequestRejected, BadReply)


async def pause() -> None:
    """Between two attempts."""
    await asyncio.sleep(_DELAY_SECONDS)


@dataclass(frozen=True)
class Prober:
    url: str
    timeout_seconds: float
    outage_seconds: float

    async def ask[T](self, send: Callable[[], Awaitable[T]]) -> T:
        """A server that is busy is waited for. One that stays unreachable is given up on."""
        num_timeouts = 0
        for attempts_left in reversed(range(START_ATTEMPTS)):
            try:
                return await self._when_free(send)
            except TimeoutError:
                fault = f"{self.url} does not answer"
                if (num_timeouts := num_timeouts + 1) == _MAX_TIMEOUTS:
                    break
            except ServerDown as error:
                fault = str(error)
            except BadReply:
                if not attempts_left:
                    raise
            await pause()
        raise Unreachable(f"cannot use the server: {fault}")

    async def _when_free[T](self, send: Callable[[], Awaitable[T]]) -> T:
        seconds_left = next_warning = max(self.outage_seconds, _MIN_BUSY_SECONDS)
        backoff = (min(_DELAY_SECONDS * i, _MAX_DELAY_SECONDS) for i in itertools.count(1))
        while True:
            try:
                async with asyncio.timeout(self.timeout_seconds):
                    return await send()
            except Overloaded as error:
                delay = error.retry_after_seconds or next(backoff)
                seconds_left -= max(delay, _DELAY_SECONDS)
                if seconds_left < 0:
                    raise RunStopped(f"the server stays busy: {error}") from None
                if seconds_left < next_warning:
                    next_warning = seconds_left - _WARNING_INTERVAL_SECONDS
                    log.warning("waiting for a busy server", reason=str(error))
                await asyncio.sleep(delay)
