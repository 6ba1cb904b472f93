"""The searches that a run folder still lacks, and the check that its input is the same."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from loomwork.clients.errors import JobError
from loomwork.orchestrator.inputs import Input
from loomwork.orchestrator.job import InputSettings
from loomwork.orchestrator.progress import Progress
from loomwork.orchestrator.shards import Shard
from loomwork.orchestrator.store.writer import RunStore

_MAX_HELD = 10_000


class Backlog:
    """Searches go by index. A row's repeats are neighbours, in one shard."""

    def __init__(
        self, input: Input, settings: InputSettings, store: RunStore, progress: Progress
    ) -> None:
        self.stamp = input.stamp  # of a file that has every finished row as it was
        self._input = input
        self._settings = settings
        self._shard = Shard.parse(settings.shard)
        self._repeat = settings.repeat
        self._store = store
        self._finished = store.finished
        self._progress = progress
        if input.num_rows is not None:
            progress.total_rows = settings.num_searches(input.num_rows)

    @property
    def total(self) -> int | None:
        """For the folder. A lower limit than before leaves the other rows still to do."""
        own = self._progress.total_rows
        if self._input.limit is None or self._store.total_rows is None:
            return own
        return own and max(own, self._store.total_rows)

    async def searches(self) -> AsyncGenerator[tuple[int, Any]]:
        if not self._input.can_reread:
            async for search in self._compared_as_they_come():
                yield search
            return
        if not (self.stamp and self.stamp == self._store.input_stamp):
            await self._compare_first()
        async with aclosing(self._input.read_only(self._is_wanted)) as rows:
            async for number, row in rows:
                for search in self._searches_of(number, row):
                    yield search

    async def count(self) -> None:
        """Of a long input, whose check goes on while its first rows are searched."""
        if self._input.can_reread and self._input.num_rows is None:
            self._set_total(await self._input.check_whole())

    def check_all_done(self) -> None:
        if self._progress.statuses.total() < (self._progress.total_rows or 0):
            raise JobError("the input became shorter during the run; restore it, and resume")

    async def _compare_first(self) -> None:
        """So that a changed input adds nothing to the folder before it is refused."""
        needed, count = -(-self._finished.end // self._repeat), 0
        async with aclosing(self._input.read()) as rows:
            while count < needed and (row := await anext(rows, rows)) is not rows:
                self._finished.check_row(count, self._repeat, row)
                count += 1
        self._check_end(count)
        if count < needed:
            self.stamp = None

    async def _compared_as_they_come(self) -> AsyncGenerator[tuple[int, Any]]:
        """Searches are held back until the finished rows after them have been compared too."""
        count, held = 0, list[tuple[int, Any]]()
        async for row in self._input.read():
            if self._shard.has(count):
                self._finished.check_row(count, self._repeat, row)
                held += self._searches_of(count, row)
            count += 1
            if count * self._repeat >= self._finished.end or len(held) > _MAX_HELD:
                ready, held = held, []
                for search in ready:
                    yield search
        self._check_end(count)
        self._set_total(count)
        for search in held:
            yield search

    def _is_wanted(self, number: int) -> bool:
        is_done = self._finished.has_all(number * self._repeat, self._repeat)
        return not is_done and self._shard.has(number)

    def _searches_of(self, number: int, row: Any) -> list[tuple[int, Any]]:
        indexes = range(number * self._repeat, (number + 1) * self._repeat)
        return [(index, row) for index in indexes if not self._finished.has(index)]

    def _check_end(self, num_rows: int) -> None:
        if num_rows != self._input.limit:
            self._finished.check_end(num_rows, self._repeat)

    def _set_total(self, num_rows: int) -> None:
        self._progress.total_rows = self._settings.num_searches(num_rows)
        self._store.write_meta("total_rows", self.total)
