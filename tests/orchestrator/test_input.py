import asyncio
import math

import pytest

import loomwork
from loomwork.orchestrator.inputs import json_text, lines, survey
from tests.support.helpers import run, write_rows
from tests.support.toy_server import EOS, decode


async def test_a_bad_file_is_refused_before_any_work(toy, tmp_path):
    (tmp_path / "in.csv").write_text("prompt,id\na,1\nb")
    with pytest.raises(loomwork.JobError, match="line 3"):
        loomwork.run(toy.job(), tmp_path / "in.csv", tmp_path / "out")
    assert not (tmp_path / "out").exists()


async def test_a_long_file_is_checked_and_counted_while_it_runs(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "_ROWS_CHECKED_FIRST", 2)
    path, out = write_rows(tmp_path / "in.jsonl", "abcde"), tmp_path / "out"
    good = path.read_text()
    path.write_text(good + "{\n")
    with pytest.raises(loomwork.JobError, match="line 6"):
        await asyncio.to_thread(loomwork.run, toy.job(), path, out)
    assert out.exists()
    path.write_text(good)
    assert len(await asyncio.to_thread(loomwork.run, toy.job(), path, out)) == 5
    assert loomwork.read_status(out)["rows"]["total"] == 5


async def test_a_row_past_the_limit_fails_alone_and_reaches_no_server(toy):
    huge, fine = await run(toy.job(), [{"prompt": "P", "photo": "x" * 2**24}, "P"])
    assert huge["error"] == "the row has 16,777,241 bytes, and the limit is 16,777,216"
    assert (huge["input"], fine["status"]) == (None, "ok")


@pytest.mark.parametrize(
    ("name", "start"),
    [("a.jsonl", '{"prompt": "a"}\n"'), ("a.json", '[{"prompt": "a"},\n"'), ("a.csv", "prompt\n")],
)
def test_a_row_with_no_end_is_not_read_whole(tmp_path, monkeypatch, name, start):
    for module in (lines, json_text):
        monkeypatch.setattr(module, "MAX_LINE_CHARS", 2**17)
    (tmp_path / name).write_text(start + "x" * 2**19)
    with pytest.raises(loomwork.JobError, match="line 2: this row has no end within 131,072"):
        loomwork.run({"search": {"strategy": "best_of_n"}}, tmp_path / name)


async def test_the_rows_before_a_fault_in_a_stream_are_finished(toy, tmp_path):
    rows = iter(["a", "b", {"prompt": object()}])
    with pytest.raises(loomwork.JobError, match="row 2 cannot be written"):
        await asyncio.to_thread(loomwork.run, toy.job(), rows, tmp_path)
    assert [each["status"] for each in loomwork.read_results(tmp_path)] == ["ok", "ok"]


async def test_an_input_that_is_empty_when_read_again_is_no_success(toy):
    class Once(list):
        def __iter__(self):
            while self:
                yield self.pop()

    with pytest.raises(loomwork.JobError, match="became shorter"):
        await asyncio.to_thread(loomwork.run, toy.job(), Once("ab"))


async def test_a_bad_row_fails_alone_with_its_reason(toy):
    user, assistant = ({"role": role, "content": "x"} for role in ("user", "assistant"))
    bad = {
        "empty": {"prompt": " "},
        "holds null": {"prompt": None},
        "no column 'prompt'": {"text": "a"},
        "must be an object": 7,
        "no room": {"prompt": "x" * 3000},
        "list of messages": {"messages": [{"role": "user"}]},
        "ends with the assistant": {"messages": [user, assistant]},
    }
    *failed, good = await run(toy.job(input={"chat": True}), [*bad.values(), "fine"])
    assert good["status"] == "ok"
    for record, (reason, row) in zip(failed, bad.items(), strict=True):
        assert (record["status"], record["input"], record["results"]) == ("failed", row, [])
        assert reason in record["error"]


