import math

import pytest

from tests.support.toy_readers import score_one

SCORER = {
    "kind": "bayesian",
    "parent": "Good?",
    "questions": ["Short?"],
    "template": "{response}|{question}",
    "chat": False,
}


def logit(p):
    return math.log(p / (1 - p))


def believing(prior, r, a, b):
    def log_odds(text):
        if text.endswith("Good?"):
            return prior
        return a if "Good? Yes." in text else b if "Good? No." in text else r

    return log_odds


@pytest.mark.parametrize(
    ("chances", "expected"),
    [
        ((0.5, 0.99, 0.9, 0.2), 1.4656),
        ((0.5, 0.01, 0.9, 0.2), -1.9950),
        ((0.8, 0.99, 0.3, 0.3), math.log(4)),
    ],
)
async def test_answers_update_the_prior(toy, chances, expected):
    toy.log_odds = believing(*map(logit, chances))
    assert (await score_one(toy, SCORER))["score"] == pytest.approx(expected, abs=1e-4)


async def test_evidence_adds_up_by_weight_and_each_part_is_kept(toy):
    toy.log_odds = believing(*map(logit, (0.8, 0.99, 0.9, 0.2)))
    result = await score_one(toy, SCORER | {"questions": ["A?", {"text": "B?", "weight": 2}]})
    expected = {"Good?": math.log(4), "A?": 1.4656, "B?": 1.4656}
    assert result["scores"] == pytest.approx(expected, abs=1e-4)
    assert result["score"] == pytest.approx(math.log(4) + 3 * 1.4656, abs=1e-3)


async def test_a_judge_that_is_certain_gives_a_finite_score(toy):
    toy.log_odds = believing(0, 90, 50, -50)
    assert (await score_one(toy, SCORER))["score"] == pytest.approx(50)


@pytest.mark.parametrize(
    ("settings", "prompts"),
    [
        ({}, ["zz|Short?", "zz|Good? Yes.\n\nShort?", "zz|Good? No.\n\nShort?"]),
        (
            {"questions": [], "rubric_text": "==[Principle: S]==\n<{response}>{parent_q} S?"},
            ["<zz> S?", "<zz>\n\nGood? Yes. S?", "<zz>\n\nGood? No. S?"],
        ),
    ],
)
async def test_each_question_is_asked_alone_and_after_both_answers(toy, settings, prompts):
    await score_one(toy, SCORER | settings)
    assert toy.prompts(judged=True)[-4:] == ["zz|Good?", *prompts]
