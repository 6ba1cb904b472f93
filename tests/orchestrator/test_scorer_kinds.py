"""What holds for every kind of scorer, and for a mix of them."""

import math
from contextlib import aclosing

import pytest

import loomwork
from loomwork import JobError, load_job
from tests.support.helpers import ROOT, run
from tests.support.toy_readers import ToyClassifier, ToyLanguage, score_one

JUDGE = {"template": "{response}|{question}", "chat": False}
ROWS = [{"prompt": f"P{i}"} for i in range(3)]


@pytest.fixture
async def toy():
    async with ToyLanguage().running() as server:
        yield server


@pytest.fixture
async def mix():
    async with ToyClassifier().running() as head:
        head.logits = lambda text: [text.count("z") + text.count("c") / 2]
        yield [
            JUDGE | {"questions": [{"text": "Q?", "answer": "no"}], "combine": "soft_min"},
            JUDGE | {"kind": "bayesian", "parent": "z?", "questions": ["R?"], "weight": 10},
            head.scorer(weight=-100),
            {"kind": "perplexity", "weight": 1000},
        ]


async def test_kinds_are_summed_by_weight(toy, mix):
    toy.log_odds = lambda text: text.partition("|")[0].count("z")
    result = await score_one(toy, mix)
    expected = {"Q?": -2, "z?": 2, "R?": 0, "reward": 2, "perplexity": math.exp(2)}
    assert result["scores"] == pytest.approx(expected)
    assert result["score"] == pytest.approx(-2 + 20 - 200 - 2000)


async def test_every_kind_streams_and_resumes(toy, mix, tmp_path):
    toy.logprob = lambda token: -token / 100
    job = toy.job(scorer=mix)
    expected = await run(job, ROWS)
    async with aclosing(loomwork.stream(job, ROWS, tmp_path)) as events:
        seen = [await anext(events) for _ in range(10)]
    assert set(seen[0]["scores"]) == {"Q?", "z?", "R?", "reward", "perplexity"}
    assert await run(job, ROWS, tmp_path) == expected

    changes = [
        (0, "combine", "mean"),
        (0, "questions", [{"text": "Q?", "answer": "no", "weight": 2}]),
        (1, "parent", "S?"),
        (2, "label", 0),
        (2, "chat", False),
        (3, "template", "{response}"),
    ]
    for i, name, value in changes:
        with pytest.raises(JobError, match=rf"scorer\.{i}\.{name} was"):
            await run(load_job(job, [(f"scorer.{i}.{name}", value)]), ROWS, tmp_path)


@pytest.mark.parametrize(
    "scorer",
    [
        {"kind": "reward", "model": "m", "template": "{question}{response}"},
        {"kind": "perplexity", "template": "{question}{response}"},
        {"rubric_text": "==[Principle: A]==\n{preamble}{question}{response}{parent_q}"},
    ],
)
def test_a_column_that_a_template_needs_is_missed_before_any_model_starts(scorer):
    with pytest.raises(JobError, match="the input has no column 'question'"):
        loomwork.run({"scorer": [scorer]}, ROWS)


BAYESIAN = {"kind": "bayesian", "parent": "P?"}
PRINCIPLE = "==[Principle: A]==\n{response}"


@pytest.mark.parametrize(
    ("scorer", "message"),
    [
        ({"model": "m", "label": "good"}, "'label' needs kind = \"reward\""),
        ({"parent": "P?", "questions": ["Q?"]}, "'parent' needs kind = \"bayesian\""),
        ({"kind": "perplexity", "questions": ["Q?"]}, 'needs kind = "questions" or "bayesian"'),
        ({"model": "m"}, "needs questions or a rubric, or else a kind"),
        ({"questions": [{"text": "Q?", "weight": -1}]}, r"^scorer\.0\.questions\.0\.weight: must"),
        ({"questions": [{"text": "Q?", "answer": False}]}, "answer: must be 'yes' or 'no'$"),
        ({"questions": [{"text": "Q?", "wieght": 1}]}, "did you mean 'weight'"),
        ({"questions": ["Q?", 3]}, r"^scorer\.0\.questions\.1: must be a valid string$"),
        ({"questions": [{"text": "Q?", "weight": 0}]}, "every question has a weight of 0"),
        ({"questions": ["Q?", {"text": "Q?"}]}, "twice"),
        ({"rubric": "nowhere.txt"}, "cannot read the rubric nowhere.txt"),
        ({"rubric_text": PRINCIPLE, "questions": ["Q?"]}, "not both"),
        ({"rubric_text": PRINCIPLE} | JUDGE, "leave out template"),
        (BAYESIAN | {"rubric_text": PRINCIPLE}, "'A' needs {parent_q}"),
        (BAYESIAN | {"questions": ["P?"]}, "the parent is among"),
        (BAYESIAN | {"questions": [{"text": "Q?", "answer": "no"}]}, "leave out `answer`"),
        ({"kind": "reward"}, "needs a model or servers"),
        ({"kind": "reward", "model": "m", "label": -1}, "label: must be a label's name"),
        ({"kind": "perplexity", "template": "{prompt}"}, "needs {response}"),
        ({"kind": "perplexity", "template": "{response}", "chat": True}, "the whole text"),
        ({"kind": "perplexity", "dtype": "float32"}, "set generator.dtype"),
    ],
)
def test_a_mistake_is_named(scorer, message):
    with pytest.raises(JobError, match=message):
        load_job({"scorer": [scorer]})


@pytest.mark.parametrize("name", ["rubric", "bayesian", "reward", "perplexity", "mix"])
def test_every_example_loads(name):
    assert load_job(ROOT / f"examples/scorers/{name}.toml").scorer
