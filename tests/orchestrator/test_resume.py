"""The run folder: what a stop, a crash or a change does to it."""

import asyncio
import os
import random
import sqlite3
from contextlib import aclosing, closing

import pytest

import loomwork
from loomwork.orchestrator.inputs import files
from loomwork.orchestrator.store.finished import Finished
from loomwork.orchestrator.store.writer import RunStore
from tests.support.helpers import read_lines, run, write_rows
from tests.support.toy_server import ToyServer, letters

ROWS = [{"prompt": f"P{i}"} for i in range(6)]


async def run_until(job, rows, out, num_nodes):
    async with aclosing(loomwork.stream(job, rows, out)) as events:
        async for event in events:
            num_nodes -= event["event"] == "node"
            if not num_nodes:
                return


def count(out, table):
    with closing(sqlite3.connect(out / "run.sqlite")) as db:
        return db.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


async def test_a_run_stopped_again_and_again_equals_an_unbroken_one(toy, tmp_path):
    toy.max_delay = 0.01
    job = toy.job(generator={"max_in_flight": 4}, search={"results": 2, "budget": 7})
    expected = await run(job, ROWS)
    for num_nodes in (1, 9, 15, 15):
        await run_until(job, ROWS, tmp_path, num_nodes)
    assert await run(job, ROWS, tmp_path) == expected
    assert sorted(read_lines(tmp_path / "results.jsonl"), key=lambda r: r["row"]) == expected
    assert count(tmp_path, "journal") == 0


async def test_nodes_streamed_before_a_stop_survive_it(toy, tmp_path):
    toy.write = lambda prefix, sample: letters(random.random(), sample)
    async with aclosing(loomwork.stream(toy.job(), ROWS, tmp_path)) as events:
        seen = [await anext(events) for _ in range(40)]
    await run(toy.job(), ROWS, tmp_path)
    for event in seen:
        if event["event"] == "node":
            node = loomwork.read_tree(tmp_path, event["row"])["nodes"][event["node"]]
            assert (node["text"], node["score"]) == (event["text"], event["score"])


async def test_journalled_replies_are_not_asked_for_again(toy, tmp_path):
    await run(toy.job(), ROWS[:1])
    whole, toy.requests = toy.requests, []
    stalled = asyncio.Event()

    async def stall(request, body):
        if len(toy.requests) == len(whole) - 3:
            stalled.set()
            await asyncio.Event().wait()

    toy.fault = stall
    events = loomwork.stream(toy.job(), ROWS[:1], tmp_path)
    reader = asyncio.create_task(anext(event async for event in events if not event))
    await stalled.wait()
    reader.cancel()
    await asyncio.wait([reader])
    toy.fault, toy.requests = None, []
    await run(toy.job(), ROWS[:1], tmp_path)
    num_start_up_checks = 3
    assert toy.requests[num_start_up_checks:] == whole[-4:]


async def test_a_row_edited_mid_search_starts_again_and_says_so(toy, tmp_path):
    await run_until(toy.job(), ROWS[:1], tmp_path, 1)
    assert count(tmp_path, "journal")
    assert await run(toy.job(), ["edited"], tmp_path) == await run(toy.job(), ["edited"])
    assert "starts again row=0" in (tmp_path / "run.log").read_text()


async def test_rows_can_be_added_and_servers_changed(toy, tmp_path):
    await run(toy.job(), ROWS[:2], tmp_path)
    async with ToyServer().running() as other:
        assert await run(other.job(), ROWS, tmp_path) == await run(toy.job(), ROWS)
    assert not any(prompt[:2] == list(b"P0") for prompt in other.prompts(judged=False))


async def test_failed_rows_are_tried_again_and_may_be_corrected(toy, tmp_path):
    await run(toy.job(), ROWS[:1], tmp_path)
    flawed = await run(toy.job(), [ROWS[0], {"promt": "P1"}, *ROWS[2:5], {}], tmp_path)
    assert [record["row"] for record in flawed if record["status"] == "failed"] == [1, 5]
    expected, toy.requests = await run(toy.job(), ROWS), []
    assert await run(toy.job(), ROWS, tmp_path) == expected
    assert sorted(read_lines(tmp_path / "results.jsonl"), key=lambda r: r["row"]) == expected
    assert {bytes(prompt[:2]) for prompt in toy.prompts(judged=False)[1:]} == {b"P1", b"P5"}


async def test_a_stream_that_was_left_makes_way_for_the_next(toy, tmp_path):
    async for _ in loomwork.stream(toy.job(), ROWS, tmp_path):
        break
    events = [event async for event in loomwork.stream(toy.job(), ROWS, tmp_path)]
    assert sum(event["event"] == "result" for event in events) == len(ROWS)


