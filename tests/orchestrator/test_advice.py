"""What a run says early about its own results."""

import loomwork
from tests.support.helpers import run
from tests.support.toy_server import EOS, saying
from tests.support.toy_tokens import PROMPT, TokenServer, table_model


def log_of(folder):
    return (folder / "run.log").read_text()


async def test_it_says_once_and_early_that_many_results_are_cut_off(toy, tmp_path):
    await run(toy.job(), ["P"] * 30, tmp_path / "cut")
    log = log_of(tmp_path / "cut")
    assert log.count("were cut off") == 1
    assert "3 of the first 3 results were cut off" in log
    assert "generator.max_tokens (12)" in log
    toy.write = saying("abc")
    await run(toy.job(), ["P"] * 5, tmp_path / "whole")
    assert "cut off" not in log_of(tmp_path / "whole")
    assert "the search chose 100% of each response\n" in log_of(tmp_path / "whole")


async def test_it_says_when_most_rows_are_rejected(toy, tmp_path):
    await run(toy.job(scorer={"required": True, "min": 99.0}), ["P"] * 5, tmp_path)
    assert log_of(tmp_path).count("3 of the first 3 rows were rejected") == 1


async def test_it_says_what_share_of_each_response_was_searched(toy, tmp_path):
    job = toy.job(generator={"max_tokens": 16}, search={"budget": 2})
    records = await run(job, ["P"] * 4, tmp_path)
    assert {record["results"][0]["searched"] for record in records} == {0.25}
    assert log_of(tmp_path).count("the search chose 25% of each response, and the rest") == 1


async def test_enumerate_says_when_its_list_is_short_and_its_items_are_bare_rows(tmp_path):
    async with TokenServer().running() as toy:
        chances = {ord("a"): 0.9, ord("b"): 0.09, ord("c"): 0.01}
        toy.model = table_model({b"": {ord(" "): 1.0}, b" ": chances, b" a": {EOS: 1.0}})
        await run(toy.job(results=3), [PROMPT], tmp_path / "full")
        await run(toy.job(results=3, min_probability=0.05), [PROMPT], tmp_path / "short")
    assert "enumerate found" not in log_of(tmp_path / "full")
    advice = "found 2 of the 3 items that were asked for: lower search.min_probability"
    assert advice in log_of(tmp_path / "short")
    loomwork.export(tmp_path / "short", "rows", tmp_path / "rows.jsonl")
    assert '"response":"a"' in (tmp_path / "rows.jsonl").read_text()
