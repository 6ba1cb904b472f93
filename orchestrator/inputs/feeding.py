"""Feeds an event loop from plain iterables, without holding it up."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Iterable
from contextlib import suppress
from typing import Any

ITEMS_PER_TURN = 1024
_READ_AHEAD = 128


async def in_turns[T](items: Iterable[T]) -> AsyncGenerator[T]:
    """For items that come at once, as from a file or a list."""
    for count, item in enumerate(items, 1):
        yield item
        if count % ITEMS_PER_TURN == 0:
            await asyncio.sleep(0)


async def from_a_thread[T](items: Iterable[T]) -> AsyncGenerator[T]:
    """For items that may keep us waiting. The thread is a daemon, as the next may never come."""
    loop = asyncio.get_running_loop()
    ready: asyncio.Queue[tuple[bool, Any]] = asyncio.Queue()  # whether it is an item, or the end
    room, is_closed = threading.Semaphore(_READ_AHEAD), threading.Event()

    def put(is_item: bool, value: Any) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(ready.put_nowait, (is_item, value))

    def read() -> None:
        try:
            for item in items:
                put(True, item)
                room.acquire()
                if is_closed.is_set():
                    return
        except BaseException as error:
            put(False, error)
        else:
            put(False, None)

    threading.Thread(target=read, daemon=True).start()
    try:
        while (entry := await ready.get())[0]:
            room.release()
            yield entry[1]
        if entry[1]:
            raise entry[1]
    finally:
        is_closed.set()
        room.release()
