"""The one writer of a run folder, which commits in groups on a thread."""

import asyncio
import sqlite3
import zlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any

import msgspec

from loomwork.clients.errors import JobError, RunStopped
from loomwork.clients.log import log_to_file
from loomwork.clients.tasks import task_group
from loomwork.orchestrator.job import Job
from loomwork.orchestrator.journal import Entry, Journal
from loomwork.orchestrator.records import Searched
from loomwork.orchestrator.spending import Spent
from loomwork.orchestrator.store import database, layout
from loomwork.orchestrator.store.finished import Finished, input_hash
from loomwork.orchestrator.store.lock import Lock, claim
from loomwork.orchestrator.store.results_file import drop_failed, reconcile

_COMMIT_DELAY_SECONDS = 0.05

_Statement = tuple[str, tuple[Any, ...]]


@asynccontextmanager
async def open_store(folder: Path) -> AsyncIterator["RunStore"]:
    """However the block ends, all that was recorded in it is committed."""
    async with claim(folder) as lock, AsyncExitStack() as stack:
        with _stop_on_disk_fault(folder):
            if lock.was_broken:
                database.shake_off_locks(folder)
            db = stack.enter_context(database.connect(folder, create=True))
            stack.enter_context(log_to_file(folder / layout.LOG))
            store = RunStore(db, folder, lock)
        try:
            async with task_group() as group:
                committer = group.create_task(store.keep_committing())
                yield store
                committer.cancel()
        finally:
            await store.flush()


class RunStore:
    """After `begin`, only the committing thread touches the database."""

    def __init__(self, db: sqlite3.Connection, folder: Path, lock: Lock) -> None:
        self._db = db
        self._lock = lock
        self._results_path = folder / layout.RESULTS
        self._folder = folder
        lock.check()
        reconcile(db, self._results_path)
        self._statements: list[_Statement] = []
        self._lines: list[bytes] = []
        self._waiters: list[asyncio.Future[None]] = []
        self._has_changes = asyncio.Event()
        self._commit: asyncio.Future[None] | None = None

        self._journals: dict[int, dict[bytes, Entry]] = defaultdict(dict)
        for row, place, *entry in db.execute("SELECT row, place, request_hash, reply FROM journal"):
            self._journals[row][place] = Entry(*entry)
        self.finished = Finished(db)
        self.total_rows: int | None = database.read_meta(db, "total_rows")
        self.input_stamp = database.read_meta(db, "input_stamp")
        self.statuses = database.count_statuses(db)
        self.statuses.pop("failed", None)
        self.spent = msgspec.convert(database.read_meta(db, "spent") or {}, dict[str, Spent])
        self._spent_now: Callable[[], dict[str, Spent]] = lambda: self.spent
        settings = database.read_meta(db, "job")
        self.last_job = Job.model_validate(settings) if settings else None
        # A job that has done nothing yet does not bind the folder.
        self.job = self.last_job if self.finished.end or self._journals else None

    async def begin(self, job: Job, total_rows: int | None, input_stamp: str | None) -> None:
        with _stop_on_disk_fault(self._folder):
            self._lock.check()  # loading the models may have taken long
            drop_failed(self._db, self._results_path)
        settings = job.model_dump()
        for role in (settings["generator"], settings["prompter"] or {}, *settings["scorer"]):
            role.pop("launch", None)  # its flags and variables may hold secrets
        self.write_meta("job", settings)
        self.write_meta("total_rows", total_rows)
        self.write_meta("input_stamp", input_stamp)
        await self.committed()

    def write_meta(self, name: str, value: object) -> None:
        self._write("REPLACE INTO meta VALUES (?, ?)", name, msgspec.json.encode(value))

    def keep_recording(self, spent_now: Callable[[], dict[str, Spent]]) -> None:
        """Every commit will also store what has been spent."""
        self._spent_now = spent_now

    def journal(self, row: int) -> Journal:
        def record(place: bytes, entry: Entry) -> None:
            self._write("INSERT INTO journal VALUES (?, ?, ?, ?)", row, place, *entry)

        return Journal(self._journals.pop(row, {}), record)

    def drop_journal(self, row: int) -> None:
        self._write("DELETE FROM journal WHERE row = ?", row)

    def save(self, searched: Searched) -> bytes:
        """Replace a row's journal with its result, in the next commit. Returns its line."""
        record, tree, traces = searched
        row, usage = record.row, record.usage
        line = msgspec.json.encode(record) + b"\n"
        counts = len(line), record.nodes, usage.generated_tokens, usage.prompt_tokens
        summary = row, input_hash(record.input), record.status, *counts
        self.drop_journal(row)
        self._write("INSERT INTO rows VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", *summary)
        self._write("INSERT INTO results VALUES (?, ?, ?)", row, line, tree and _pack(tree))
        if record.collaboration:
            routes = msgspec.structs.astuple(record.collaboration)
            self._write("INSERT INTO routes VALUES (?, ?, ?, ?)", row, *routes)
        if traces:
            self._write("INSERT INTO traces VALUES (?, ?)", row, _pack(traces))
        self._lines.append(line)
        return line

    async def committed(self) -> None:
        """Wait until what has just been written is on disk."""
        self._waiters.append(asyncio.get_running_loop().create_future())
        await self._waiters[-1]

    async def keep_committing(self) -> None:
        while True:
            await self._has_changes.wait()
            await asyncio.sleep(_COMMIT_DELAY_SECONDS)
            await self.flush()

    async def flush(self) -> None:
        """Commit what has been written. After one failed commit, every later one fails too."""
        if self._commit:
            await asyncio.shield(self._commit)
        if (spent := self._spent_now()) != self.spent:
            self.spent = spent
            self.write_meta("spent", spent)
        if not self._statements:
            return
        self._has_changes.clear()
        statements, lines, waiters = self._statements, self._lines, self._waiters
        self._statements, self._lines, self._waiters = [], [], []
        self._commit = asyncio.get_running_loop().run_in_executor(
            None, self._commit_now, statements, lines
        )
        await asyncio.shield(self._commit)
        for waiter in waiters:
            if not waiter.cancelled():
                waiter.set_result(None)

    def _write(self, sql: str, *values: Any) -> None:
        self._statements.append((sql, values))
        self._has_changes.set()

    def _commit_now(self, statements: list[_Statement], lines: list[bytes]) -> None:
        with _stop_on_disk_fault(self._folder):
            self._lock.check()
            with self._db:
                for sql, values in statements:
                    self._db.execute(sql, values)
            if lines:
                self._lock.check()
                with self._results_path.open("ab") as results:
                    results.write(b"".join(lines))


def _pack(value: object) -> bytes:
    return zlib.compress(msgspec.json.encode(value), 1)


@contextmanager
def _stop_on_disk_fault(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.OperationalError) as error:
        raise RunStopped(f"cannot write to {folder}: {error}") from error
    except sqlite3.DatabaseError as error:
        raise JobError(f"{folder / layout.DATABASE} is damaged: {error}") from error
