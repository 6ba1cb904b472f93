"""The event stream on stdout."""

import asyncio
import os
import sys
import threading
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress

import msgspec

from loomwork.clients.errors import RunStopped
from loomwork.clients.tasks import background
from loomwork.orchestrator.announcer import GRACE_SECONDS
from loomwork.orchestrator.progress import Event, EventSink

_MAX_UNWRITTEN_EVENTS = 4096


@asynccontextmanager
async def events_to_stdout() -> AsyncIterator[EventSink]:
    """A slow reader holds back the searches, but neither the journal nor a stop."""
    unwritten: asyncio.Queue[bytes] = asyncio.Queue(_MAX_UNWRITTEN_EVENTS)

    async def put(event: Event) -> None:
        await unwritten.put(msgspec.json.encode(event) + b"\n")

    async def keep_writing() -> None:
        while True:
            lines = [await unwritten.get()]
            lines += [unwritten.get_nowait() for _ in range(unwritten.qsize())]
            written: Future[None] = Future()
            written.set_running_or_notify_cancel()
            # A daemon, which an executor's thread is not: the write may never return.
            threading.Thread(target=_write, args=(b"".join(lines), written), daemon=True).start()
            await asyncio.wrap_future(written)
            for _ in lines:
                unwritten.task_done()

    async with background(keep_writing()) as writer:
        try:
            yield put
            await unwritten.join()
        except BaseException:
            with suppress(TimeoutError):
                async with asyncio.timeout(0 if writer.done() else GRACE_SECONDS):
                    await unwritten.join()
            raise


def _write(data: bytes, written: Future[None]) -> None:
    # Unbuffered, so that a closed pipe leaves nothing to fail again at exit.
    try:
        while data:
            data = data[os.write(sys.stdout.fileno(), data) :]
    except OSError as error:
        written.set_exception(RunStopped(f"cannot write events to stdout: {error.strerror}"))
    else:
        written.set_result(None)
