"""Required scorers and questions: what they reject, what they save, and what is exported."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import loomwork
from loomwork.clients.errors import JobError
from loomwork.orchestrator.settings.search import STEPWISE
from tests.support.helpers import read_lines, run
from tests.support.toy_search import drawing, noise, search
from tests.support.toy_server import saying


def job_for(toy, *scorers, **search):
    judge = {"chat": False, "template": "{response}|{question}"}
    scorers = [judge | each if "function" not in each else each for each in scorers]
    job = toy.job(scorer=scorers, generator={"max_tokens": 30})
    return job | {"search": {"strategy": "best_of_n", "budget": 4} | search}


def judged(toy):
    return sorted(p for p in toy.prompts(judged=True) if len(p.partition("|")[0]) < 9 and "|" in p)


def has_x(prompt, response, row):
    return float("x" in response)


X_GATE = {"function": has_x, "required": True, "min": 1.0}


def exported(folder, format, **options):
    loomwork.export(folder, format, folder / "out.jsonl", **options)
    return read_lines(folder / "out.jsonl")


async def test_a_gate_runs_first_wherever_it_is_listed_and_its_rejects_cost_nothing(toy, tmp_path):
    toy.write = saying("zzz", "xz", "x", "zz")
    [record] = await run(job_for(toy, {"questions": ["Q"]}, X_GATE, results=3), ["P"], tmp_path)
    assert [result["text"] for result in record["results"]] == ["xz", "x"]
    assert record["results"][0]["scores"] == pytest.approx({"Q": 1, "has_x": 1})
    assert judged(toy) == ["xz|Q", "x|Q"]
    node = loomwork.read_tree(tmp_path, 0)["nodes"][1]
    assert (node["score"], node["scores"], node["rejected_by"]) == (None, {"has_x": 0}, "has_x")
    with pytest.raises(JobError, match="needs --threshold"):
        exported(tmp_path, "kto")
    examples = exported(tmp_path, "kto", threshold=-9)
    labels = {each["completion"]: each["label"] for each in examples}
    assert labels == {"zzz": False, "zz": False, "xz": True, "x": True}
    pairs = {(each["chosen"], each["rejected"]) for each in exported(tmp_path, "dpo")}
    assert pairs == {("xz", "zz"), ("x", "zzz")}


async def test_a_row_with_no_passing_result_is_rejected_and_never_exported_as_good(toy, tmp_path):
    toy.write = saying("zzz", "zz")
    job = job_for(toy, X_GATE)
    [record] = await run(job, ["P"], tmp_path)
    assert (record["status"], record["error"]) == ("rejected", None)
    assert (record["results"][0]["score"], record["results"][0]["rejected_by"]) == (None, "has_x")
    for format in ("sft", "rows", "kto", "prm", "dpo"):
        with pytest.raises(JobError, match="rejected"):
            exported(tmp_path, format)
    assert {each["label"] for each in exported(tmp_path, "kto", keep=["rejected"])} == {False}
    assert {each["labels"][0] for each in exported(tmp_path, "prm", keep=["rejected"])} == {False}
    with pytest.raises(JobError, match="nothing to write"):
        exported(tmp_path, "dpo", keep=["rejected"])
    toy.requests.clear()
    assert await run(job, ["P"], tmp_path) == [record]
    assert not toy.requests


async def test_a_rejected_repeat_is_the_worse_side_of_a_pair(toy, tmp_path):
    texts = iter(["trial", "x", "y"])
    toy.write = lambda prefix, sample: saying(next(texts))([], 0)
    await run(job_for(toy, X_GATE, budget=1) | {"input": {"repeat": 2}}, ["P"], tmp_path)
    [pair] = exported(tmp_path, "dpo", style="plain")
    assert (pair["chosen"], pair["rejected"]) == ("x", "y")


@pytest.mark.parametrize("screen", [False, True])
@pytest.mark.parametrize("form", ["list", "rubric", "soft_min"])
async def test_one_question_vetoes_the_others(toy, form, screen):
    toy.write = saying("zzzr", "z", "zz", "zzzzr")
    toy.log_odds = lambda text: text.count("r") - 0.5 if "|V" in text else 9.0 * text.count("z")
    veto = {"text": "V", "answer": "no", "required": True, "weight": 0.0}
    scorer = {"questions": ["A", veto, "B"], "combine": form.replace("list", "mean")}
    job = job_for(toy, scorer, screen=screen)
    if form == "rubric":
        headings = {"A": "", "V": "; Answer: no; required: YES; Weight: 0", "B": ""}
        text = "".join(f"==[Principle: {q}{h}]==\n{{response}}|{q}\n" for q, h in headings.items())
        job["scorer"] = [{"rubric_text": text, "chat": False}]
    [record] = await run(job, ["P"])
    [result] = record["results"]
    assert (result["text"], list(result["scores"])) == ("zz", ["A", "V", "B"])
    assert result["score"] == pytest.approx(18, abs=1e-3)
    if form != "soft_min":
        assert judged(toy) == sorted(
            ["zzzr|V", "zzzzr|V", *(f"{text}|{q}" for text in ("z", "zz") for q in "AVB")]
        )


async def test_min_is_in_the_scorers_own_units_and_is_enough(toy):
    toy.write = saying("z", "zzz", "zz")
    scorer = {"questions": ["A", "B"], "weight": -5.0, "required": True, "min": 1.99}
    [record] = await run(job_for(toy, scorer, budget=3, results=3), ["P"])
    assert [result["text"] for result in record["results"]] == ["zz", "zzz"]


@pytest.mark.parametrize("strategy", STEPWISE)
async def test_an_opening_that_would_fail_goes_on(toy, strategy):
    toy.write = saying("aaaaaaaax")
    [record] = await run(job_for(toy, X_GATE, strategy=strategy, budget=99), ["P"])
    assert (record["status"], record["results"][0]["text"]) == ("ok", "aaaaaaaax")


async def test_a_result_that_fails_when_it_is_completed_gives_way_to_one_that_passes(toy):
    toy.write = saying("x", "zzzzzzzz")
    sizes = {"strategy": "beam", "budget": 2, "beam_width": 2}
    [record] = await run(job_for(toy, X_GATE, {"questions": ["Q"]}, **sizes), ["P"])
    assert [result["text"] for result in record["results"]] == ["x"]


async def test_a_result_that_is_left_unfinished_must_pass_too(toy):
    sizes = {"strategy": "beam", "budget": 1, "complete": False}
    for text, status in (("xaaaaaaa", "ok"), ("aaaaaaax", "rejected")):
        toy.write = saying(text)
        [record] = await run(job_for(toy, X_GATE, **sizes), ["P"])
        assert (record["status"], record["results"][0]["finish"]) == (status, "budget")


async def test_a_rejected_response_has_no_vote(toy):
    toy.write = saying("a", "a", "a", "x")
    [record] = await run(job_for(toy, X_GATE, vote="majority"), ["P"])
    assert record["details"] == {"votes": {"x": 1}, "abstained": 3}


@pytest.mark.parametrize("strategy", [*STEPWISE, "best_of_n"])
@settings(max_examples=25)
@given(
    budget=st.integers(3, 60),
    results=st.integers(1, 3),
    least=st.sampled_from([-0.5, 1.0, 99.0]),
    depth=st.sampled_from([1, 3, 30]),
    letters=st.sampled_from([".", "ab.", "abcdefg."]),
)
async def test_every_strategy_bears_rejections(strategy, letters, **sizes):
    context, chosen = await search(strategy=strategy, write=drawing(letters), jitter=3, **sizes)
    assert context.num_spent <= sizes["budget"]
    assert 1 <= len(chosen) <= sizes["results"]
    for node in context.nodes[1:]:
        assert bool(node.rejected_by) == (node.has_ended and noise(node.text) < sizes["least"])


@pytest.mark.parametrize(
    ("scorer", "message"),
    [
        ({"questions": ["Q"], "min": 1.0}, "min needs required"),
        ({"kind": "perplexity", "required": True}, "required needs min"),
        ({"questions": [{"text": "Q", "min": 1.0}]}, "min needs required"),
        ({"rubric_text": "==[Principle: a; Required: maybe]==\n{response}"}, "Required: Yes"),
        ({"rubric_text": "==[Principle: a; Min: 2]==\n{response}"}, "Required: Yes"),
        (
            {"kind": "bayesian", "parent": "P", "questions": [{"text": "Q", "required": True}]},
            "only evidence",
        ),
        ({"kind": "answer", "gold": "solution"}, '"{solution}"'),
    ],
)
def test_a_mistaken_gate_is_refused(scorer, message):
    with pytest.raises(JobError, match=message):
        loomwork.load_job({"scorer": [scorer]})
