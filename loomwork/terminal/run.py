"""Runs a job in a terminal: signals, the event stream on stdout, and the exit status."""

import asyncio
import os
import signal
import sys
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import msgspec
import uvloop

from loomwork.api import execute
from loomwork.clients.errors import RunStopped
from loomwork.clients.tasks import background
from loomwork.orchestrator.job import Job
from loomwork.orchestrator.progress import Event, Progress
from loomwork.orchestrator.store import layout
from loomwork.terminal.display import show_progress, summary
from loomwork.terminal.text import printable

_SIGNAL_STATUSES = {signal.SIGINT: 130, signal.SIGTERM: os.EX_TEMPFAIL}
_MAX_UNWRITTEN_EVENTS = 4096


class _EventWriter:
    """Writes on a thread, so that a slow reader holds back the searches but not the journal."""

    def __init__(self) -> None:
        self._lines: asyncio.Queue[bytes] = asyncio.Queue(_MAX_UNWRITTEN_EVENTS)

    async def put(self, event: Event) -> None:
        await self._lines.put(msgspec.json.encode(event) + b"\n")

    async def drain(self) -> None:
        await self._lines.join()

    async def keep_writing(self) -> None:
        while True:
            lines = [await self._lines.get()]
            lines += [self._lines.get_nowait() for _ in range(self._lines.qsize())]
            await asyncio.to_thread(_write_all, b"".join(lines))
            for _ in lines:
                self._lines.task_done()


def _write_all(data: bytes) -> None:
    # Unbuffered, so that a closed pipe leaves nothing to fail again at exit.
    try:
        while data:
            data = data[os.write(sys.stdout.fileno(), data) :]
    except OSError as error:
        raise RunStopped(f"cannot write events to stdout: {error.strerror}") from error


def run_in_terminal(job: Job, rows: Path, folder: Path, stream: bool, limit: int | None) -> int:
    """Returns the exit status."""
    progress = Progress()
    interruptions: list[signal.Signals] = []

    async def main() -> None:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task

        def interrupt(signum: signal.Signals) -> None:
            if interruptions:  # asked twice: the folder survives this as it does a crash
                os._exit(_SIGNAL_STATUSES[signum])
            interruptions.append(signum)
            task.cancel()

        for signum in _SIGNAL_STATUSES:
            loop.add_signal_handler(signum, interrupt, signum)
        writer = _EventWriter()
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(show_progress(progress))
            await stack.enter_async_context(background(writer.keep_writing()))
            await execute(job, rows, folder, progress, writer.put if stream else None, limit)
            await writer.drain()

    with suppress(asyncio.CancelledError):
        uvloop.run(main())
    facts = summary(progress, with_time_left=False)
    if interruptions:
        print(f"stopped at {facts}. The same command resumes.", file=sys.stderr)
        return _SIGNAL_STATUSES[interruptions[0]]
    print(printable(f"done: {facts}. Results are in {folder / layout.RESULTS}"), file=sys.stderr)
    return 1 if progress.statuses["failed"] else 0
