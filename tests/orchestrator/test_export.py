import gzip
import json
import shutil
import sqlite3
import subprocess
from contextlib import closing
from xml.etree import ElementTree

import pytest
from pyarrow import parquet

import loomwork
from loomwork import JobError
from loomwork.orchestrator.exports import late_columns
from tests.support.helpers import read_lines, run
from tests.support.toy_readers import ToyLanguage
from tests.support.toy_server import EOS, decode, reciting

# By the toy judge, each "a" is worth 1/4 and each "b" -1/4.
ANSWERS = ["aaaa", "a", "c", "bb", "aaaaaaaaaaaaaaaa"]  # the last is cut off at 12


@pytest.fixture
async def toy():
    async with ToyLanguage().running() as server:
        yield server


def answering(*texts):
    return lambda prefix, sample: iter([*texts[sample].encode(), EOS])


@pytest.fixture
def sample(toy, tmp_path):
    """Runs best-of-N over fixed answers."""

    async def sample(answers=ANSWERS, rows=("P",), results=1, out="run", **sections):
        toy.write = answering(*answers)
        search = {"strategy": "best_of_n", "budget": len(answers), "results": results}
        return await run(toy.job(search=search, **sections), rows, tmp_path / out)

    return sample


@pytest.fixture
def export(tmp_path):
    def export(format, *folders, **options):
        folders = [tmp_path / each for each in folders or ["run"]]
        report = loomwork.export(folders, format, tmp_path / "out.jsonl", **options)
        examples = read_lines(tmp_path / "out.jsonl")
        assert len(examples) == report.examples
        return examples, report

    return export


def texts(examples, *names):
    return [tuple(example[name] for name in names) for example in examples]


async def test_rows_are_flat_and_fit_to_be_another_runs_input(toy, sample, export, tmp_path):
    await sample(["aa"], [{"prompt": "P", "id": "007", "score": "mine"}])
    [row], _ = export("rows")
    half = pytest.approx(0.5)
    assert row == {"prompt": "P", "id": "007", "input_score": "mine", "response": "aa"} | {
        "score": half,
        "score: Good?": half,
        "logprob": -3,
        "finish": "eos",
        "row": 0,
    }
    await run(toy.job(search={"strategy": "score"}), [row], tmp_path / "next")
    [again], _ = export("rows", "next")
    assert (again["response"], again["score"], again["input_score"]) == ("aa", half, "mine")
    assert again["input_input_score"] == half


async def test_each_filter_says_what_it_took_and_how_to_keep_it(toy, sample, export):
    await sample([*ANSWERS, ""], ["P", "P", ""], results=6)
    examples, report = export("sft", min_score=-0.1, dedupe=True)
    assert texts(examples, "prompt", "completion") == [("P", "aaaa"), ("P", "a"), ("P", "c")]
    assert report.left_out == {
        "failed": 1,
        "cut-off": 2,
        "empty": 2,
        "min-score": 2,
        "duplicate": 3,
    }
    assert any("2 cut off: keep them with --keep cut-off" in line for line in report.findings())
    examples, report = export("sft", keep=["cut-off", "empty"], row=[1])
    assert (len(examples), report.findings()) == (6, [])
    assert texts(export("sft", finish=["length"])[0], "completion") == [("a" * 12,)] * 2


async def test_what_a_judge_saw_in_part_is_left_out_and_no_file_is_spoilt(
    toy, sample, export, tmp_path
):
    toy.context_tokens = 60
    await sample(["aa"], ["P" * 50])
    assert export("sft", keep=["judged-in-part"])[1].examples == 1
    with pytest.raises(JobError, match=r"nothing to write.*--keep judged-in-part"):
        export("sft")
    assert len(read_lines(tmp_path / "out.jsonl")) == 1


