"""Reads the run folder. A reader holds up the run's commits, so every read here is short."""

import sqlite3
import zlib
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from loomwork.clients.errors import JobError
from loomwork.orchestrator.store import database, lock
from loomwork.orchestrator.store.reader import read_tree, state_of
from loomwork.servers.viewer.texts import Line, decode_line, excerpt, input_text

UNREADABLE = (JobError, OSError, sqlite3.Error, zlib.error, msgspec.DecodeError)

_PAGE_ROWS = 1000
_PAGE_BYTES = 2**21


class Stamp(NamedTuple):
    """A line of the `rows` table."""

    number: int
    row: int
    input_hash: int
    status: str
    line_bytes: int
    nodes: int
    generated_tokens: int
    prompt_tokens: int


_STAMP = ", ".join(Stamp._fields)


def read_page(folder: Path, after: int, witnesses: list[Stamp]) -> list[tuple[Stamp, bytes]] | None:
    """The next lines by number, or None if the `witnesses` no longer stand in a run as they did."""
    with database.connect(folder) as db:
        db.execute("BEGIN")  # so that no resume comes between the check and the page
        if witnesses:
            query = f"SELECT {_STAMP} FROM rows WHERE number >= ? ORDER BY number LIMIT ?"
            if db.execute(query, (witnesses[0].number, len(witnesses))).fetchall() != witnesses:
                return None
        query = f"SELECT line, {_STAMP} FROM rows CROSS JOIN results USING (row) WHERE number > ?"
        page, num_bytes = [], 0
        with closing(db.execute(f"{query} ORDER BY number LIMIT ?", (after, _PAGE_ROWS))) as found:
            for line, *stamp in found:
                page.append((Stamp(*stamp), line))
                if (num_bytes := num_bytes + len(line)) > _PAGE_BYTES:
                    break
    return page


def read_progress(folder: Path) -> dict[str, Any]:
    """Unlike `read_status`, it scans no table, and so can be asked every second."""
    is_running = lock.is_running(folder)
    with database.connect(folder) as db:
        [(num_done,)] = db.execute("SELECT count(*) FROM rows")
        total, job, spent, pulse = (
            database.read_meta(db, name) for name in ("total_rows", "job", "spent", "pulse")
        )
        live = pulse.pop("live") if pulse else []
        live = [each for each in live if is_running and not _line(db, each["row"])]
    costs = [model["cost"] for model in (spent or {}).values() if model["cost"] is not None]
    return {
        "name": folder.resolve().name,
        "state": state_of(is_running, num_done, total),
        "done": num_done,
        "total": total,
        "cost": sum(costs) if costs else None,
        "job": job and _public_settings(job),
        "pulse": pulse,
        "live": [
            {"row": each["row"], "input": excerpt([input_text(each["input"])])[-1]} for each in live
        ],
    }


def read_listed(folder: Path, rows: Iterable[int], needle: str) -> list[dict[str, Any] | None]:
    """None stands for a row that a resume has just dropped."""
    with database.connect(folder) as db:
        lines = [_line(db, row) for row in rows]
    return [_listed(decode_line(line), needle) if line else None for line in lines]


def read_row(folder: Path, row: int) -> dict[str, Any] | None:
    """A finished row has a `record`, and a `tree` unless it failed. A live one has only a tree."""
    with database.connect(folder) as db:
        if not (line := _line(db, row)):
            pulse = database.read_meta(db, "pulse") if lock.is_running(folder) else None
            trees = [each["tree"] for each in pulse["live"] if each["row"] == row] if pulse else []
            return {"record": None, "tree": trees[0]} if trees else None
    has_tree = decode_line(line).status != "failed"
    return {"record": msgspec.Raw(line), "tree": read_tree(folder, row) if has_tree else None}


def _line(db: sqlite3.Connection, row: int) -> bytes | None:
    found = db.execute("SELECT line FROM results WHERE row = ?", (row,)).fetchall()
    return found[0][0] if found else None


def _listed(line: Line, needle: str) -> dict[str, Any]:
    return {
        "row": line.row,
        "status": line.status,
        "score": line.score,
        "input": excerpt([input_text(line.input)], needle),
        "output": excerpt(line.outputs, needle),
    }


def _public_settings(job: dict[str, Any]) -> dict[str, Any]:
    """Picked by name, so that no address or header can reach the page."""
    generator, search = job["generator"], job["search"]
    return {
        "strategy": search["strategy"],
        "budget": search["budget"],
        "temperature": search["temperature"],
        "vote": search["vote"],
        "model": generator["model"],
        "large": (generator["collaborate"] or {}).get("large"),
    }
