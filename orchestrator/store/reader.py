"""Reads a run folder, also while its run is going. No read holds the writer up for long."""

import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec

from loomwork.clients.errors import JobError
from loomwork.orchestrator.store import database, layout, lock

EVERY_ROW = range(2**63 - 1)

_PAGE_BYTES = 2**20
_SHOWN_FAILURES = 5


def read_status(folder: str | Path) -> dict[str, Any]:
    folder = Path(folder).expanduser()
    with database.reading(folder) as db:
        db.execute("BEGIN")  # one snapshot for all the counts
        statuses = database.count_statuses(db)
        [totals] = db.execute(
            "SELECT total(nodes), total(generated_tokens), total(prompt_tokens) FROM rows"
        )
        [routes] = db.execute("SELECT total(tokens), total(routed), total(mismatched) FROM routes")
        [(num_started,)] = db.execute("SELECT count(DISTINCT row) FROM journal")
        failures = db.execute(
            f"SELECT line FROM rows CROSS JOIN results USING (row) WHERE {database.IS_FAILED} "
            "LIMIT ?",
            (_SHOWN_FAILURES,),
        ).fetchall()
        total_rows, job, spent = (database.read_meta(db, n) for n in ("total_rows", "job", "spent"))
    num_done = sum(statuses.values())
    nodes, generated_tokens, prompt_tokens = map(int, totals)
    records = [msgspec.json.decode(line) for (line,) in failures]
    collaboration = dict(zip(("tokens", "routed", "mismatched"), map(int, routes), strict=True))
    return {
        "state": state_of(lock.is_running(folder), num_done, total_rows),
        "rows": {"total": total_rows, "done": num_done, "started": num_started}
        | {status: statuses.get(status, 0) for status in ("ok", "rejected", "failed")},
        "nodes": nodes,
        "usage": {"generated_tokens": generated_tokens, "prompt_tokens": prompt_tokens},
        "collaboration": collaboration if collaboration["tokens"] else None,
        "models": spent or {},
        "failures": [{"row": record["row"], "error": record["error"]} for record in records],
        "job": job,
    }


def state_of(is_running: bool, num_done: int, total_rows: int | None) -> str:
    is_done = total_rows is not None and num_done >= total_rows
    return "running" if is_running else "done" if is_done else "stopped"


def read_results(folder: str | Path) -> Iterator[dict[str, Any]]:
    """The finished rows, as in results.jsonl but in the order of the input."""
    return (
        msgspec.json.decode(line)
        for line, _ in read_stored(Path(folder).expanduser(), with_trees=False)
    )


def read_stored(
    folder: Path, with_trees: bool, rows: range = EVERY_ROW
) -> Iterator[tuple[bytes, bytes | None]]:
    """Each finished row's line and packed tree, in the order of the input."""
    query = f"SELECT row, line, {'tree' if with_trees else 'NULL'} FROM results"
    query += " WHERE row >= ? AND row < ? ORDER BY row"
    with database.reading(folder) as db:
        start = rows.start
        while page := _first_page(db.execute(query, (start, rows.stop))):
            start = page[-1][0] + 1
            yield from ((line, tree) for _, line, tree in page)


def _first_page(cursor: sqlite3.Cursor) -> list[Any]:
    """Closing the cursor lets the writer in."""
    page, size = [], 0
    with closing(cursor):
        for found in cursor:
            page.append(found)
            if (size := size + len(found[1]) + len(found[2] or b"")) > _PAGE_BYTES:
                break
    return page


def unpack(packed: bytes, kind: Any = Any) -> Any:
    try:
        return msgspec.json.decode(zlib.decompress(packed), type=kind)
    except zlib.error as error:
        raise JobError(f"the run's {layout.DATABASE} is damaged: {error}") from error


def read_tree(folder: str | Path, row: int) -> dict[str, Any]:
    with database.reading(Path(folder).expanduser()) as db:
        found = db.execute("SELECT tree FROM results WHERE row = ?", (row,)).fetchone()
    if not found or not found[0]:
        raise JobError(f"{folder} has no tree for row {row}")
    tree: dict[str, Any] = unpack(found[0])
    return tree


def read_traces(folder: str | Path) -> Iterator[dict[str, Any]]:
    """The trace of each result that has one, in the order of the input."""
    for trace in read_undecoded_traces(folder):
        yield trace | {"tokens": msgspec.json.decode(trace["tokens"])}


def read_undecoded_traces(folder: str | Path) -> Iterator[dict[str, Any]]:
    """With `tokens` left as JSON."""
    query = "SELECT row, line, traces FROM traces JOIN results USING (row) WHERE row > ?"
    with database.reading(Path(folder).expanduser()) as db:
        row = -1
        while page := db.execute(f"{query} ORDER BY row LIMIT 1", (row,)).fetchall():
            [(row, line, packed)] = page
            record = msgspec.json.decode(line)
            traces = unpack(packed, list[msgspec.Raw])
            for number, (result, tokens) in enumerate(zip(record["results"], traces, strict=True)):
                place = {"row": row, "input": record["input"], "result": number}
                yield place | {"text": result["text"], "tokens": tokens}