async def test_the_prompt_is_the_one_that_the_model_was_given(sample, export):
    turns = [{"role": role, "content": role[0]} for role in ("user", "assistant", "user")]
    input = {"chat": True, "system": "Be {mood}", "response_start": "So "}
    await sample(
        ["c"], [{"prompt": "P", "mood": "x"}, {"messages": turns, "mood": "y"}], input=input
    )
    [first, second], _ = export("sft")
    assert first == {
        "prompt": [{"role": "system", "content": "Be x"}, {"role": "user", "content": "P"}],
        "completion": [{"role": "assistant", "content": "So c"}],
    }
    assert second["prompt"] == [{"role": "system", "content": "Be y"}, *turns]
    plain = export("sft", style="plain")[0][0]
    assert plain == {"prompt": "System: Be x\n\nUser: P\n\nAssistant:\n", "completion": "So c"}


async def test_pairs_are_finished_and_keep_their_margin(sample, export):
    await sample(results=5)
    examples, report = export("dpo")
    assert texts(examples, "chosen", "rejected") == [("aaaa", "bb"), ("a", "c")]
    assert (report.left_out, report.lengths) == (
        {"cut-off": 1},
        (2.5, 1.5, 0.75, False),
    )
    examples, report = export("dpo", min_margin=0.3)
    assert (texts(examples, "chosen", "rejected"), report.left_out["margin"]) == (
        [("aaaa", "bb")],
        1,
    )


async def test_a_bias_in_length_is_reported(sample, export):
    await sample(["aaaa", "b"], [f"P{i}" for i in range(8)])
    assert "a trainer may learn just to write longer" in export("dpo")[1].findings()[-1]


async def test_repeats_are_paired_with_each_other(toy, export, tmp_path):
    answers = iter(["", "a", "b"])  # the first is for the check at the start
    toy.write = lambda prefix, sample: iter([*next(answers).encode(), EOS])
    job = toy.job(input={"repeat": 2}, search={"strategy": "best_of_n", "budget": 1})
    await run(job, ["P"], tmp_path / "run")
    assert texts(export("dpo")[0], "chosen", "rejected") == [("a", "b")]


async def test_kto_labels_every_finished_response(sample, export):
    await sample([*ANSWERS, "a"])
    examples, report = export("kto", threshold=0.1)
    expected = [("aaaa", True), ("a", True), ("c", False), ("bb", False)]
    assert (texts(examples, "completion", "label"), report.labels) == (
        expected,
        {True: 2, False: 2},
    )


async def test_an_answer_that_lost_the_vote_is_never_the_better_one(toy, export, tmp_path):
    toy.write = answering("aa=1", "a=1", "aaaa=2", "c=3", "bb=1")
    search = {"strategy": "best_of_n", "budget": 5, "vote": "majority", "answer_pattern": "=(.)"}
    await run(toy.job(search=search), ["P"], tmp_path / "run")
    assert [each["completion"] for each in export("kto")[0] if each["label"]] == ["aa=1", "a=1"]
    assert texts(export("dpo")[0], "chosen", "rejected") == [("aa=1", "c=3")]


async def test_responses_that_were_screened_out_are_counted(toy, export, tmp_path):
    toy.write = answering(*("a" * i for i in range(1, 9)))
    search = {"strategy": "best_of_n", "budget": 8, "screen": True}
    job = toy.job(search=search, scorer={"questions": ["Good?", "Kind?"]})
    await run(job, ["P"], tmp_path / "run")
    for format in ("kto", "prm"):
        report = export(format)[1]
        assert (report.examples, report.left_out) == (2, {"screened-out": 6})
        assert "search.screen = false" in report.findings()[0]


async def test_scored_responses_to_one_prompt_are_paired(toy, export, tmp_path):
    rows = [{"prompt": p, "response": r} for p, r in ["Pb", "Pa", "Qa", "Rc", "Rb"]]
    await run(toy.job(search={"strategy": "score"}), rows, tmp_path / "run")
    assert texts(export("dpo")[0], "prompt", "chosen", "rejected") == [(*"Pab",), (*"Rcb",)]


