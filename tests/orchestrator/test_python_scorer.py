import textwrap

import pytest

from loomwork import JobError, load_job
from tests.support.helpers import run
from tests.support.launching import launching, starts, wait_until_gone


def scorer(folder, source, **settings):
    (folder / "score.py").write_text(textwrap.dedent(source))
    return {"kind": "python", "function": f"{folder}/score.py:rate"} | settings


@pytest.mark.parametrize("prefix", ["", "async "])
async def test_a_function_is_weighted_beside_a_judge(toy, tmp_path, capfd, prefix):
    source = f"""
        {prefix}def rate(prompt, response, row):
            print("noise")
            return len(prompt) + response.count("a") + row["bonus"]
    """
    job = toy.job()
    job["scorer"].append(scorer(tmp_path, source, weight=-2.0, workers=1))
    [record] = await run(job, [{"prompt": "four", "bonus": 0.5}], tmp_path / "out")
    [result] = record["results"]
    assert result["scores"]["rate"] == 4.5 + result["text"].count("a")
    assert result["score"] == pytest.approx(
        result["scores"]["Good?"] - 2 * result["scores"]["rate"]
    )
    assert "noise" not in capfd.readouterr().out
    assert "noise" in (tmp_path / "out/model-scorer.1-0.log").read_text()


@pytest.mark.parametrize("prefix", ["", "async "])
async def test_a_bad_call_fails_its_row_alone(toy, tmp_path, prefix):
    source = f"""
        import os, sys
        print(os.getpid(), file=open(__file__ + ".pids", "a"))
        {prefix}def rate(prompt, response, row):
            while prompt == "hang":
                pass
            return eval(prompt)
    """
    reasons = {
        "1 / 0": "raised ZeroDivisionError: division by zero",
        "sys.exit(3)": "raised SystemExit: 3",
        "float('nan')": "returned nan, which is not a finite number",
        "'1'": "returned '1', which is not a finite number",
        "None": "returned None, which is not a finite number",
        "hang": "took longer than timeout_seconds (2)",
        "os._exit(7)": "was tried 3 times, and its process ended with status 7",
    }
    search = {"strategy": "best_of_n", "budget": 1}
    job = toy.job(scorer=[scorer(tmp_path, source, timeout_seconds=2.0)], search=search)
    records = await run(job, ["True", *reasons, "2", "3"])
    errors = [f"the scorer rate {reason}" for reason in reasons.values()]
    assert [record["error"] for record in records] == [None, *errors, None, None]
    assert [r["results"][0]["score"] for r in records if not r["error"]] == [1, 2, 3]
    wait_until_gone([int(pid) for pid in (tmp_path / "score.py.pids").read_text().split()])


async def test_calls_of_an_async_function_overlap(toy, tmp_path):
    source = """
        import asyncio
        together = asyncio.Barrier(4)
        async def rate(prompt, response, row):
            return await together.wait()
    """
    search = {"strategy": "best_of_n", "budget": 4}
    job = toy.job(scorer=[scorer(tmp_path, source, workers=1)], search=search)
    [record] = await run(job, ["a"])
    assert record["results"][0]["score"] == 3


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "cannot read .*score.py"),
        ("def rate(", "score.py is not valid Python"),
        ("rate = 3", "score.py has no function rate"),
        ("def rate(text): ...", r"must take \(prompt, response, row\)"),
        ("import no_such_module", "raised ModuleNotFoundError"),
    ],
)
async def test_a_function_that_cannot_be_loaded_is_refused_before_any_model(
    tmp_path, source, message
):
    job = launching(tmp_path) | {"scorer": [scorer(tmp_path, source or "")]}
    if source is None:
        (tmp_path / "score.py").unlink()
    with pytest.raises(JobError, match=message):
        await run(job, ["a"])
    assert not starts(tmp_path)


async def test_a_resume_needs_the_same_code_wherever_it_is(toy, tmp_path):
    source = """
        from rules import VALUE
        def rate(prompt, response, row):
            return VALUE
        other = rate
    """
    code, out = tmp_path / "code", tmp_path / "out"
    (code / "rules").mkdir(parents=True)
    (code / "rules/__init__.py").write_text("from .values import VALUE")
    (code / "rules/values.py").write_text("VALUE = 1")
    await run(toy.job(scorer=[scorer(code, source)]), ["a"], out)

    code = code.rename(tmp_path / "moved")
    job = toy.job(scorer=[scorer(code, source, workers=1)])
    records = await run(job, ["a", "b"], out)
    assert [record["results"][0]["score"] for record in records] == [1, 1]

    with pytest.raises(JobError, match=r"scorer\.0\.kind was 'python'"):
        await run(toy.job(), ["a", "b", "c"], out)
    with pytest.raises(JobError, match=r"scorer\.0\.function was"):
        await run(load_job(job, [("scorer.function", f"{code}/score.py:other")]), "abc", out)
    (code / "rules/values.py").write_text("VALUE = 2")
    with pytest.raises(JobError, match="has changed since this run began"):
        await run(job, ["a", "b", "c"], out)


def test_a_function_is_relative_to_the_job_file_that_names_it(tmp_path):
    (tmp_path / "job.toml").write_text('[[scorer]]\nkind = "python"\nfunction = "a/b.py:c"')
    assert load_job(tmp_path / "job.toml").scorer[0].function == f"{tmp_path}/a/b.py:c"
    overridden = load_job(tmp_path / "job.toml", [("scorer.function", "d.py:e")])
    assert overridden.scorer[0].function == "d.py:e"
