import pytest

import loomwork
from loomwork import JobError
from tests.support.helpers import run

ROWS = [f"row {i}" for i in range(8)]


async def test_shards_make_up_the_whole_run_with_its_row_numbers(toy, tmp_path):
    parts = [
        await run(toy.job(input={"shard": f"{i}/3"}), ROWS, tmp_path / str(i)) for i in range(3)
    ]
    assert [[record["row"] for record in part] for part in parts] == [[0, 3, 6], [1, 4, 7], [2, 5]]
    merged = sorted((record for part in parts for record in part), key=lambda each: each["row"])
    assert merged == await run(toy.job(), ROWS)
    status = loomwork.read_status(tmp_path / "2")
    assert (status["state"], status["rows"]["total"]) == ("done", 2)


async def test_a_shard_resumes_with_added_rows_but_not_as_another_shard(toy, tmp_path):
    job = toy.job(input={"shard": "1/2"})
    await run(job, ROWS[:3], tmp_path)
    assert [record["row"] for record in await run(job, ROWS, tmp_path)] == [1, 3, 5, 7]
    with pytest.raises(JobError, match="shard was '1/2' and is now '0/2'"):
        await run(toy.job(input={"shard": "0/2"}), ROWS, tmp_path)


async def test_a_shard_with_no_rows_is_done(toy, tmp_path):
    assert await run(toy.job(input={"shard": "9/10"}), ROWS, tmp_path) == []
    assert loomwork.read_status(tmp_path)["state"] == "done"


@pytest.mark.parametrize("shard", ["4/4", "0/0", "-1/2", "1", "a/b"])
async def test_a_wrong_shard_is_named(toy, shard):
    with pytest.raises(JobError, match=r"input\.shard: must be I/N with I from 0"):
        await run(toy.job(input={"shard": shard}), ROWS)
