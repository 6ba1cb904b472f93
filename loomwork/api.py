"""The Python interface, on which the command line is built too."""

import asyncio
import itertools
import tempfile
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

import uvloop

from loomwork.clients.tasks import gather
from loomwork.orchestrator.context import Context
from loomwork.orchestrator.dataset import JsonLines
from loomwork.orchestrator.job import Job
from loomwork.orchestrator.job_file import load_job
from loomwork.orchestrator.progress import Event, EventSink, Progress
from loomwork.orchestrator.runner import run_job
from loomwork.orchestrator.shards import Shard
from loomwork.orchestrator.store import read_results, read_status, read_traces, read_tree
from loomwork.orchestrator.survey import survey
from loomwork.orchestrator.tree import Node, Step
from loomwork.servers.launcher import provider_for

__all__ = [
    "Context",
    "Job",
    "Node",
    "Step",
    "gather",
    "load_job",
    "read_results",
    "read_status",
    "read_traces",
    "read_tree",
    "run",
    "stream",
]

JobSource: TypeAlias = Job | Mapping[str, Any] | str | Path
RowSource: TypeAlias = Iterable[Mapping[str, Any]] | str | Path

_MAX_UNREAD_EVENTS = 1024


def run(job: JobSource, rows: RowSource, out: str | Path | None = None) -> list[dict[str, Any]]:
    """Run a job to its end and return every row's record, in the order of the input.

    `job` is a TOML file or a mapping of the same shape, and `rows` a JSON Lines file or an
    iterable. With `out` the run is kept in that folder, and the same call resumes it.
    """
    # A loop of its own on another thread, since a notebook's thread is running one already.
    with (
        _folder(out) as folder,
        closing(uvloop.new_event_loop()) as loop,
        ThreadPoolExecutor(1) as thread,
    ):
        task = loop.create_task(execute(job, rows, folder, Progress()))
        try:
            thread.submit(loop.run_until_complete, task).result()
        finally:
            loop.call_soon_threadsafe(task.cancel)  # after KeyboardInterrupt, stop in order
        return list(read_results(folder))


async def stream(
    job: JobSource, rows: RowSource, out: str | Path | None = None
) -> AsyncGenerator[Event]:
    """As `run`, but yield `node`, `best` and `result` events. Closing it stops the run."""
    events: asyncio.Queue[Event | None] = asyncio.Queue()
    room = asyncio.Semaphore(_MAX_UNREAD_EVENTS)

    async def put(event: Event) -> None:
        await room.acquire()
        events.put_nowait(event)

    with _folder(out) as folder:
        task = asyncio.create_task(execute(job, rows, folder, Progress(), put))
        task.add_done_callback(lambda _: events.put_nowait(None))
        try:
            while event := await events.get():
                room.release()
                yield event
        finally:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task


async def execute(
    job: JobSource,
    rows: RowSource,
    folder: Path,
    progress: Progress,
    on_event: EventSink | None = None,
    limit: int | None = None,
) -> None:
    job = job if isinstance(job, Job) else load_job(job)
    source = JsonLines(Path(rows)) if isinstance(rows, str | Path) else rows
    if isinstance(source, JsonLines | Sequence):  # these can be read twice
        num_rows = await asyncio.to_thread(survey, job, itertools.islice(source, limit))
        progress.total_rows = Shard.parse(job.input.shard).share_of(num_rows)
    async with AsyncExitStack() as stack:
        if job.metrics.port is not None:
            from loomwork.servers.run_metrics import serving_metrics  # slow to import

            await stack.enter_async_context(serving_metrics(job.metrics, progress))
        await run_job(job, source, folder, provider_for(job), progress, on_event, limit)


@contextmanager
def _folder(out: str | Path | None) -> Iterator[Path]:
    if out is not None:
        yield Path(out)
        return
    with tempfile.TemporaryDirectory(prefix="loomwork-") as name:
        yield Path(name)