async def test_what_a_dataset_lacks_is_said(sample, export, tmp_path, monkeypatch):
    rows = [{"prompt": "P"}, {}, {"prompt": "P", "late": 1}]
    await sample(["a"], rows, input={"shard": "0/2"})
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    with closing(sqlite3.connect(tmp_path / "copy/run.sqlite")) as db, db:
        db.execute("UPDATE meta SET json = '9' WHERE name = 'total_rows'")
    assert export("sft", "run", "copy", row=[0, 1])[1].notes == [
        "1 run stopped early; resume for the rest",
        "this has only 1 of 2 shards",
        "2 folders hold the shard 0/2",
        "no run has finished --row 1",
    ]
    monkeypatch.setattr(late_columns, "_FIRST_BYTES", 10)
    assert "'late' appears or changes its type" in export("rows")[1].notes[-1]
    with closing(sqlite3.connect(tmp_path / "copy/run.sqlite")) as db:
        db.execute("DROP TABLE results")
    with pytest.raises(JobError, match="cannot read"):
        export("sft", "copy")


@pytest.fixture
async def stepwise(toy, tmp_path):
    """A beam of two over steps of two letters. One "bb" is given up, and so is "bbbb"."""
    steps = {"": ["aa", "bb"], "aa": ["cc", "b."], "bb": ["bb", "zz"]}
    toy.write = lambda prefix, sample: iter(
        steps.get(decode(prefix)[1:], ["\n\n"] * 4)[sample].encode()
    )
    toy.log_odds = lambda text: text.count("a") - 3 * text.count("b") + 7 * text.count("z")
    job = toy.job(generator={"step_tokens": 2, "stop": [".", "c\n", "z\n"]})
    job["search"] = {"strategy": "beam", "beam_width": 2, "n_expand": 2, "budget": 40}
    steps[""] *= 2
    await run(job, ["P"], tmp_path / "run")


async def test_steps_are_labelled_by_their_scores_or_by_what_came_of_them(stepwise, export):
    by_score = texts(export("prm")[0], "completions", "labels")
    assert sorted(by_score) == [
        (["aa", "b"], [True, False]),
        (["aa", "c"], [True, True]),
        (["bb"], [False]),
        (["bb", "bb"], [False, False]),
        (["bb", "z"], [False, True]),
    ]
    by_outcome = texts(export("prm", labels="outcomes")[0], "completions", "labels")
    assert sorted(by_outcome) == [
        (["aa", "b"], [True, False]),
        (["aa", "c"], [True, True]),
        (["bb", "z"], [True, True]),
    ]
    assert texts(export("dpo", keep=["cut-off"])[0], "chosen", "rejected") == [("aac", "aab")]


async def test_a_proposed_prompt_is_exported_with_its_best_answer(toy, export, tmp_path):
    def write(prefix, sample):
        texts = ["Q1", "Q2"] if decode(prefix) == "Ask" else ["b", "a"]
        return iter([*texts[sample].encode(), EOS])

    toy.write = write
    job = toy.job(prompter={"template": "Ask", "chat": False})
    job["search"] = {"strategy": "propose", "candidates": 2, "results": 2}
    await run(job, [{"id": 1}], tmp_path / "run")
    assert texts(export("rows")[0], "id", "candidate", "response") == [
        (1, "Q1", "a"),
        (1, "Q2", "a"),
    ]
    pairs = texts(export("dpo")[0], "prompt", "chosen", "rejected")
    assert pairs == [("Q1", "a", "b"), ("Q2", "a", "b")]


async def test_shards_join_in_jsonl_gzip_and_parquet_alike(sample, export, tmp_path):
    rows = [{"prompt": "P", "id": 1}, {"prompt": "Q", "id": "x", "tags": ["t"]}, {"prompt": "R"}]
    for i in range(2):
        await sample(["a"], rows, out=str(i), input={"shard": f"{i}/2"})
    folders = [tmp_path / "0", tmp_path / "1"]
    examples, _ = export("rows", "0", "1", "0")
    assert texts(examples, "row", "prompt") == [(0, "P"), (2, "R"), (1, "Q")]
    loomwork.export(folders, "rows", tmp_path / "out.jsonl.gz")
    assert (
        gzip.decompress((tmp_path / "out.jsonl.gz").read_bytes())
        == (tmp_path / "out.jsonl").read_bytes()
    )
    report = loomwork.export(folders, "rows", tmp_path / "out.parquet")
    table = parquet.read_table(tmp_path / "out.parquet").to_pylist()
    assert texts(table, "id", "tags") == [("1", None), (None, None), ("x", ["t"])]
    assert report.notes[0].endswith("JSON text: 'id'")


