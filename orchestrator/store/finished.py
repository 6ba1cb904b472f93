"""Which searches a folder had finished when it was opened, and from what rows."""

import sqlite3
from array import array
from typing import Any

from loomwork.clients.errors import JobError
from loomwork.orchestrator.hashing import row_digest

_UNFINISHED = 0


class Finished:
    """By index. Failed rows count as unfinished: they are tried again, and may be corrected."""

    def __init__(self, db: sqlite3.Connection) -> None:
        last = db.execute("SELECT row FROM rows WHERE status != 'failed' ORDER BY row DESC LIMIT 1")
        self.end: int = 1 + (last.fetchone() or [-1])[0]
        self._hashes = hashes = array("q", [_UNFINISHED]) * self.end
        for index, value in db.execute("SELECT row, input_hash FROM rows WHERE status != 'failed'"):
            hashes[index] = value

    def has(self, index: int) -> bool:
        return index < self.end and self._hashes[index] != _UNFINISHED

    def has_all(self, start: int, count: int) -> bool:
        return start + count <= self.end and _UNFINISHED not in self._hashes[start : start + count]

    def check_row(self, number: int, repeat: int, row: Any) -> None:
        """A row that has a finished search must be as it was."""
        hashes = set(self._hashes[number * repeat : (number + 1) * repeat]) - {_UNFINISHED}
        if hashes and hashes != {input_hash(row)}:
            raise _changed_input(f"row {number} differs")

    def check_end(self, num_rows: int, repeat: int) -> None:
        """The input has ended by itself, so it must have had every finished row."""
        if num_rows * repeat < self.end:
            raise _changed_input(f"row {(self.end - 1) // repeat} is gone")


def input_hash(row: Any) -> int:
    return int.from_bytes(row_digest(row)[:8], signed=True) | 1  # never _UNFINISHED


def _changed_input(what: str) -> JobError:
    return JobError(
        f"the input is not the one that this folder's run began with: {what}. "
        "Rows can be added at the end; for any other change, give a new --out"
    )
