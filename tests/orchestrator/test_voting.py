import math

import pytest

from loomwork import JobError, load_job
from loomwork.orchestrator.strategies.voting import answer_in
from tests.support.helpers import run
from tests.support.toy_server import reciting

RESPONSES = ["2 so 7", "zz so 9", "so 7 ", "no idea", "z: 7", "x" * 10 + "19999"]


async def vote(toy, kind, **sections):
    toy.write = lambda prefix, sample: reciting("", RESPONSES[sample])([], sample)
    toy.log_odds = lambda text: 4 * text.count("z") - 6
    search = {"strategy": "best_of_n", "budget": 6, "vote": kind, "answer_pattern": r"\d+"}
    [record] = await run(toy.job(search=search | {"results": 2}, **sections), ["P"])
    return record


async def test_the_majoritys_best_scored_responses_win_and_a_cut_one_abstains(toy):
    record = await vote(toy, "majority")
    assert [result["text"] for result in record["results"]] == ["z: 7", "2 so 7"]
    assert record["results"][0]["details"] == pytest.approx({"answer": "7", "vote_share": 0.75})
    assert record["details"] == {"votes": pytest.approx({"7": 0.75, "9": 0.25}), "abstained": 2}


async def test_a_majority_needs_no_scorer(toy):
    assert (await vote(toy, "majority", scorer=[]))["results"][0]["text"] == "2 so 7"


async def test_a_weighted_vote_counts_probabilities(toy):
    record = await vote(toy, "weighted")
    nine, *sevens = (1 / (1 + math.exp(-odds)) for odds in (2, -2, -6, -6))
    assert [result["text"] for result in record["results"]] == ["zz so 9", "z: 7"]
    assert record["details"]["votes"]["9"] == pytest.approx(nine / (nine + sum(sevens)))


@pytest.mark.parametrize(
    ("text", "pattern", "answer"),
    [
        (" New\n York ", None, "new york"),
        (" ", None, None),
        (r"\boxed{1} or \boxed{2}", r"\\boxed\{(.*?)\}", "2"),
        ("is B", r"is (A)|is (B)", "b"),
        ("none", r"\d", None),
    ],
)
def test_an_answer_is_the_last_match(text, pattern, answer):
    assert answer_in(text, pattern) == answer


@pytest.mark.parametrize(
    ("search", "message"),
    [
        ({"vote": "weighted"}, "a weighted vote needs a scorer"),
        ({"vote": "majority", "strategy": "beam"}, "vote needs strategy"),
        ({"vote": "majority", "answer_pattern": "("}, "not a regular expression"),
        ({"answer_pattern": "a"}, "answer_pattern needs vote"),
        ({"vote": "majority", "target": 1.0}, "a vote cannot stop at a target"),
    ],
)
def test_a_mistake_is_named(search, message):
    with pytest.raises(JobError, match=message):
        load_job({"search": {"strategy": "best_of_n"} | search})
