import textwrap

import pytest

import loomwork
from loomwork import JobError
from tests.support.helpers import ROOT, run


def own(toy, folder, source, **search):
    (folder / "mine.py").write_text(textwrap.dedent(source))
    return toy.job(search={"strategy": f"{folder}/mine.py:search"} | search)


async def test_what_it_returns_is_finished_and_scored(toy, tmp_path):
    (tmp_path / "beside_mine.py").write_text("STEPS = 1")
    source = """
        from beside_mine import STEPS
        async def search(context):
            context.details["steps"] = STEPS
            whole = await context.generate(context.root, context.settings.options["n"], to_end=True)
            return whole + await context.generate(context.root)
    """
    [record] = await run(own(toy, tmp_path, source, options={"n": 2}), ["P"])
    assert (record["nodes"], record["details"]) == (3, {"steps": 1})
    assert [len(result["text"]) for result in record["results"]] == [12] * 3
    for result in record["results"]:
        assert result["score"] == pytest.approx(toy.log_odds(result["text"]))


async def test_each_run_in_a_process_gets_its_own_neighbours(toy, tmp_path):
    source = """
        from neighbour import N
        async def search(context):
            return await context.expand(context.root, N)
    """
    for folder, n in (("a", "1"), ("b", "2"), ("b", "1 + 2")):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "neighbour.py").write_text(f"N = {n}")
        [record] = await run(own(toy, tmp_path / folder, source), ["P"])
        assert record["nodes"] == sum(map(int, n.split("+")))


async def test_a_fault_fails_only_its_row_and_names_its_line(toy, tmp_path):
    source = """
        async def search(context):
            if context.index == 0:
                return 1 / 0
            context.details["odd"] = object() if context.index == 1 else None
            return [] if context.index == 2 else await context.expand(context.root)
    """
    errors = [record["error"] for record in await run(own(toy, tmp_path, source), "abcd")]
    assert "ZeroDivisionError: division by zero (mine.py, line 4)" in errors[0]
    assert ("not JSON" in errors[1], "must return a list" in errors[2]) == (True, True)
    assert errors[3] is None


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def search(context): ...", "async def search"),
        ("async def search(): ...", "must take one argument"),
        ("async def search(", "not valid Python"),
        ("import no_such_thing", "ModuleNotFoundError.*line 1"),
    ],
)
async def test_one_that_cannot_be_loaded_is_refused_before_any_request(
    toy, tmp_path, source, message
):
    with pytest.raises(JobError, match=message):
        await run(own(toy, tmp_path, source), ["P"])
    assert not toy.requests


async def test_it_may_move_between_resumes_but_not_change(toy, tmp_path):
    source = "async def search(context): return await context.expand(context.root)"
    out, elsewhere = tmp_path / "out", tmp_path / "elsewhere"
    elsewhere.mkdir()
    await run(own(toy, tmp_path, source), "a", out)
    assert len(await run(own(toy, elsewhere, source), "ab", out)) == 2
    with pytest.raises(JobError, match="has changed since this run began"):
        await run(own(toy, tmp_path, source + " * 2"), "abc", out)
    with pytest.raises(JobError, match=r"search\.options was"):
        await run(own(toy, tmp_path, source, options={"n": 1}), "abc", out)


def test_the_manual_shows_the_example_as_it_is():
    example = ROOT / "examples/strategies/rewrite.py"
    assert example.read_text() in (ROOT / "docs/own-strategies.md").read_text()
    assert loomwork.load_job(example.with_suffix(".toml")).search.strategy == f"{example}:rewrite"
