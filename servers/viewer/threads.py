"""Keeps the databases off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread


async def off_loop[*Arguments, T](work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """On a daemon thread: a suspended run can hold its lock for good, and Ctrl-C must not wait."""
    future: Future[T] = Future()

    def call() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work(*arguments))
            except Exception as error:
                future.set_exception(error)

    Thread(target=call, daemon=True).start()
    return await asyncio.wrap_future(future)
