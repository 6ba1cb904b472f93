"""Sends each row's `result` event once its line is on disk, also when the run is being stopped."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

import msgspec

from loomwork.orchestrator.progress import EventSink

# How long a stop waits for a slow reader.
GRACE_SECONDS = 2.0


class Announcer:
    def __init__(self, on_event: EventSink | None) -> None:
        self._on_event = on_event
        self._unsent: dict[bytes, None] = {}

    async def announce(self, line: bytes, committed: Callable[[], Awaitable[None]]) -> None:
        self._unsent[line] = None
        await committed()
        await self._send(line)

    @asynccontextmanager
    async def catching_up(self) -> AsyncIterator[None]:
        """Goes round the store, which has committed everything if a cancellation gets past it."""
        try:
            yield
        except asyncio.CancelledError:
            with suppress(TimeoutError):
                async with asyncio.timeout(GRACE_SECONDS):
                    for line in list(self._unsent):
                        await self._send(line)
            raise

    async def _send(self, line: bytes) -> None:
        if self._on_event:
            await self._on_event({"event": "result", **msgspec.json.decode(line)})
        del self._unsent[line]
