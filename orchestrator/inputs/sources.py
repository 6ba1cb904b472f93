"""Chooses the reader for an input, and gives every row the same form."""

import asyncio
import itertools
import os
import sys
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sized,
)
from contextlib import suppress
from functools import partial
from io import IOBase
from pathlib import Path
from typing import Any, cast

from loomwork.clients.errors import JobError, RunStopped
from loomwork.orchestrator.inputs import arrow, files
from loomwork.orchestrator.inputs.columns import Columns
from loomwork.orchestrator.inputs.feeding import ITEMS_PER_TURN, from_a_thread, in_turns
from loomwork.orchestrator.inputs.values import as_json
from loomwork.orchestrator.job import Job
from loomwork.orchestrator.store import layout

type Row = Mapping[str, Any] | str
type RowSource = str | os.PathLike[str] | Iterable[Row] | AsyncIterable[Row]


class Source:
    def __init__(self, given: RowSource, job: Job, limit: int | None) -> None:
        self.name = "the input"
        self.columns = Columns(job)
        self.can_reread = False
        self.stamp: str | None = None
        self._file: Path | None = None
        self._is_json = False  # whether the reader's rows are JSON data already
        self._limit = limit
        self._open: Callable[[], Iterable[Any] | AsyncIterable[Any]]
        if isinstance(given, str | os.PathLike):
            self._choose_reader(os.fspath(given), job)
        else:
            _refuse_mistaken(given)
            self.can_reread = _is_indexed(given) and not isinstance(given, Iterator | AsyncIterable)
            self._open = partial(_iterable, given)

    def read(self) -> AsyncGenerator[Any]:
        rows = self._open()
        if isinstance(rows, AsyncIterable):
            return self._read_async(rows)
        settled = map(self._settle, itertools.count(), itertools.islice(rows, self._limit))
        return in_turns(settled) if self.can_reread else from_a_thread(settled)

    async def read_only(self, is_wanted: Callable[[int], bool]) -> AsyncGenerator[tuple[int, Any]]:
        """Those rows and their numbers, of an input that can be read again."""
        rows = cast(Iterable[Any], self._open())
        for index, row in enumerate(itertools.islice(rows, self._limit)):
            if is_wanted(index):
                self.check_unchanged()
                yield index, self._settle(index, row)
            elif not index % ITEMS_PER_TURN:
                await asyncio.sleep(0)

    def check_unchanged(self) -> None:
        """A file that is being written gives parts of two inputs. One that is gone stays open."""
        with suppress(FileNotFoundError):
            if self._file and files.state_of(self._file) != self._file_state:
                raise RunStopped(f"{self.name} has changed during the run, and must be read anew")

    async def _read_async(self, rows: AsyncIterable[Any]) -> AsyncGenerator[Any]:
        index = 0
        async for row in rows:
            yield self._settle(index, row)
            if (index := index + 1) == self._limit:
                return

    def _settle(self, index: int, row: Any) -> Any:
        try:
            row = row if self._is_json else as_json(row)
            if not isinstance(row, dict):
                return {"prompt": row} if isinstance(row, str) else row
            names = self.columns.respelt(tuple(row))
        except (TypeError, ValueError, RecursionError) as error:
            raise JobError(f"{self.name}, row {index} cannot be written as JSON: {error}") from None
        except JobError as error:
            raise JobError(f"{self.name}, row {index}: {error}") from None
        return dict(zip(names, row.values(), strict=True)) if names else row

    def _choose_reader(self, name: str, job: Job) -> None:
        path = Path(name).expanduser() if name.startswith("~/") else Path(name)
        self.name = "stdin" if path == files.STDIN else name
        if name.startswith(arrow.HUB_PREFIX):
            dataset = name.removeprefix(arrow.HUB_PREFIX)
            self._open = partial(arrow.read_dataset, dataset, job.input)
            return
        if path == files.STDIN and not sys.stdin:
            raise JobError("stdin is closed")
        if path != files.STDIN and not path.exists():
            raise JobError(f"the input {name} does not exist")
        self.can_reread = path != files.STDIN and (path.is_file() or path.is_dir())
        if self.can_reread and not path.is_dir():
            self._file, self._file_state = path.absolute(), files.state_of(path)
            self.stamp = files.stamp_of(path, job.input)
        if path.is_dir():
            if (path / layout.DATABASE).exists():
                raise JobError(f"{name} is a run; `loomwork export --format rows` makes an input")
            if not arrow.is_saved_dataset(path):
                raise JobError(f"{name} is a folder; give a file, or hf:{name} if it is a dataset")
            self._open = partial(arrow.read_dataset, path, job.input)
        elif files.format_of(path, job.input) == "parquet":
            self._open = partial(arrow.read_parquet, path)
        else:
            self._open = partial(files.read_file, path, job.input, self.columns)
            self._is_json = True


def _is_indexed(rows: object) -> bool:
    """A length alone does not do: tqdm has one, also round a generator."""
    return isinstance(rows, Sized) and hasattr(rows, "__getitem__")


def _iterable(rows: Any) -> Any:
    """One of torch's datasets may have nothing but indexes."""
    is_iterable = isinstance(rows, Iterable | AsyncIterable)
    return rows if is_iterable else map(rows.__getitem__, range(len(rows)))


def _refuse_mistaken(rows: object) -> None:
    """These can be iterated, but would give keys, lines or columns as prompts."""
    if isinstance(rows, Mapping):
        raise JobError("rows is a mapping; give a list of rows, or one split of a dataset")
    if isinstance(rows, IOBase):
        raise JobError("rows is an open file; give its path")
    if hasattr(rows, "columns"):
        raise JobError('rows is a table; give its rows, as from frame.to_dict("records")')
    if not (isinstance(rows, Iterable | AsyncIterable) or _is_indexed(rows)):
        raise JobError(f"rows must be a path or an iterable, not {type(rows).__name__}")
