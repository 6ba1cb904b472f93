import math

import pytest

import loomwork
from loomwork.orchestrator.dataset import JsonLines
from tests.support.helpers import run
from tests.support.toy_server import EOS, decode

CLEAN = '{"prompt": "a\u2028é", "id": "007"}\n{"prompt": "b", "id": null}\n'


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        "\n" + CLEAN.replace("\n", "\n \n"),
        CLEAN.rstrip("\n"),
        CLEAN.replace("null", "NaN"),
    ],
    ids=["clean", "bom", "crlf", "blank lines", "no last newline", "nan"],
)
def test_a_file_as_people_save_it_gives_the_same_rows(tmp_path, text):
    (tmp_path / "in").write_bytes(text.encode())
    expected = [{"prompt": "a\u2028é", "id": "007"}, {"prompt": "b", "id": None}]
    assert list(JsonLines(tmp_path / "in")) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode() + b'\n{"prompt": "c",}', "line 4: Expecting property name"),
        (b'{"prompt": "\\ud83d"}', "line 1: half of a surrogate pair"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (b"", "no rows"),
        (b'{"text": "a", "id": 1}', "no column 'prompt'; the columns are 'text', 'id'"),
    ],
)
async def test_a_bad_file_is_refused_before_any_work(toy, tmp_path, content, message):
    (tmp_path / "in").write_bytes(content)
    with pytest.raises(loomwork.JobError, match=message):
        loomwork.run(toy.job(), tmp_path / "in", tmp_path / "out")
    assert not (tmp_path / "out").exists()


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


async def test_only_the_template_can_hold_a_control_token(toy):
    await run(toy.job(input={"template": "{prompt}<|end|>"}), ["<|end|>"])
    assert toy.prompts(judged=False)[1] == [*b"<|end|>", EOS]


async def test_chat_auto_follows_the_model_and_true_insists(toy):
    toy.has_chat_template = False
    await run(toy.job(input={"chat": "auto"}), ["Hi"])
    assert decode(toy.prompts(judged=False)[1]) == "Hi"
    with pytest.raises(loomwork.JobError, match="no chat template"):
        await run(toy.job(input={"chat": True}), ["Hi"])
