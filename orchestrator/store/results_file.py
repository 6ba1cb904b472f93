"""Keeps results.jsonl equal to the lines in the database, which are always committed first."""

import itertools
import sqlite3
from pathlib import Path

from loomwork.clients.log import log


def reconcile(db: sqlite3.Connection, path: Path) -> int:
    """Add what a crash left out, a torn line included, and return the file's size.

    A file that does not end as the database says has been edited. It is kept under another name.
    """
    size = path.stat().st_size if path.exists() else 0
    start = 0
    if size:
        last = db.execute(
            "SELECT offset, line FROM results WHERE offset < ? ORDER BY offset DESC LIMIT 1",
            (size,),
        ).fetchone()
        start, line = last or (0, b"")
        with path.open("rb") as file:
            file.seek(start)
            is_ours = line.startswith(file.read(len(line) + 1))
        if not is_ours:
            _set_aside(path)
            size = start = 0
    with path.open("ab") as file:
        for offset, line in db.execute(
            "SELECT offset, line FROM results WHERE offset >= ? ORDER BY offset", (start,)
        ):
            file.write(line[max(0, size - offset) :])
        return file.tell()


def _set_aside(path: Path) -> None:
    names = (path.with_name(f"{path.stem}.edited-{n}{path.suffix}") for n in itertools.count(1))
    kept = next(name for name in names if not name.exists())
    path.rename(kept)
    log.warning("results.jsonl was changed from outside and is rebuilt", kept_as=str(kept))
