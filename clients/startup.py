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
START_ATTEMPTS = 4
_DELAY_SECONDS = 0.5
_MAX_DELAY_SECONDS = 16.0
_MIN_BUSY_SECONDS = 20.0  # probing itself can run into a rate limit
_MAX_BUSY_SECONDS = 300.0
# How a working server shows that it lacks what a probe asked for.
LACKS = (Refused, RequestRejected, BadReply)


@dataclass(frozen=True)
class Prober:
    url: str
    timeout_seconds: float
    outage_seconds: float

    async def ask[T](self, send: Callable[[], Awaitable[T]]) -> T:
        """A server that is busy is waited for. One that stays unreachable is given up on."""
        for attempts_left in reversed(range(START_ATTEMPTS)):
            try:
                return await self._when_free(send)
            except TimeoutError:
                fault = f"{self.url} does not answer"
            except ServerDown as error:
                fault = str(error)
            except BadReply:
                if not attempts_left:
                    raise
            await asyncio.sleep(_DELAY_SECONDS if attempts_left else 0)
        raise Unreachable(f"cannot use the server: {fault}")

    async def _when_free[T](self, send: Callable[[], Awaitable[T]]) -> T:
        seconds_left = min(max(self.outage_seconds, _MIN_BUSY_SECONDS), _MAX_BUSY_SECONDS)
        backoff = (min(_DELAY_SECONDS * 2**i, _MAX_DELAY_SECONDS) for i in itertools.count())
        while True:
            try:
                async with asyncio.timeout(self.timeout_seconds):
                    return await send()
            except Overloaded as error:
                delay = error.retry_after_seconds or next(backoff)
                seconds_left -= max(delay, _DELAY_SECONDS)
                if seconds_left < 0:
                    raise RunStopped(f"the server stays busy: {error}") from None
                log.warning("waiting for a busy server", seconds=round(delay, 1), reason=str(error))
                await asyncio.sleep(delay)
