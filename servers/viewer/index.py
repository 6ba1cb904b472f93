"""An index of a run's finished rows, which follows the run as it grows."""

import math
import re
import sqlite3
import threading
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from loomwork.servers.viewer.folder import Stamp, read_page
from loomwork.servers.viewer.histogram import IN_RANGE, histogram
from loomwork.servers.viewer.texts import Line, decode_line, fold

# `texts` is apart so that sorting and counting read few pages. `hits` are the latest search's.
_SCHEMA = """
PRAGMA page_size = 32768;
PRAGMA journal_mode = OFF;
PRAGMA cache_size = -32768;
CREATE TABLE entries (number INTEGER PRIMARY KEY, row INTEGER, status TEXT, score REAL);
CREATE INDEX by_row ON entries (row);
CREATE INDEX by_score ON entries (score, row);
CREATE TABLE texts (number INTEGER PRIMARY KEY, haystack BLOB);
CREATE TABLE hits (number INTEGER PRIMARY KEY);
"""
_ORDERS = {
    "row": "row",
    "best": "score DESC, row",
    "worst": "score NULLS LAST, row",
    "newest": "number DESC",
}
_ROW_NUMBER = re.compile(r"#?([0-9]{1,18})")
_MAX_WITNESSES = 256


class Query(Struct, forbid_unknown_fields=True):
    text: str = ""
    status: Literal["ok", "rejected", "failed"] | None = None
    low: float | None = None
    high: float | None = None
    sort: Literal["row", "best", "worst", "newest"] = "row"
    offset: Annotated[int, Meta(ge=0, le=2**53)] = 0
    limit: Annotated[int, Meta(ge=0, le=200)] = 50


class RowIndex:
    """One thread at a time may call `advance`, and any may ask."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.Lock()  # never held while the run is read
        # With no name, SQLite makes a file that is unlinked at once, so not even a kill leaves it.
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.executescript(_SCHEMA)
        self._totals: dict[str, Counter[str]] = defaultdict(Counter)  # by status
        self._last: Stamp | None = None
        self._last_kept: Stamp | None = None  # the last that did not fail
        self._from_first_failure: list[Stamp] = []
        self._needle, self._searched_to = b"", 0
        # One moves on with every change, and one whenever rows are dropped. They start from the
        # clock, so that a page notices a restarted viewer.
        self._version = self._epoch = time.time_ns() // 1000
        self._summary: dict[str, Any] = {}

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def advance(self) -> bool:
        """Take in one page of the run's rows. Returns whether anything changed.

        A resume deletes all failed rows at once. The first one's number is then either missing, or
        used again if all after it had failed too. So the rows from there on are the witnesses.
        """
        last = [self._last] if self._last else []
        page = read_page(self._folder, self._last_number, self._from_first_failure or last)
        if page == []:
            return False
        lines = [(stamp, decode_line(line)) for stamp, line in page or []]
        texts = [(stamp.number, line.haystack()) for stamp, line in lines]
        with self._lock, self._db:
            if page:
                self._add(lines, texts)
            elif self._from_first_failure:
                self._drop(["failed"])
            else:  # another run has taken the folder's place
                self._last_kept = None
                self._drop(list(self._totals))
            self._version += 1
        return True

    def summary(self) -> dict[str, Any]:
        with self._lock:
            if self._summary.get("version") != self._version:
                self._summary = {
                    "version": self._version,
                    "epoch": self._epoch,
                    "statuses": {status: each["rows"] for status, each in self._totals.items()},
                    "totals": sum(self._totals.values(), Counter()),
                    "scores": histogram(self._db),
                }
            return self._summary

    def find(self, query: Query) -> tuple[int, list[int]]:
        """How many rows match, and those of the page."""
        conditions, order = ["true"], _ORDERS[query.sort]
        values = structs.asdict(query)
        if query.status:
            conditions.append("status = :status")
        if query.low is not None or query.high is not None:
            conditions.append(IN_RANGE)
            values["low"] = -math.inf if query.low is None else query.low
            values["high"] = math.inf if query.high is None else query.high
        if number := _ROW_NUMBER.fullmatch(query.text.strip()):
            conditions.append("(number IN hits OR row = :row)")
            order, values["row"] = f"row != :row, {order}", int(number[1])
        elif query.text:
            conditions.append("number IN hits")
        matching = f"FROM entries WHERE {' AND '.join(conditions)}"
        with self._lock, self._db:
            if query.text:
                self._search(fold(query.text))
            [(count,)] = self._db.execute(f"SELECT count(*) {matching}", values)
            page = f"SELECT row {matching} ORDER BY {order} LIMIT :limit OFFSET :offset"
            return count, [row for (row,) in self._db.execute(page, values)]

    @property
    def _last_number(self) -> int:
        return self._last.number if self._last else 0

    def _search(self, needle: bytes) -> None:
        """Scrolling and live updates repeat a search, so each text is scanned for it only once."""
        if needle != self._needle:
            self._db.execute("DELETE FROM hits")
            self._needle, self._searched_to = needle, 0
        self._db.execute(
            "INSERT INTO hits SELECT number FROM texts WHERE number > ? AND instr(haystack, ?)",
            (self._searched_to, needle),
        )
        self._searched_to = self._last_number

    def _add(self, lines: list[tuple[Stamp, Line]], texts: list[tuple[int, bytes]]) -> None:
        entries = [(stamp.number, stamp.row, stamp.status, line.score) for stamp, line in lines]
        self._db.executemany("INSERT INTO entries VALUES (?, ?, ?, ?)", entries)
        self._db.executemany("INSERT INTO texts VALUES (?, ?)", texts)
        witnesses = self._from_first_failure
        for stamp, line in lines:
            totals = self._totals[stamp.status]
            totals["rows"] += 1
            totals["nodes"] += stamp.nodes
            totals["generated_tokens"] += stamp.generated_tokens
            totals["prompt_tokens"] += stamp.prompt_tokens
            if line.collaboration:
                totals.update(structs.asdict(line.collaboration))
            self._last = stamp
            if stamp.status != "failed":
                self._last_kept = stamp
            if (witnesses or stamp.status == "failed") and len(witnesses) < _MAX_WITNESSES:
                witnesses.append(stamp)

    def _drop(self, statuses: list[str]) -> None:
        for status in statuses:
            for table in ("texts", "entries"):
                dropped = "SELECT number FROM entries WHERE status = ?"
                self._db.execute(f"DELETE FROM {table} WHERE number IN ({dropped})", (status,))
            del self._totals[status]
        self._last, self._from_first_failure, self._needle = self._last_kept, [], b""
        self._epoch += 1
