"""A first look at the input, before any model starts."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

from loomwork.clients.errors import JobError
from loomwork.clients.log import log
from loomwork.orchestrator.inputs.faults import BrokenOff
from loomwork.orchestrator.inputs.sources import RowSource, Source
from loomwork.orchestrator.job import Job

_MAX_PEEKED_ROWS = 100
_ROWS_CHECKED_FIRST = 100_000
_MAX_COLUMNS = 10_000


class Input:
    """It gives no more than `limit` rows."""

    def __init__(
        self,
        source: Source,
        once: AsyncGenerator[Any] | None,
        num_rows: int | None,
        limit: int | None,
    ) -> None:
        self.can_reread = source.can_reread
        self.stamp = source.stamp
        self.read_only = source.read_only
        self.num_rows = num_rows  # unknown where they are many, or can be read only once
        self.limit = limit
        self._source = source
        self._once = once

    def read(self) -> AsyncGenerator[Any]:
        return self._once or self._source.read()

    async def check_whole(self) -> int:
        """Returns the number of rows."""
        count = 0
        async with aclosing(self._source.read()) as rows:
            async for _ in rows:
                count += 1
        self._source.check_unchanged()
        return count


@asynccontextmanager
async def open_input(given: RowSource, job: Job, limit: int | None) -> AsyncIterator[Input]:
    """Refuse an input that is malformed, or in which no row has a column that the job needs."""
    if limit is not None and limit < 1:
        raise JobError(f"limit must be 1 or more, not {limit}")
    source = Source(given, job, limit)
    columns: dict[str, Any] = {}
    peeked, count, num_rows = [], 0, None

    def has_columns() -> bool:
        return bool(columns) and not source.columns.fault_in(columns)

    async with aclosing(source.read()) as rows:
        async for row in rows:
            count += 1
            if isinstance(row, dict) and len(columns) < _MAX_COLUMNS:
                columns |= row
            if not source.can_reread:
                peeked.append(row)
                if count == _MAX_PEEKED_ROWS or has_columns():
                    break
            elif count % _ROWS_CHECKED_FIRST == 0 and has_columns():
                break
        else:
            num_rows = count
        if not columns:
            kind = ' that are objects, such as {"prompt": "..."}' if count else ""
            raise JobError(f"{source.name} has no rows{kind}")
        if fault := source.columns.fault_in(columns):
            raise JobError(f"{source.name} has {fault}")
        if count == 1 and _is_by_column(columns, source.columns.named):
            raise JobError(f'{source.name} is laid out by column; save it with orient="records"')
        if job.input.uses_system_column and "system" in columns:
            log.info("the column 'system' gives the system prompts, unless input.system is set")
        if source.can_reread:
            yield Input(source, None, num_rows, limit)
            return
        async with aclosing(_chain(peeked, rows)) as once:
            yield Input(source, once, None, limit)


async def _chain(first: list[Any], rest: AsyncIterator[Any]) -> AsyncGenerator[Any]:
    for row in first:
        yield row
    try:
        async for row in rest:
            yield row
    except JobError as error:
        raise BrokenOff(str(error)) from error.__cause__


def _is_by_column(row: dict[str, Any], named: frozenset[str]) -> bool:
    """As pandas writes a table by default."""
    tables = [row[name] for name in named & row.keys() - {"messages"}]
    return any(isinstance(each, dict) and "0" in each for each in tables)
