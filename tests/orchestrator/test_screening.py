"""Later questions are asked only of the nodes that earlier ones left in the running."""

import pytest

from loomwork import read_tree
from tests.support.helpers import run
from tests.support.toy_server import EOS

QUESTIONS = ["A?", "B?", "C?"]


def job_for(toy, screen, questions=QUESTIONS):
    toy.write = lambda prefix, i: iter([ord("0") + i, EOS])
    toy.log_odds = lambda text: int(text[2]) / 2 if text.startswith("P|") else 0
    search = {"strategy": "best_of_n", "budget": 8, "screen": screen}
    return toy.job(scorer={"questions": questions}, search=search)


def asked(toy, question):
    return sorted(p[2] for p in toy.prompts(judged=True) if p[:2] == "P|" and p.endswith(question))


async def test_each_question_goes_to_fewer_and_the_result_is_scored_whole(toy, tmp_path):
    [screened] = await run(job_for(toy, True), ["P"], tmp_path)
    assert ["".join(asked(toy, question)) for question in QUESTIONS] == ["01234567", "4567", "67"]
    [whole] = await run(job_for(toy, False), ["P"])
    assert screened["results"][0]["score"] == pytest.approx(whole["results"][0]["score"])
    assert screened["results"][0]["scores"] == whole["results"][0]["scores"]
    spent = [record["usage"]["prompt_tokens"] - 1 for record in (screened, whole)]
    assert spent[0] / spent[1] == 14 / 24
    nodes = read_tree(tmp_path, 0)["nodes"][1:]
    assert [len(node["scores"]) for node in nodes] == [1, 1, 1, 1, 2, 2, 3, 3]
    assert [node["score"] is None for node in nodes] == [True] * 6 + [False] * 2


async def test_the_heaviest_question_is_asked_of_all(toy):
    await run(job_for(toy, True, ["A?", {"text": "B?", "weight": 3}]), ["P"])
    assert (len(asked(toy, "A?")), len(asked(toy, "B?"))) == (2, 8)


async def test_a_scorer_of_another_kind_is_asked_of_all_and_counts_from_the_start(toy):
    job = job_for(toy, True)
    job["scorer"].append(job["scorer"][0] | {"questions": ["D?"], "weight": -9})
    [record] = await run(job, ["P"])
    assert (record["results"][0]["text"], asked(toy, "C?")) == ("0", ["0", "1"])