async def test_a_conversation_is_templated_for_the_generator_and_a_transcript_for_the_judge(toy):
    messages = [{"role": "system", "content": "S"}, {"role": "user", "content": "U<|end|>"}]
    await run(toy.job(input={"chat": "auto"}), [{"messages": messages}])
    first = toy.prompts(judged=False)[1]
    assert decode(first) == "<|start|>system:S<|end|><|start|>user:U<|end|><|end|><|start|>"
    assert first.count(EOS) == 2
    assert decode(toy.prompts(judged=True)[-1]).startswith("System: S\n\nUser: U<|end|>|")


async def test_a_prompt_is_used_when_the_conversation_beside_it_has_been_answered(toy):
    messages = [{"role": "user", "content": "U"}, {"role": "assistant", "content": "A"}]
    good, bad = await run(toy.job(), [{"prompt": "P", "messages": messages}, {"prompt": math.nan}])
    assert (good["status"], decode(toy.prompts(judged=False)[1])) == ("ok", "P")
    assert "holds null" in bad["error"]
    assert (await run(toy.job(), [{"prompt": "P", "Messages": "12"}]))[0]["status"] == "ok"


async def test_only_the_template_can_hold_a_control_token(toy):
    await run(toy.job(input={"template": "{prompt}<|end|>"}), ["<|end|>"])
    assert toy.prompts(judged=False)[1] == [*b"<|end|>", EOS]


async def test_chat_auto_follows_the_model_and_true_insists(toy):
    toy.has_chat_template = False
    await run(toy.job(input={"chat": "auto"}), ["Hi"])
    assert decode(toy.prompts(judged=False)[1]) == "Hi"
    with pytest.raises(loomwork.JobError, match="no chat template"):
        await run(toy.job(input={"chat": True}), ["Hi"])


async def test_a_table_holds_system_prompts_and_conversations(toy, tmp_path):
    conversation = '"[{""role"": ""user"", ""content"": ""U""}]"'
    text = f"System,Prompt,Messages\nS<|end|>,P,\n,Q,\nS,,{conversation}\n"
    (tmp_path / "in.csv").write_text(text)
    job = toy.job(input={"chat": True})
    await asyncio.to_thread(loomwork.run, job, tmp_path / "in.csv")
    sent = {decode(prompt).rpartition("<|start|>")[0]: prompt for prompt in toy.prompts(False)[1:]}
    assert {text: ids.count(EOS) for text, ids in sent.items()} == {
        "<|start|>system:S<|end|><|end|><|start|>user:P<|end|>": 2,
        "<|start|>user:Q<|end|>": 1,
        "<|start|>system:S<|end|><|start|>user:U<|end|>": 2,
    }


async def test_a_system_prompt_is_never_dropped_in_silence(toy):
    rows = [{"prompt": "P", "system": "S"}]
    assert "no chat template is in use" in (await run(toy.job(), rows))[0]["error"]
    assert (await run(toy.job(input={"system": ""}), rows))[0]["status"] == "ok"


async def test_repeats_are_independent_and_stay_in_one_shard(toy, tmp_path):
    job = toy.job(input={"repeat": 3, "shard": "1/2"}, search={"temperature": 100.0})
    toy.log_odds = lambda text: 0
    records = await run(job, ["a", "b", "c", "d"], tmp_path)
    places = [(each["row"], each["source_row"], each["repeat"]) for each in records]
    assert places == [(3, 1, 0), (4, 1, 1), (5, 1, 2), (9, 3, 0), (10, 3, 1), (11, 3, 2)]
    assert [each["input"]["prompt"] for each in records] == [*"bbbddd"]
    assert len({each["results"][0]["text"] for each in records[:3]}) > 1
    assert loomwork.read_status(tmp_path)["rows"]["total"] == 6
    num_requests = len(toy.requests)
    assert await run(job, ["a", "b", "c", "d"], tmp_path) == records
    assert len(toy.requests) == num_requests
    with pytest.raises(loomwork.JobError, match="repeats would be the same"):
        await run(toy.job(input={"repeat": 2}, generator={"temperature": 0}), ["a"])
