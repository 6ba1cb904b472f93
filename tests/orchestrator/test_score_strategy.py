import pytest

from loomwork import JobError
from tests.support.helpers import ROOT, run

SCORE = {"strategy": "score"}


async def test_it_rates_the_column_and_generates_nothing(toy):
    rows = [{"prompt": "P", "reply": "zz"}, {"prompt": "P", "reply": None}]
    good, bad = await run(toy.job(search=SCORE | {"response": "{reply}"}), rows)
    [result] = good["results"]
    assert (result["text"], result["score"], result["logprob"]) == ("zz", pytest.approx(2), None)
    assert "'reply' holds null" in bad["error"]
    assert toy.prompts(judged=False) == []


async def test_with_only_a_function_it_needs_no_model(tmp_path):
    scorer = {"kind": "python", "function": f"{ROOT}/examples/variety.py:variety"}
    rows = [{"messages": [{"role": "user", "content": "Hi"}], "response": "a b a b"}]
    [record] = await run({"scorer": [scorer], "search": SCORE}, rows, tmp_path)
    assert record["results"][0]["score"] == 0.5
    assert not (tmp_path / "model.log").exists()


async def test_a_missing_column_is_named(toy):
    with pytest.raises(JobError, match=r"no column 'response'.*search\.response"):
        await run(toy.job(search=SCORE), ["P"])
