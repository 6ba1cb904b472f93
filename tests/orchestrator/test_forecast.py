import asyncio

import pytest

import loomwork
from loomwork.terminal.forecast import describe, dry_run
from tests.support.helpers import run
from tests.support.toy_readers import ToyLanguage
from tests.support.toy_server import decode

PRICES = {"prompt_price": 2.0, "generated_price": 30.0}
ROWS = [{"prompt": "P" * (1 + i * i % 97), "response": "r" * i} for i in range(40)]


@pytest.fixture
async def toy():
    async with ToyLanguage().running() as server:
        yield server


def forecast(job, rows, limit=None):
    return dry_run(loomwork.load_job(job), rows, limit)


async def test_the_prompts_shown_are_those_that_a_run_sends(toy):
    scorer = {"questions": ["Good?", "Kind?"], "chat": True}
    job = toy.job(input={"chat": True, "system": "S", "response_start": "So"}, scorer=scorer)
    found = await forecast(job, ["P\x1b<|end|>", "Q"])
    assert "P\\x1b<|end|>" in describe(found)
    assert not any("P\x1b" in str(body) or "P\\x1b" in str(body) for body in toy.requests)
    toy.requests.clear()
    [record] = await run(job, ["P\x1b<|end|>"])
    generator, *judges = (each.text for each in found.prompts)
    assert generator == decode(toy.prompts(judged=False)[1])
    sent = [each if isinstance(each, str) else decode(each) for each in toy.prompts(judged=True)]
    assert len(judges) == 2
    for text in judges:
        assert text.replace("So{response}", record["results"][0]["text"]) in sent


@pytest.mark.parametrize(
    "sections",
    [
        *(
            {"search": {"strategy": name}}
            for name in ("shuttle", "weave", "beam", "particle", "mcts")
        ),
        {"search": {"strategy": "best_of_n", "results": 2}, "input": {"repeat": 2}},
        {"search": {"strategy": "best_of_n"}, "scorer": {"method": "votes", "min_coverage": 0.0}},
        {"search": {"strategy": "score"}},
        {"search": {"strategy": "propose", "candidates": 2}, "prompter": {"max_tokens": 9}},
    ],
    ids=str,
)
async def test_a_run_stays_under_the_bound(toy, tmp_path, sections):
    job = toy.job(generator=PRICES, **sections)
    found = await forecast(job, ROWS)
    await run(job, ROWS, tmp_path)
    bound, spent = found.spent["toy"], loomwork.read_status(tmp_path)["models"]["toy"]
    for name, value in spent.items():
        assert value <= getattr(bound, name) <= 10 * value, name
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= found.disk_bytes


@pytest.mark.parametrize(
    ("rows", "template"),
    [
        ([{"a": "x", "b": "y" * 300}] * 5 + [{"a": "x" * 300, "b": "y"}] * 50, "{a}{a}{a}{a}{b}"),
        ([{"a": "x"}] + [{"a": ["x" * 896]}] * 4 + [{"a": "x" * 898}] * 50, "{a}"),
    ],
    ids=["a column that is sent more often", "failing rows among the long ones"],
)
async def test_rows_of_one_length_may_cost_differently(toy, tmp_path, rows, template):
    job = toy.job(input={"template": template}, search={"strategy": "best_of_n", "budget": 1})
    found = await forecast(job, rows)
    await run(job, rows, tmp_path)
    spent = loomwork.read_status(tmp_path)["models"]["toy"]
    assert spent["prompt_tokens"] <= found.spent["toy"].prompt_tokens


async def test_the_disk_that_each_row_adds_is_bounded(toy, tmp_path):
    job = toy.job(generator={"step_tokens": 40, "max_tokens": 120})
    rows = [{"prompt": f"P{i}", "notes": "x" * 3000} for i in range(120)]
    few, many = [(await forecast(job, rows, limit)).disk_bytes for limit in (20, 120)]
    sizes = []
    for limit in (20, 120):
        await asyncio.to_thread(loomwork.run, job, rows, tmp_path, limit=limit)
        sizes.append(sum(path.stat().st_size for path in tmp_path.iterdir()))
    assert sizes[1] - sizes[0] <= many - few <= 10 * (sizes[1] - sizes[0])


async def test_a_first_row_that_would_fail_is_named(toy):
    with pytest.raises(loomwork.JobError, match="row 0 would fail: the prompt is empty"):
        await forecast(toy.job(), [" "])