async def test_an_input_that_shrinks_during_the_run_is_not_called_done(toy):
    rows = ROWS * 50

    async def shrink(request, body):
        del rows[200:]

    toy.fault = shrink
    with pytest.raises(loomwork.JobError, match="became shorter"):
        await asyncio.to_thread(loomwork.run, toy.job(), rows)


async def test_an_error_in_the_users_rows_is_not_blamed_on_the_disk(toy, tmp_path):
    rows = ({"prompt": path.read_text()} for path in [tmp_path / "missing"])
    with pytest.raises(FileNotFoundError):
        await asyncio.to_thread(loomwork.run, toy.job(), rows)


async def test_a_finished_run_needs_no_server(tmp_path):
    async with ToyServer().running() as toy:
        records = await run(toy.job(), ROWS, tmp_path)
    assert await run(toy.job(), ROWS, tmp_path) == records


@pytest.mark.parametrize(
    ("sections", "rows", "message"),
    [
        ({"seed": 1}, ROWS, "seed was 0 and is now 1"),
        ({"search": {"budget": 9}}, ROWS, "search.budget was 12 and is now 9"),
        ({"generator": {"model": "other"}}, ROWS, "generator.model was 'toy'"),
        ({"scorer": {"questions": ["Bad?"]}}, ROWS, "scorer.0.questions was"),
        ({"scorer": {"model": "other"}}, ROWS, "scorer.0.model was 'toy'"),
        ({}, ROWS[::-1], "row 0 differs"),
        ({}, ROWS[:2], "row 2 is gone"),
    ],
)
async def test_a_changed_job_or_input_is_refused(toy, tmp_path, sections, rows, message):
    await run(toy.job(), ROWS[:3], tmp_path)
    before = (tmp_path / "results.jsonl").read_bytes()
    with pytest.raises(loomwork.JobError, match=message):
        await run(toy.job(**sections), rows, tmp_path)
    assert (tmp_path / "results.jsonl").read_bytes() == before


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [(None, "4bit", "quantize was None and is now '4bit'"), ("4bit", None, "is not served so")],
)
async def test_a_server_that_comes_back_with_other_weights_is_refused(
    toy, tmp_path, before, after, message
):
    toy.quantize = before
    await run(toy.job(), ROWS[:1], tmp_path)
    assert len(await run(toy.job(), ROWS[:2], tmp_path)) == 2
    toy.quantize = after
    with pytest.raises(loomwork.JobError, match=message):
        await run(toy.job(), ROWS, tmp_path)


@pytest.mark.parametrize("kind", [list, iter])
async def test_a_changed_input_adds_nothing_before_it_is_refused(toy, tmp_path, kind):
    await run(toy.job(), [*[""] * 200, "last"], tmp_path)
    before, toy.requests = (tmp_path / "results.jsonl").read_bytes(), []
    with pytest.raises(loomwork.JobError, match="row 200 differs"):
        await asyncio.to_thread(loomwork.run, toy.job(), kind(["new"] * 201), tmp_path)
    assert ((tmp_path / "results.jsonl").read_bytes(), toy.requests) == (before, [])


