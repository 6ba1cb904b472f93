"""Runs a job in a terminal: signals, the display, and the exit status."""

import asyncio
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import uvloop

from loomwork.api import execute
from loomwork.clients.text import printable
from loomwork.orchestrator.job import Job
from loomwork.orchestrator.progress import Progress
from loomwork.orchestrator.store import layout
from loomwork.terminal.display import show_progress, summary
from loomwork.terminal.events import events_to_stdout

_SIGNAL_STATUSES = {signal.SIGINT: 130, signal.SIGTERM: os.EX_TEMPFAIL}


def run_in_terminal(job: Job, rows: str, folder: Path, stream: bool, limit: int | None) -> int:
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
        async with show_progress(progress), events_to_stdout() as print_event:
            await execute(job, rows, folder, progress, print_event if stream else None, limit)

    with suppress(asyncio.CancelledError):
        uvloop.run(main())
    facts = summary(progress, with_time_left=False)
    if interruptions:
        print(f"stopped at {facts}. The same command resumes.", file=sys.stderr)
        return _SIGNAL_STATUSES[interruptions[0]]
    print(printable(f"done: {facts}. Results are in {folder / layout.RESULTS}"), file=sys.stderr)
    return 1 if progress.statuses["failed"] else 0
