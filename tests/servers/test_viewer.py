"""The viewer's server and index. `test_viewer_page.py` has what needs a browser."""

import asyncio
import math
import shutil
import signal
import socket
import sqlite3
import subprocess
from contextlib import asynccontextmanager, closing
from urllib.parse import urlsplit

import aiohttp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loomwork.clients.errors import JobError
from loomwork.servers.viewer import folder as run_folder
from loomwork.servers.viewer import server
from loomwork.servers.viewer.histogram import histogram
from loomwork.servers.viewer.index import Query, RowIndex
from loomwork.servers.viewer.texts import excerpt
from tests.support.helpers import LOOMWORK, run

SMALL = {"budget": 2}


@asynccontextmanager
async def session(folder):
    async with server.viewing(folder, 0) as url, aiohttp.ClientSession(url) as client:
        yield client


def catch_up(index):
    while index.advance():
        pass
    return index


def found(index, **query):
    count, rows = catch_up(index).find(Query(**query))
    assert count == len(rows)
    return rows


@pytest.fixture
def index(tmp_path):
    with closing(RowIndex(tmp_path)) as index:
        yield index


async def test_a_search_is_for_a_plain_substring_in_any_case(toy, tmp_path, index):
    prompts = ["100% sure", "a_b", "Straße", 'it\'s "x" OR y*', "nul\0byte", "ÉCOLE 2", "other"]
    rows = [*prompts, {"prompt": "last", "more": [{"deep": "Nested"}]}]
    records = await run(toy.job(search=SMALL), rows, tmp_path)
    expected = {"%": [0], "_": [1], "STRASSE": [2], '\'s "X" or y*': [3], "\0b": [4], "école": [5]}
    expected |= {"nested": [7], "prompt": [], "2": [2, 5], "#6": [6], "9" * 30: []}
    for text, rows in expected.items():
        assert found(index, text=text) == rows, text
    assert 3 in found(index, text=records[3]["results"][0]["text"].upper())


def test_an_excerpt_marks_the_match_where_folding_has_moved_it():
    text = "ß" * 40 + " Große Straße"
    assert excerpt(["none", text], "GROSSE") == ("…" + "ß" * 17 + " ", "Große", " Straße")


async def test_orders_and_bins_agree_with_the_records(toy, tmp_path, index, monkeypatch):
    monkeypatch.setattr(run_folder, "_PAGE_BYTES", 1000)
    records = await run(toy.job(search=SMALL), [*("z" * n + "." for n in range(12)), {}], tmp_path)
    scores = [record["results"][0]["score"] for record in records[:12]]
    assert found(index, sort="best") == [*sorted(range(12), key=lambda i: -scores[i]), 12]
    assert found(index, sort="worst") == [*sorted(range(12), key=lambda i: scores[i]), 12]
    assert found(index, status="failed") == [12]
    assert index.find(Query(offset=3, limit=2)) == (13, [3, 4])
    summary = index.summary()
    assert summary["totals"]["nodes"] == sum(record["nodes"] for record in records)
    for each in summary["scores"]["bins"]:
        rows = [i for i in range(12) if each["low"] <= scores[i] < each["high"]]
        assert found(index, low=each["low"], high=each["high"]) == rows
        assert each["count"] == len(rows)


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1), st.booleans())
def test_every_score_is_in_one_of_a_few_bins(scores, has_crowd):
    scores = scores + [0.3] * 400 * has_crowd
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute("CREATE TABLE entries (score REAL)")
        db.executemany("INSERT INTO entries VALUES (?)", [(each,) for each in [*scores, None]])
        spread = histogram(db)
    assert sum(each["count"] for each in spread["bins"]) == len(scores)
    assert len(spread["bins"]) <= 32
    assert math.isfinite(spread["median"])


