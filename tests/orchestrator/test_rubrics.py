import re

import pytest

from loomwork import JobError, load_job
from loomwork.orchestrator.settings.rubric import parse_rubric
from tests.support.helpers import run
from tests.support.toy_readers import score_one

RUBRIC = """\
==[PREAMBLE]==
Say {prompt} or not.

==[Principle: Tidy: very; Weight: 0.5]==
{preamble}
=== Text ===
{prompt}/{response}{parent_q}

Tidy?

==[principle: Loud; ANSWER: No; weight: 1.5;]==

{topic} {response}{response} zzz?
"""
ROW = {"prompt": "P", "topic": "T"}


def write_job(folder, rubric=RUBRIC, **how):
    folder.mkdir(exist_ok=True)
    (folder / "rubric.txt").write_text(rubric, **how)
    (folder / "job.toml").write_text('[[scorer]]\nrubric = "rubric.txt"\nchat = false')
    return folder / "job.toml"


async def test_each_principle_has_its_own_prompt_weight_and_answer(toy, tmp_path):
    toy.log_odds = lambda text: text.count("z")
    [scorer] = load_job(write_job(tmp_path)).scorer
    result = await score_one(toy, scorer.model_dump(), row=ROW)
    assert toy.prompts(judged=True)[-2:] == [
        "Say {prompt} or not.\n=== Text ===\nP/zz\n\nTidy?",
        "T zzzz zzz?",
    ]
    assert result["scores"] == pytest.approx({"Tidy: very": 2, "Loud": -7})
    assert result["score"] == pytest.approx((0.5 * 2 - 1.5 * 7) / 2)


async def test_a_response_that_a_later_principle_holds_twice_is_cut_to_fit(toy, tmp_path):
    write_job(tmp_path)
    async with type(toy)().running() as small:
        small.context_tokens = 200
        scorer = {"rubric": str(tmp_path / "rubric.txt"), "chat": False, "servers": [small.url]}
        assert (await score_one(toy, scorer, "r" * 120, ROW))["truncated"]


def test_a_rubric_saved_on_windows_is_the_same(tmp_path):
    windows = write_job(tmp_path, encoding="utf-8-sig", newline="\r\n")
    assert load_job(windows).scorer[0].rubric_text == RUBRIC


@pytest.mark.parametrize("heading", [" ==[{}]==", "==[{}]==\xa0", "===[{}]=== # note", "==[{}]="])
def test_an_untidy_heading_is_still_one(heading):
    text = "A title\r\n" + re.sub(r"==\[(.*)\]==", lambda m: heading.format(m[1]), RUBRIC)
    found = [(each.name, each.weight, each.template.source) for each in parse_rubric(text)]
    assert found == [(c.name, c.weight, c.template.source) for c in parse_rubric(RUBRIC)]


async def test_doubled_braces_are_single(toy):
    rubric = '==[Principle: A]==\n{{"a": {{name}}}} {{{response}}}'
    await score_one(toy, {"rubric_text": rubric, "chat": False})
    assert toy.prompts(judged=True)[-1] == '{"a": {name}} {zz}'


def test_principles_of_one_name_are_all_kept(tmp_path):
    [scorer] = load_job(write_job(tmp_path, "==[Principle: A]==\n{response}\n" * 2)).scorer
    assert [criterion.name for criterion in scorer.criteria] == ["A", "A (principle 2)"]


@pytest.mark.parametrize(
    ("rubric", "message"),
    [
        ("", "must begin with a heading"),
        ("Is it good?\n==[Principle: A]==\n{response}", "must begin with a heading"),
        (RUBRIC.replace("==[principle", "[principle"), "principle: Loud.* must be a line such as"),
        ("==[PREAMBLE]==\nHello", "has no section such as"),
        (RUBRIC.replace("{response}{response}", ""), "'Loud' needs {response}"),
        *(
            (RUBRIC.replace("Weight: 0.5", field), f"very; {field}]== must be like")
            for field in ("Weight: x", "Weight: -1", "Weight: nan", "Wieght: 1", "Answer: Maybe")
        ),
    ],
)
def test_a_faulty_rubric_is_refused(tmp_path, rubric, message):
    with pytest.raises(JobError, match=message):
        load_job(write_job(tmp_path, rubric))


async def test_a_moved_rubric_resumes_and_a_changed_one_does_not(toy, tmp_path):
    def job(name, rubric):
        write_job(tmp_path / name, rubric)
        return toy.job(scorer=[{"rubric": str(tmp_path / name / "rubric.txt")}])

    out = tmp_path / "out"
    await run(job("old", RUBRIC), [ROW], out)
    (tmp_path / "old/rubric.txt").unlink()
    moved = job("new", RUBRIC)
    assert await run(moved, [ROW, ROW], out) == await run(moved, [ROW, ROW])
    with pytest.raises(JobError, match=r"scorer\.0\.rubric has another text"):
        await run(job("new", RUBRIC.replace("0.5", "0.6")), [ROW], out)
