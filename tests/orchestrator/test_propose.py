import math

import pytest

from loomwork import JobError, load_job, read_tree
from tests.support.helpers import run
from tests.support.toy_readers import ToyLanguage
from tests.support.toy_server import EOS, ToyServer, decode, encode

CANDIDATES = [" be steady ", "be bold", "be steady", "", "x" * 90]
ANSWERS = {"be steady": ["zz", "zz"], "be bold": ["", "zzz"]}


@pytest.fixture
async def prompter():
    async with ToyServer().running() as server:
        server.write = lambda prefix, i: iter([*encode(CANDIDATES[i]), EOS])
        yield server


@pytest.fixture
async def target():
    def write(prefix, i):
        answers = next((v for k, v in ANSWERS.items() if k in decode(prefix)), [""])
        return iter([*encode(answers[i]), EOS])

    async with ToyLanguage().running() as server:
        server.write, server.context_tokens = write, 80
        server.log_odds = lambda text: text.count("z")
        yield server


def job_for(prompter, target, **search):
    own = {"servers": [prompter.url], "template": "Advise on {topic}", "chat": False}
    return target.job(
        prompter=own | {"temperature": 1.5, "max_tokens": 99, "stop": ["!"]},
        input={"chat": True, "template": "{topic}", "system": "{candidate}", "response_start": "A"},
        search={"strategy": "propose", "candidates": 5, "results": 3, "budget": 15} | search,
    )


async def test_candidates_are_rated_by_their_answers(prompter, target, tmp_path):
    [record] = await run(job_for(prompter, target), [{"topic": "tea"}], tmp_path)
    steady, bold = record["results"]  # less a repeat, an empty one and one that is too long
    assert (steady["text"].strip(), bold["text"]) == ("be steady", "be bold")
    assert (steady["score"], bold["scores"]["Good?"]) == pytest.approx((2, 1.5))
    assert [answer["text"] for answer in bold["details"]["answers"]] == ["Azzz", "A"]
    assert bold["details"]["perplexity"] == pytest.approx(math.exp(0.5))
    assert encode("Advise on tea") in prompter.prompts(judged=False)
    framed = "<|start|>system:be bold<|end|><|start|>user:tea<|end|><|start|>A"
    assert encode(framed) in target.prompts(judged=False)
    nodes = {node["node"]: node for node in read_tree(tmp_path, 0)["nodes"]}
    [best] = (node for node in nodes.values() if node["text"] == "zzz")
    assert nodes[nodes[best["parent"]]["parent"]]["text"] == "be bold"
    assert "leaves no room" in nodes[5]["details"]["error"]


async def test_a_candidate_can_count_by_its_best_answer(prompter, target):
    [record] = await run(job_for(prompter, target, aggregate="best"), [{"topic": "tea"}])
    assert [result["score"] for result in record["results"]] == pytest.approx([3, 2])


async def test_each_role_keeps_its_own_sampling_on_a_shared_model(target):
    job = target.job(prompter={"temperature": 1.5, "stop": ["!"], "chat": False})
    job |= {"search": {"strategy": "propose", "candidates": 1, "answers": 1}}
    target.write = lambda prefix, i: iter([*encode("Q"), EOS])
    await run(job, ["P1", "P2"])
    seen = {
        (decode(prompt), body["temperature"], tuple(body.get("stop", ())), body["max_tokens"])
        for body in target.requests
        if body["max_tokens"] > 1
        for prompt in body["prompt"]
    }
    assert seen == {("P1", 1.5, ("!",), 78), ("P2", 1.5, ("!",), 78), ("Q", 1.0, (), 12)}


async def test_a_changed_prompter_refuses_a_resume(prompter, target, tmp_path):
    job = job_for(prompter, target)
    await run(job, [{"topic": "tea"}], tmp_path)
    with pytest.raises(JobError, match=r"prompter\.temperature was 1\.5"):
        await run(load_job(job, [("prompter.temperature", 1.0)]), [{"topic": "tea"}], tmp_path)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ({}, r"propose needs a \[prompter\]"),
        ({"prompter": {}, "input": {"template": "{prompt}"}}, "needs {candidate}"),
        ({"prompter": {"dtype": "float32"}}, "set generator.dtype"),
        ({"prompter": {}, "search": {"strategy": "best_of_n"}}, r"\[prompter\] needs"),
    ],
)
def test_a_mistake_is_named(job, message):
    with pytest.raises(JobError, match=message):
        load_job({"search": {"strategy": "propose"}} | job)