@pytest.mark.parametrize("failed", [1, 2], ids=["its number is gone", "its number is reused"])
async def test_the_index_follows_a_resume_that_redoes_a_failed_row(toy, tmp_path, index, failed):
    job, rows = toy.job(search=SMALL), ["one", "two", "three"]
    # A row with no prompt fails at once, so it has the first number that is left.
    await run(job, rows[:failed], tmp_path)
    await run(job, [{"x": "old"} if i == failed else row for i, row in enumerate(rows)], tmp_path)
    assert found(index, status="failed") == [failed]
    assert (found(index, sort="newest")[0] == failed) == (failed == 2)
    assert found(index, text="old") == [failed]
    await run(job, rows, tmp_path)
    assert found(index, text="old") == []
    assert found(index, text=rows[failed]) == [failed]
    assert found(index) == [0, 1, 2]
    assert index.summary()["statuses"] == {"ok": 3}


async def test_another_run_in_the_same_folder_replaces_the_first(toy, tmp_path, index):
    await run(toy.job(search=SMALL), ["one", "two"], tmp_path)
    assert found(index, text="one") == [0]
    async with session(tmp_path) as client:
        shutil.rmtree(tmp_path)
        assert (await client.get("/api/status")).status == 503
        await run(toy.job(search=SMALL), ["first", "second", "third one"], tmp_path)
        assert (await (await client.get("/api/status")).json())["done"] == 3
    assert found(index, text="one") == [2]


async def test_it_answers_only_loopback_names_and_shows_no_address_or_key(
    toy, tmp_path, monkeypatch
):
    monkeypatch.setenv("TOY_KEY", "a-secret-key")
    await run(toy.job(generator={"api_key_env": "TOY_KEY"}, search=SMALL), ["one"], tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    async with session(tmp_path) as client:
        for host, status in {
            "localhost:9000": 200,
            "[::1]:1": 200,
            "other.example": 403,
            "localhost.other.example": 403,
        }.items():
            assert (await client.get("/api/status", headers={"Host": host})).status == status
        for path in ("/", "/api/status", "/api/rows", "/api/rows/0"):
            response = await client.get(path)
            assert "default-src 'none'" in response.headers["Content-Security-Policy"]
            for secret in (toy.url, "TOY_KEY", "a-secret-key"):
                assert secret not in await response.text()
        for path, status in {
            "/..%2Fserver.py": 404,
            "/api/rows?sort=score;": 400,
            "/api/rows?limit=100000": 400,
            f"/api/rows/{10**30}": 404,
        }.items():
            assert (await client.get(path)).status == status, path
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


async def test_ports_and_folders_that_cannot_be_used(toy, tmp_path, monkeypatch):
    with pytest.raises(JobError, match="not a run folder"):
        await asyncio.to_thread(server.view, tmp_path, 0, print)
    await run(toy.job(search=SMALL), ["one"], tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(JobError, match=f"port {port}: Address already in use"):
            await asyncio.to_thread(server.view, tmp_path, port, print)
        monkeypatch.setattr(server, "DEFAULT_PORT", port)
        async with server.viewing(tmp_path, None) as url:
            assert urlsplit(url).hostname == "127.0.0.1"
            assert urlsplit(url).port != port


async def test_the_command_stops_even_while_a_suspended_run_holds_the_database(toy, tmp_path):
    await run(toy.job(search=SMALL), ["one"], tmp_path)
    command = LOOMWORK, "view", tmp_path, "--port", "0"
    process = await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE)
    try:
        url = (await process.stdout.readline()).decode().strip()
        with closing(sqlite3.connect(tmp_path / "run.sqlite")) as db:
            db.execute("BEGIN EXCLUSIVE")
            async with aiohttp.ClientSession(url) as client:
                blocked = asyncio.create_task(client.get("/api/status"))
                assert "<title>Loomwork" in await (await client.get("/")).text()
                process.send_signal(signal.SIGINT)
                assert await asyncio.wait_for(process.wait(), 60) == 0
                await asyncio.gather(blocked, return_exceptions=True)
    finally:
        if process.returncode is None:
            process.kill()