async def test_only_a_file_that_is_untouched_is_not_compared_again(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_SETTLING_SECONDS", 0)
    compared, check_row = [], Finished.check_row
    monkeypatch.setattr(Finished, "check_row", lambda *a: compared.append(a[1]) or check_row(*a))
    path, out = write_rows(tmp_path / "in.jsonl", "abcd"), tmp_path / "out"

    def resume(limit):
        return asyncio.to_thread(loomwork.run, toy.job(), path, out, limit=limit)

    await resume(2)
    assert (len(await resume(3)), compared) == (3, [])
    was = path.stat()
    await asyncio.sleep(0.02)
    os.utime(write_rows(path, "abXd"), ns=(was.st_atime_ns, was.st_mtime_ns))
    await resume(2)  # which says nothing of the rest
    with pytest.raises(loomwork.JobError, match="row 2 differs"):
        await resume(4)


async def test_a_file_that_is_written_during_the_run_stops_it_until_a_resume(toy, tmp_path):
    path, out = write_rows(tmp_path / "in.jsonl", ["old"] * 100), tmp_path / "out"

    async def rewrite(request, body):
        toy.fault = None
        write_rows(path, ["old"] * 100 + ["new"])

    toy.fault = rewrite
    with pytest.raises(loomwork.RunStopped, match="has changed during the run"):
        await asyncio.to_thread(loomwork.run, toy.job(), path, out)
    assert loomwork.read_status(out)["state"] == "stopped"
    assert len(await asyncio.to_thread(loomwork.run, toy.job(), path, out)) == 101


async def test_a_function_that_changes_its_row_leaves_the_run_resumable(toy, tmp_path):
    def meddle(prompt, response, row):
        row["tags"].append(1)
        return 0

    job, rows = toy.job(scorer=[meddle]), [{"prompt": "P", "tags": []}]
    [record] = await run(job, rows, tmp_path)
    assert (record["input"], await run(job, rows, tmp_path)) == (rows[0], [record])


async def test_a_folder_is_done_only_when_it_has_every_row(toy, tmp_path):
    def counts():
        status = loomwork.read_status(tmp_path)
        return status["state"], status["rows"]["done"], status["rows"]["total"]

    await run(toy.job(), ["", "a", "b", ""], tmp_path)
    await asyncio.to_thread(loomwork.run, toy.job(), ["c", "a", "b", ""], tmp_path, limit=2)
    assert counts() == ("stopped", 3, 4)
    await run(toy.job(), ["c", "a", "b", ""], tmp_path)
    await run(toy.job(), "cab", tmp_path)  # without the row that fails
    assert (counts(), len(read_lines(tmp_path / "results.jsonl"))) == (("done", 3, 3), 3)
    with pytest.raises(loomwork.RunStopped):
        await run(toy.job(limits={"tokens": 1}), "cabd", tmp_path)
    assert counts() == ("stopped", 3, 4)


async def test_a_refused_start_does_not_bind_the_folder(toy, tmp_path):
    toy.coverage = 0.001
    with pytest.raises(loomwork.JobError, match="noise"):
        await run(toy.job(), ROWS, tmp_path)
    toy.coverage = 0.9
    assert len(await run(toy.job(seed=5), ROWS, tmp_path)) == len(ROWS)


@pytest.mark.parametrize("share", [0, 0.3, 0.999, None])
async def test_a_torn_or_lost_results_file_is_rebuilt(toy, tmp_path, share):
    await run(toy.job(), ROWS, tmp_path)
    path = tmp_path / "results.jsonl"
    whole = path.read_bytes()
    path.unlink() if share is None else path.write_bytes(whole[: int(share * len(whole))])
    await run(toy.job(), ROWS, tmp_path)
    assert path.read_bytes() == whole
    assert not list(tmp_path.glob("*edited*"))


@pytest.mark.parametrize("edit", [lambda text: text + b"mine\n", lambda text: text[9:]])
async def test_an_edited_results_file_is_kept_beside_the_rebuilt_one(toy, tmp_path, edit):
    await run(toy.job(), ROWS, tmp_path)
    path = tmp_path / "results.jsonl"
    path.write_bytes(edit(whole := path.read_bytes()))
    await run(toy.job(), ROWS, tmp_path)
    assert path.read_bytes() == whole
    assert (tmp_path / "results.edited-1.jsonl").read_bytes() == edit(whole)


@pytest.mark.parametrize(
    "name",
    ["results.jsonl", "run.sqlite", "run.log", "run.lock", "model-v2.log", "run.sqlite-journal"],
)
async def test_files_that_are_not_a_runs_are_left_alone(toy, tmp_path, name):
    (tmp_path / name).write_text("my own work, a week of it")
    with pytest.raises(loomwork.JobError, match=name):
        await run(toy.job(), ROWS, tmp_path)
    assert (tmp_path / name).read_text() == "my own work, a week of it"


async def test_a_folder_has_one_run_at_a_time(toy, tmp_path):
    async with aclosing(loomwork.stream(toy.job(), ROWS * 999, tmp_path)) as events:
        await anext(events)
        assert loomwork.read_status(tmp_path)["state"] == "running"
        with pytest.raises(loomwork.JobError, match="another run"):
            await run(toy.job(), ROWS, tmp_path)
    assert loomwork.read_status(tmp_path)["state"] == "stopped"


async def test_a_newer_format_is_refused(toy, tmp_path):
    await run(toy.job(), ROWS, tmp_path)
    with closing(sqlite3.connect(tmp_path / "run.sqlite")) as db:
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(loomwork.JobError, match="format 99"):
        loomwork.read_status(tmp_path)


async def test_a_full_disk_stops_the_run_and_it_resumes(toy, tmp_path, monkeypatch):
    rows = [{"prompt": f"P{i}"} for i in range(150)]
    begin = RunStore.begin

    async def begin_on_a_small_disk(store, *args):
        store._db.execute("PRAGMA max_page_count = 20")
        await begin(store, *args)

    with monkeypatch.context() as patch:
        patch.setattr(RunStore, "begin", begin_on_a_small_disk)
        with pytest.raises(loomwork.RunStopped, match="disk is full"):
            await run(toy.job(), rows, tmp_path)
    assert await run(toy.job(), rows, tmp_path) == await run(toy.job(), rows)
    assert len(read_lines(tmp_path / "results.jsonl")) == len(rows)
