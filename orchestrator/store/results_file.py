"""Keeps results.jsonl equal to the lines in the database, which are always committed first."""

import itertools
import os
import sqlite3
from contextlib import closing
from pathlib import Path

from loomwork.clients.log import log
from loomwork.orchestrator.store.database import IS_FAILED

_LINES_FROM = "SELECT line FROM rows JOIN results USING (row) WHERE number >= ? ORDER BY number"


def reconcile(db: sqlite3.Connection, path: Path) -> None:
    """Add what a crash left out, a torn line included.

    A file that does not end as the database says has been edited. It is kept under another name.
    """
    size = path.stat().st_size if path.exists() else 0
    number, start = _line_before(db, size)
    if size:
        [line] = db.execute(_LINES_FROM + " LIMIT 1", (number,)).fetchone() or [b""]
        with path.open("rb") as file:
            file.seek(start)
            is_ours = line.startswith(file.read(len(line) + 1))
        if not is_ours:
            _set_aside(path)
            number = start = size = 0
    with path.open("ab") as file:
        for (line,) in db.execute(_LINES_FROM, (number,)):
            file.write(line[max(0, size - start) :])
            start += len(line)


def drop_failed(db: sqlite3.Connection, path: Path) -> None:
    """Remove the failed rows. The file is cut first, so that a crash leaves it merely short."""
    [(first,)] = db.execute(f"SELECT min(number) FROM rows WHERE {IS_FAILED}")
    if first is None:
        return
    [(size,)] = db.execute("SELECT total(line_bytes) FROM rows WHERE number < ?", (first,))
    os.truncate(path, int(size))
    with db:
        db.execute(
            "DELETE FROM results WHERE row IN (SELECT row FROM rows WHERE status = 'failed')"
        )
        db.execute("DELETE FROM rows WHERE status = 'failed'")
    reconcile(db, path)


def _line_before(db: sqlite3.Connection, size: int) -> tuple[int, int]:
    """The number and offset of the last line that starts before `size`."""
    [(offset,)] = db.execute("SELECT coalesce(sum(line_bytes), 0) FROM rows")
    with closing(db.execute("SELECT number, line_bytes FROM rows ORDER BY number DESC")) as lines:
        for number, num_bytes in lines if size else ():
            if (offset := offset - num_bytes) < size:
                return number, offset
    return 0, 0


def _set_aside(path: Path) -> None:
    names = (path.with_name(f"{path.stem}.edited-{n}{path.suffix}") for n in itertools.count(1))
    kept = next(name for name in names if not name.exists())
    path.rename(kept)
    log.warning("results.jsonl was changed from outside and is rebuilt", kept_as=str(kept))
