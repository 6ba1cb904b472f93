"""The Python interface, on which the command line is built too."""

import asyncio
import tempfile
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, cast

import uvloop

from loomwork.clients.tasks import gather
from loomwork.orchestrator.context import Context
from loomwork.orchestrator.exports.exporting import export_runs
from loomwork.orchestrator.exports.options import Format, Labels, Options, Style, Thinking
from loomwork.orchestrator.exports.report import Report
from loomwork.orchestrator.inputs import RowSource, open_input
from loomwork.orchestrator.job import Job
from loomwork.orchestrator.job_file import load_job
from loomwork.orchestrator.progress import EventSink, Progress
from loomwork.orchestrator.runner import run_job
from loomwork.orchestrator.store import reader
from loomwork.orchestrator.store.reader import read_status, read_traces, read_tree
from loomwork.orchestrator.tree import Node, Step
from loomwork.servers.launcher import Launcher
from loomwork.typed import Event, Record, Result

__all__ = [
    "Context",
    "Event",
    "Job",
    "Node",
    "Record",
    "Report",
    "Result",
    "Step",
    "export",
    "gather",
    "load_job",
    "read_results",
    "read_status",
    "read_traces",
    "read_tree",
    "run",
    "stream",
]

type JobSource = Job | Mapping[str, Any] | str | Path

_MAX_UNREAD_EVENTS = 1024


def run(
    job: JobSource, rows: RowSource, out: str | Path | None = None, *, limit: int | None = None
) -> list[Record]:
    """Run a job to its end and return every row's record, in the order of the input.

    `job` is a TOML file or a mapping of the same shape, in which a scorer may be a function of
    `(prompt, response, row)`. `rows` is anything that `loomwork run` takes as its input, or an
    iterable or async iterable of mappings or prompts. With `out` the run is kept in that folder,
    and the same call resumes it. Raises `JobError` for a mistake, and `RunStopped` for a stop.
    """
    # A loop of its own on another thread, since a notebook's thread is running one already.
    with (
        _folder(out) as folder,
        closing(uvloop.new_event_loop()) as loop,
        ThreadPoolExecutor(1) as thread,
    ):
        task = loop.create_task(execute(job, rows, folder, Progress(), limit=limit))
        try:
            thread.submit(loop.run_until_complete, task).result()
        finally:
            loop.call_soon_threadsafe(task.cancel)  # after KeyboardInterrupt, stop in order
        return list(read_results(folder))


async def stream(
    job: JobSource, rows: RowSource, out: str | Path | None = None, *, limit: int | None = None
) -> AsyncGenerator[Event]:
    """As `run`, but yield events as they happen.

    A slow reader holds the searches back. Leaving the loop, or closing the generator, stops them.
    """
    events: asyncio.Queue[Any] = asyncio.Queue()
    room = asyncio.Semaphore(_MAX_UNREAD_EVENTS)

    async def put(event: dict[str, Any]) -> None:
        await room.acquire()
        events.put_nowait(event)

    with _folder(out) as folder:
        task = asyncio.create_task(execute(job, rows, folder, Progress(), put, limit))
        task.add_done_callback(lambda _: events.put_nowait(None))
        try:
            while event := await events.get():
                room.release()
                yield event
        finally:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task


def read_results(folder: str | Path) -> Iterator[Record]:
    """The finished rows, as in results.jsonl but in the order of the input."""
    return cast(Iterator[Record], reader.read_results(folder))


def export(
    folders: str | Path | Iterable[str | Path],
    format: Format,
    to: str | Path,
    *,
    style: Style | None = None,
    min_score: float | None = None,
    finish: Sequence[str] = (),
    keep: Sequence[str] = (),
    dedupe: bool = False,
    row: Sequence[int] = (),
    min_margin: float | None = None,
    threshold: float | None = None,
    labels: Labels | None = None,
    thinking: Thinking | None = None,
) -> Report:
    """As `loomwork export`. The report has the counts that the command prints."""
    listed = [folders] if isinstance(folders, str | Path) else folders
    *paths, file = (Path(each).expanduser() for each in (*listed, to))
    filters = min_score, finish, keep, dedupe, list(row)
    options = Options(format, style, *filters, min_margin, threshold, labels, thinking)
    return export_runs(paths, file, options)


async def execute(
    job: JobSource,
    rows: RowSource,
    folder: Path,
    progress: Progress,
    on_event: EventSink | None = None,
    limit: int | None = None,
) -> None:
    job = job if isinstance(job, Job) else load_job(job)
    async with open_input(rows, job, limit) as input, AsyncExitStack() as stack:
        if job.metrics.port is not None:
            from loomwork.servers.run_metrics import serving_metrics  # slow to import

            await stack.enter_async_context(serving_metrics(job.metrics, progress))
        await run_job(job, input, folder, Launcher(job), progress, on_event)


@contextmanager
def _folder(out: str | Path | None) -> Iterator[Path]:
    if out is not None:
        yield Path(out).expanduser()
        return
    with tempfile.TemporaryDirectory(prefix="loomwork-") as name:
        yield Path(name)
