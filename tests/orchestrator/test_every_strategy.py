"""Each strategy through the public API: streamed and resumed on a toy, and run on real servers."""

from contextlib import aclosing

import pytest

import loomwork
from loomwork.orchestrator.settings.search import BUILT_IN
from tests.support.helpers import ROOT, run
from tests.support.toy_readers import ToyLanguage

EXAMPLES = ROOT / "examples/strategies"
# Enumerate has tests of its own, since it needs another toy.
NAMES = [*(name for name in BUILT_IN if name != "enumerate"), f"{EXAMPLES}/rewrite.py:rewrite"]
every_strategy = pytest.mark.parametrize("strategy", NAMES, ids=lambda name: name[-8:])


def sections(strategy, results):
    search = {"strategy": strategy, "n_expand": 2, "budget": 6 * results, "results": results}
    search |= {"subtrees": 2} if strategy == "rollouts" else {}
    if strategy == "propose":
        return {"search": search | {"candidates": 2 * results}, "prompter": {"max_tokens": 6}}
    return {"search": search | {"results": 1} if strategy == "score" else search}


def gate(strategy):
    return {"required": True, "min": -99.0} if strategy == "rollouts" else {}


@every_strategy
async def test_it_streams_and_a_stopped_run_equals_an_unbroken_one(strategy, tmp_path):
    rows = [{"prompt": f"P{i}", "response": "R"} for i in range(4)]
    async with ToyLanguage().running() as toy:
        toy.max_delay = 0.003
        job = toy.job(scorer={"questions": ["A?", "B?"]}) | sections(strategy, results=2)
        job["search"]["screen"] = True
        job["scorer"][0] |= gate(strategy)
        expected = await run(job, rows)
        async with aclosing(loomwork.stream(job, rows, tmp_path)) as events:
            seen = [await anext(events) for _ in range(2 if strategy == "score" else 12)]
        assert await run(job, rows, tmp_path) == expected
    assert {record["status"] for record in expected} == {"ok"}
    assert seen[0]["event"] == "node"
    for event in (event for event in seen if event["event"] == "node"):
        nodes = loomwork.read_tree(tmp_path, event["row"])["nodes"]
        assert nodes[event["node"]]["text"] == event["text"]


@every_strategy
@pytest.mark.slow
async def test_it_runs_on_a_real_server(strategy, server_url):
    job = {
        "generator": {"servers": [server_url], "step_tokens": 3, "max_tokens": 6},
        "scorer": [{"questions": ["Is it a fruit?"]} | gate(strategy)],
    }
    rows = [{"prompt": "Name a fruit.", "response": "A pear."}]
    [record] = await run(job | sections(strategy, results=1), rows)
    [result] = record["results"]
    assert result["text"]
    assert result["score"] == pytest.approx(result["scores"]["Is it a fruit?"])
    if strategy == "propose":
        assert result["details"]["perplexity"] > 1


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.toml")), ids=lambda path: path.stem)
def test_every_example_loads(path):
    assert path.stem.replace("vote", "best_of_n") in loomwork.load_job(path).search.strategy