async def test_trees_hold_every_node(stepwise, export, tmp_path):
    [tree], _ = export("trees")
    stored = loomwork.read_tree(tmp_path / "run", 0)
    names = "node", "parent", "text", "score", "state"
    assert texts(tree["nodes"], *names) == texts(stored["nodes"], *names)
    loomwork.export(tmp_path / "run", "trees", tmp_path / "out.parquet")
    assert parquet.read_table(tmp_path / "out.parquet").to_pylist() == [tree]


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
async def test_graphviz_draws_text_as_text_and_states_apart(toy, tmp_path):
    text = '\\N"];x->y<b>&amp;\x1b\\'
    toy.write = reciting("P", text)
    job = toy.job(generator={"step_tokens": len(text), "max_tokens": 40}, search={"budget": 4})
    await run(job, ["P"], tmp_path / "run")
    loomwork.export(tmp_path / "run", "dot", tmp_path / "out.dot")
    svg = ElementTree.fromstring(subprocess.check_output(["dot", "-Tsvg", tmp_path / "out.dot"]))  # noqa: ASYNC221
    nodes = [each for each in svg.iter() if each.get("class", "").startswith("node")]
    assert len(nodes) == len(loomwork.read_tree(tmp_path / "run", 0)["nodes"])
    assert {each.get("class") for each in nodes} >= {
        "node returned",
        "node committed",
        "node pruned",
    }
    assert text.replace("\x1b", "\\x1b") in [each.text for each in nodes[1]]


async def test_the_card_has_the_job_and_nothing_of_this_machine(toy, sample, export, tmp_path):
    (tmp_path / "mine.py").write_text("def one(prompt, response, row): return 1")
    scorers = [{"kind": "python", "function": f"{tmp_path}/mine.py:one", "workers": 1}]
    await sample(["a"], scorer=scorers)
    export("sft", min_score=1.0)
    card = (tmp_path / "out.jsonl.card.md").read_text()
    options, job = (json.loads(part.partition("```")[0]) for part in card.split("```json")[1:])
    assert (options, job["generator"]["model"]) == ({"--min-score": 1}, "toy")
    assert job["scorer"][0]["function"] == "mine.py:one"
    assert "127.0.0.1" not in card
    assert str(tmp_path) not in card
    with pytest.raises(JobError, match="kto needs --threshold"):
        export("kto")


async def test_a_run_that_is_still_going_gives_what_it_has(toy, export, tmp_path):
    toy.write = answering(*"a" * 12)
    rows = iter(lambda: "P", None)
    async for event in loomwork.stream(toy.job(), rows, tmp_path / "run"):
        if event["event"] == "result":
            examples, report = export("sft")
            break
    assert (examples[0], report.notes) == (
        {"prompt": "P", "completion": "a"},
        ["a run is still going"],
    )


async def test_mistakes_are_named(sample, export, tmp_path):
    await sample(["a"], scorer=[])
    for format, options, message in [
        ("dpo", {}, "had no scorer"),
        ("sft", {"min_margin": 0.0}, "--min-margin is for dpo"),
        ("sft", {"keep": ["all"]}, "--keep must be one of cut-off"),
        ("dot", {}, r"ends in \.dot"),
    ]:
        with pytest.raises(JobError, match=message):
            export(format, **options)
    with pytest.raises(JobError, match="a run's own file"):
        loomwork.export(tmp_path / "run", "sft", tmp_path / "run/results.jsonl")
