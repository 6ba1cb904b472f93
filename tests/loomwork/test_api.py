import asyncio
import itertools
import subprocess
import sys
from contextlib import aclosing
from typing import get_args

import pytest

import loomwork
from tests.support.helpers import run, wait_until


async def test_events_records_and_the_stored_tree_agree(toy, tmp_path):
    rows = [{"prompt": "P", "id": "007"}]
    *events, last = [event async for event in loomwork.stream(toy.job(), rows, tmp_path)]
    [record] = loomwork.read_results(tmp_path)
    assert last == {"event": "result"} | record
    assert list(record) == ["row", "input", "status", "error", "nodes", "results", "usage"]
    assert (record["input"], record["status"], record["error"]) == (rows[0], "ok", None)

    tree = loomwork.read_tree(tmp_path, 0)
    texts = {None: ""}
    for node in tree["nodes"]:
        texts[node["node"]] = texts[node["parent"]][: node["keep"]] + node["text"]
    assert [texts[node] for node in tree["results"]] == [record["results"][0]["text"]]
    nodes = [event for event in events if event["event"] == "node"]
    assert [(n["node"], n["score"]) for n in nodes] == [
        (n["node"], n["score"]) for n in tree["nodes"][1:]
    ]
    assert nodes[0]["coverage"] == pytest.approx({"Good?": toy.coverage})
    assert record["usage"]["generated_tokens"] == sum(node["tokens"] for node in nodes)

    bests = [event for event in events if event["event"] == "best"]
    assert all(a["score"] < b["score"] for a, b in itertools.pairwise(bests))
    assert bests[-1]["score"] == max(node["score"] for node in nodes)
    assert bests[-1]["text"] == texts[bests[-1]["node"]]


async def test_plain_sampling_needs_no_scorer(toy):
    job = toy.job(scorer=[], search={"strategy": "best_of_n", "budget": 3, "results": 3})
    [record] = await run(job, ["P"])
    assert [(len(r["text"]), r["score"]) for r in record["results"]] == [(12, None)] * 3


async def test_an_endless_input_is_read_lazily_and_a_slow_reader_holds_it_back(toy):
    numbers = itertools.count()
    rows = ({"prompt": f"P{i}"} for i in numbers)
    async with aclosing(loomwork.stream(toy.job(), rows)) as events:
        await anext(events)
        num_requests = 0
        while num_requests != (num_requests := len(toy.requests)):  # noqa: ASYNC110
            await asyncio.sleep(1)
    assert next(numbers) < 1000


async def test_leaving_the_loop_stops_the_run(toy, tmp_path):
    async def endless():
        while True:
            yield "P"

    async for _ in loomwork.stream(toy.job(), endless(), tmp_path):
        assert loomwork.read_status(tmp_path)["state"] == "running"
        break
    await asyncio.to_thread(
        wait_until, lambda: loomwork.read_status(tmp_path)["state"] == "stopped"
    )


async def test_events_have_the_keys_of_their_types(toy):
    kinds = {get_args(kind.__annotations__["event"])[0]: kind for kind in get_args(loomwork.Event)}
    async for event in loomwork.stream(toy.job(input={"repeat": 2}), ["P"]):
        found = [(event, kinds[event["event"]])]
        for value, kind in found + [(each, loomwork.Result) for each in event.get("results", ())]:
            assert kind.__required_keys__ <= value.keys() <= kind.__annotations__.keys()


async def test_thousands_of_searches_run_at_once(toy):
    held, release = set(), asyncio.Event()

    async def hold(request, body):
        held.update(tuple(p) for p in body["prompt"] if isinstance(p, list))
        if len(held) >= 2000:
            release.set()
        if held:
            await release.wait()

    toy.fault = hold
    job = toy.job(generator={"max_in_flight": 4000, "max_tokens": 4})
    async with asyncio.timeout(120):
        records = await run(job, [f"P{i}" for i in range(2000)])
    assert [(record["row"], record["status"]) for record in records] == [
        (i, "ok") for i in range(2000)
    ]


async def test_run_works_inside_a_running_loop_as_in_a_notebook(local_url):
    job = {"generator": {"servers": [local_url], "max_tokens": 2}}
    [record] = loomwork.run(job | {"search": {"strategy": "best_of_n"}}, [{"prompt": "Hi"}])
    assert record["status"] == "ok"


def test_driving_servers_imports_no_model_library():
    code = "import sys, loomwork.terminal.run; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
