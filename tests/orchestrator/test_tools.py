"""Tools and tool calls, from a row through the chat template to the export."""

import asyncio
import json

import pytest

import loomwork
from loomwork.clients.errors import JobError
from tests.support.helpers import read_lines, run
from tests.support.toy_server import EOS, decode, plain_template, saying
from tests.support.toy_service import OPTIONAL, ToyService

WEATHER = {
    "name": "weather",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}
TOOLS = [{"type": "function", "function": WEATHER}]
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
SENT = {"id": "call00001", **CALL, "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
PADDED = {"id": None, "function": {"name": "weather", "arguments": {"city": "Oslo", "n": None}}}
MESSAGES = [
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "wet", "name": "weather"},
]
WRITTEN = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


def full_template(body):
    shown = [body.get("tools"), [m.get("tool_calls") for m in body["messages"]]]
    return json.dumps(shown) + plain_template(body)


def job_for(toy, **input):
    job = toy.job(generator={"max_tokens": 200}, input={"chat": True} | input)
    return job | {"search": {"strategy": "best_of_n", "budget": 2}}


def as_openai_has_it():
    calling = {"role": "assistant", "content": None, "tool_calls": [PADDED]}
    return [MESSAGES[0] | {"tool_calls": None}, calling, MESSAGES[2]]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": MESSAGES, "tools": TOOLS},
        {"messages": as_openai_has_it(), "tools": [WEATHER | {"strict": None}]},
        {"messages": json.dumps(MESSAGES), "tools": json.dumps(TOOLS)},
    ],
)
async def test_they_reach_the_template_the_judge_and_the_export(toy, tmp_path, row):
    toy.template, toy.write = full_template, saying(f"zz\n{WRITTEN}", "<tool_call>{</tool_call>")
    await run(job_for(toy), [row], tmp_path)
    shown = json.loads(decode(toy.prompts(judged=False)[-1]).partition("<|start|>")[0])
    assert shown == [TOOLS, [None, [SENT], None]]
    assert f"Assistant: {WRITTEN}\n\nTool: wet" in toy.prompts(judged=True)[-1]
    loomwork.export(tmp_path, "dpo", tmp_path / "dpo.jsonl")
    [pair] = read_lines(tmp_path / "dpo.jsonl")
    assert (pair["prompt"], json.loads(pair["tools"])) == (MESSAGES, TOOLS)
    assert pair["chosen"] == [{"role": "assistant", "content": "zz", "tool_calls": [CALL]}]
    assert pair["rejected"] == [{"role": "assistant", "content": "<tool_call>{</tool_call>"}]


@pytest.mark.parametrize(
    ("call", "fault"),
    [
        ('{"name": "weather", "parameters": {"city": "Oslo"}}', None),
        ('{"name": "weather", "city": "Oslo"}', "malformed"),
        ('{"name": "climate", "arguments": {}}', "there is no tool 'climate'"),
        ('{"name": "weather", "arguments": {"city": 3}}', 'is not of type "string"'),
    ],
)
async def test_a_responses_calls_are_checked_against_its_tools(toy, call, fault):
    toy.template, toy.write = full_template, saying(f"<tool_call>{call}</tool_call>")
    [record] = await run(job_for(toy, tools=TOOLS), ["P"])
    assert record["status"] == ("rejected" if fault else "ok")
    assert (fault or "") in record["results"][0].get("rejected_by", "")


@pytest.mark.parametrize("name", ["sft.jsonl", "sft.parquet"])
async def test_calls_with_unlike_arguments_load_as_they_were_and_can_be_input(toy, tmp_path, name):
    from datasets import load_dataset

    calls = [CALL, CALL | {"function": {"name": "count", "arguments": {"city": 3, "n": 1}}}]
    rows = [[MESSAGES[0], MESSAGES[1] | {"tool_calls": [call]}, MESSAGES[2]] for call in calls]
    toy.template, toy.write = full_template, saying(WRITTEN)
    await run(job_for(toy, tools=TOOLS), [{"messages": row} for row in rows], tmp_path / "a")
    loomwork.export(tmp_path / "a", "sft", file := tmp_path / name)
    kind = file.suffix[1:].removesuffix("l")
    loaded = load_dataset(kind, data_files=str(file), cache_dir=tmp_path / "cache")["train"]
    assert list(loaded["prompt"]) == rows
    assert loaded[1]["completion"][0]["tool_calls"] == [CALL]
    await asyncio.to_thread(loomwork.run, job_for(toy), file, tmp_path / "b")
    loomwork.export(tmp_path / "b", "sft", tmp_path / "again.jsonl")
    assert [each["prompt"] for each in read_lines(tmp_path / "again.jsonl")] == rows


async def test_a_control_token_in_a_tool_or_a_call_stays_text(toy):
    toy.template = full_template
    call = {"name": "weather", "arguments": {"<|end|>": ["<|end|>"]}}
    messages = [MESSAGES[0], {"role": "assistant", "tool_calls": [call]}, MESSAGES[2]]
    await run(job_for(toy), [{"messages": messages, "tools": [WEATHER | {"about": "<|end|>"}]}])
    prompt = toy.prompts(judged=False)[-1]
    assert (decode(prompt).count("<|end|>"), prompt.count(EOS)) == (6, 3)


async def test_a_template_that_would_drop_them_is_found_out(toy):
    rows = [{"prompt": "P", "tools": TOOLS}, {"messages": MESSAGES}, {"prompt": "P", "tools": ""}]
    rows.append({"prompt": "P", "tools": "a saw"})
    with_tools, with_calls, plain, other = await run(job_for(toy), rows)
    assert "ignores tools" in with_tools["error"]
    assert "ignores tool_calls" in with_calls["error"]
    assert plain["status"] == "ok"
    assert "must be a list of tools" in other["error"]
    assert {each["status"] for each in await run(job_for(toy, tools=[]), rows[::3])} == {"ok"}
    with pytest.raises(JobError, match=r"ignores input\.tools"):
        await run(job_for(toy, tools=TOOLS), ["P"])


async def test_a_chat_api_gets_them_and_its_calls_are_kept(tmp_path):
    class Service(ToyService):
        def _choice(self, body):
            said = {"content": None, "tool_calls": [SENT]}
            return {"message": said, "finish_reason": "tool_calls"}

    async with Service(["chat"], OPTIONAL | {"tools"}).running() as service:
        await run(service.job(input={"tools": TOOLS}), [{"messages": MESSAGES}], tmp_path)
    body = service.requests[-1]
    assert (body["tools"], body["messages"][1]["tool_calls"]) == (TOOLS, [SENT])
    assert body["messages"][2]["tool_call_id"] == SENT["id"]
    loomwork.export(tmp_path, "sft", tmp_path / "sft.jsonl")
    assert read_lines(tmp_path / "sft.jsonl")[0]["completion"][0]["tool_calls"] == [CALL]
