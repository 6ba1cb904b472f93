"""The SQLite file: its schema, its format version, and how it is opened."""

import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import msgspec

from loomwork.clients.errors import JobError
from loomwork.orchestrator.store import layout

FORMAT_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"Loom")
_BUSY_SECONDS = 600
IS_FAILED = "status != 'ok' AND status = 'failed'"  # so that the index is used

# `rows` is apart from the large `results` so that resume and status read few pages. Its `number`
# is the order of the lines in results.jsonl. A `tree` and `traces` are JSON, compressed with zlib.
# Only a row that a pair wrote has a line in `routes`.
_SCHEMA = f"""
BEGIN;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE meta (name TEXT PRIMARY KEY, json BLOB NOT NULL);
CREATE TABLE journal (
    row INTEGER, place BLOB, request_hash BLOB NOT NULL, reply BLOB NOT NULL,
    PRIMARY KEY (row, place)
);
CREATE TABLE rows (
    number INTEGER PRIMARY KEY, row INTEGER NOT NULL UNIQUE, input_hash INTEGER NOT NULL,
    status TEXT NOT NULL, line_bytes INTEGER NOT NULL,
    nodes INTEGER NOT NULL, generated_tokens INTEGER NOT NULL, prompt_tokens INTEGER NOT NULL
);
CREATE INDEX flawed ON rows (status) WHERE status != 'ok';
CREATE TABLE results (row INTEGER PRIMARY KEY, line BLOB NOT NULL, tree BLOB);
CREATE TABLE routes (
    row INTEGER PRIMARY KEY, tokens INTEGER NOT NULL, routed INTEGER NOT NULL,
    mismatched INTEGER NOT NULL
);
CREATE TABLE traces (row INTEGER PRIMARY KEY, traces BLOB NOT NULL);
COMMIT;
"""


@contextmanager
def connect(folder: Path, *, create: bool = False) -> Iterator[sqlite3.Connection]:
    """Even a reader opens the file for writing if it may, to roll back what a crash left."""
    path = folder / layout.DATABASE
    if not create and not path.is_file():
        raise JobError(f"{folder} is not a run folder: it has no {layout.DATABASE}")
    with closing(sqlite3.connect(path, timeout=_BUSY_SECONDS, check_same_thread=False)) as db:
        try:
            application_id, version, num_pages = (
                db.execute(f"PRAGMA {name}").fetchone()[0]
                for name in ("application_id", "user_version", "page_count")
            )
        except sqlite3.DatabaseError as error:
            raise JobError(f"cannot open {path}: {error}") from error
        if create and not num_pages:
            db.executescript(_SCHEMA)
        elif not num_pages:
            raise JobError(f"the run in {folder} has not begun")
        elif application_id != _APPLICATION_ID:
            raise JobError(f"{path} is not a Loomwork run")
        elif version != FORMAT_VERSION:
            raise JobError(f"{path} has format {version}; upgrade Loomwork to open it")
        if create:
            # A rollback journal, because WAL is unsafe on a network file system.
            db.execute("PRAGMA journal_mode = TRUNCATE")
            db.execute("PRAGMA synchronous = FULL")
        yield db


@contextmanager
def reading(folder: Path) -> Iterator[sqlite3.Connection]:
    try:
        with connect(folder) as db:
            yield db
    except sqlite3.DatabaseError as error:
        raise JobError(f"cannot read {folder / layout.DATABASE}: {error}") from error


def read_meta(db: sqlite3.Connection, name: str) -> Any:
    found = db.execute("SELECT json FROM meta WHERE name = ?", (name,)).fetchone()
    return msgspec.json.decode(found[0]) if found else None


def count_statuses(db: sqlite3.Connection) -> dict[str, int]:
    counts = dict(db.execute("SELECT status, count(*) FROM rows WHERE status != 'ok' GROUP BY 1"))
    [(total,)] = db.execute("SELECT count(*) FROM rows")
    return counts | {"ok": total - sum(counts.values())}


def shake_off_locks(folder: Path) -> None:
    """A machine that died may hold SQLite's locks too. They are on a file, and not on its copy."""
    for name in (f"{layout.DATABASE}-journal", layout.DATABASE):
        if (path := folder / name).exists():
            copy = shutil.copy(path, folder / f"{name}.part")
            with Path(copy).open("rb") as file:
                os.fsync(file.fileno())
            Path(copy).replace(path)
