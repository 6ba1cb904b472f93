"""A folder that two machines share, on file systems whose locks fail in either way."""

import errno
import fcntl
import json
import sqlite3
import time
from contextlib import aclosing, closing

import pytest

import loomwork
from loomwork.orchestrator.store import lock
from tests.support.helpers import run

ROWS = [f"P{i}" for i in range(3)]


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    for name, seconds in (("BEAT", 0.02), ("STOPPING", 0.05), ("SILENT", 0.2)):
        monkeypatch.setattr(lock, f"_{name}_SECONDS", seconds)


def leave_note(folder, age=0):
    note = {"run": "theirs", "kernel": "other", "host": "node7", "time": time.time() - age}
    (folder / "run.lock").write_text(json.dumps(note))


async def test_a_live_run_on_another_machine_is_seen_where_locks_are_not_shared(
    toy, tmp_path, monkeypatch
):
    monkeypatch.setattr(lock, "_SILENT_SECONDS", 60)
    monkeypatch.setattr(lock, "_try_lock", lambda *_: True)
    async with aclosing(loomwork.stream(toy.job(), ROWS * 999, tmp_path)) as events:
        await anext(events)
        monkeypatch.setattr(lock, "_kernel", lambda: "another")
        assert loomwork.read_status(tmp_path)["state"] == "running"
        with pytest.raises(loomwork.JobError, match="another run is using"):
            await run(toy.job(), ROWS, tmp_path)
    assert loomwork.read_status(tmp_path)["state"] == "stopped"


@pytest.mark.parametrize("are_locks_left", [False, True])
async def test_a_dead_run_on_another_machine_never_blocks_a_restart(toy, tmp_path, are_locks_left):
    await run(toy.job(), ROWS[:1], tmp_path)
    leave_note(tmp_path, age=99)
    with (
        (tmp_path / "run.lock").open() as file,
        closing(sqlite3.connect(tmp_path / "run.sqlite")) as db,
    ):
        if are_locks_left:  # it died in mid-commit
            fcntl.flock(file, fcntl.LOCK_EX)
            db.execute("PRAGMA journal_mode = TRUNCATE")
            db.execute("PRAGMA cache_size = 1")
            db.execute("DELETE FROM results")
            db.execute("INSERT INTO meta VALUES ('spill', zeroblob(1000000))")
        assert await run(toy.job(), ROWS, tmp_path) == await run(toy.job(), ROWS)


async def test_a_run_that_was_taken_for_dead_writes_nothing_more(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_BEAT_SECONDS", 60)

    async def take_over(request, body):
        if b"P" in bytes(body["prompt"][0]) if isinstance(body["prompt"][0], list) else False:
            leave_note(tmp_path)

    toy.fault = take_over
    with pytest.raises(loomwork.RunStopped, match="a run on node7 has taken over"):
        await run(toy.job(), ROWS, tmp_path)
    assert not list(loomwork.read_results(tmp_path))
    assert "theirs" in (tmp_path / "run.lock").read_text()


async def test_nor_does_one_that_was_taken_for_dead_while_it_started(toy, tmp_path, monkeypatch):
    await run(toy.job(), ["", "P"], tmp_path)
    monkeypatch.setattr(lock, "_BEAT_SECONDS", 60)
    before = (tmp_path / "results.jsonl").read_bytes()

    async def take_over(request, body):
        leave_note(tmp_path)

    toy.fault = take_over
    with pytest.raises(loomwork.RunStopped, match="has taken over"):
        await run(toy.job(), ["", "P"], tmp_path)
    assert (tmp_path / "results.jsonl").read_bytes() == before


async def test_a_paused_run_on_this_machine_keeps_its_folder(toy, tmp_path):
    await run(toy.job(), ROWS[:1], tmp_path)
    with (tmp_path / "run.lock").open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        with pytest.raises(loomwork.JobError, match="another run is using"):
            await run(toy.job(), ROWS, tmp_path)


async def test_a_file_system_without_locks_is_named(toy, tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.raises(loomwork.JobError, match="as a run folder: No locks available"):
        await run(toy.job(), ROWS, tmp_path)


async def test_the_database_keeps_a_rollback_journal(toy, tmp_path):
    await run(toy.job(), ROWS, tmp_path)
    write_version = (tmp_path / "run.sqlite").read_bytes()[18]
    assert write_version == 1  # WAL, which needs memory that all its users share, has 2
