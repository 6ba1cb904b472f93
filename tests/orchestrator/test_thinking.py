"""Reasoning models: a thought is kept apart from its answer, from the request to the export."""

import pytest

import loomwork
from loomwork.clients.errors import JobError
from tests.support.helpers import read_lines, run
from tests.support.toy_server import plain_template, saying
from tests.support.toy_service import ToyService

THOUGHT = "<think>\nOne.\nTwo é.\n</think>\n\n"


def job_for(toy, strategy="best_of_n", input=None, **generator):
    job = toy.job(generator={"max_tokens": 99} | generator, input=input or {})
    return job | {"search": {"strategy": strategy, "budget": 1 if strategy == "best_of_n" else 99}}


@pytest.mark.parametrize("stop", [["\n"], ["x", "y", "z", "w", "\n"], [".", "\n"]])
@pytest.mark.parametrize(
    ("strategy", "sizes"),
    [
        ("best_of_n", {}),
        *(("mcts", {"step_tokens": n}) for n in (1, 5, 50)),
        ("mcts", {"step_tokens": 50, "step_delimiter": "e"}),
        ("best_of_n", {"min_tokens": 9}),
    ],
)
async def test_a_stop_string_fires_only_in_the_answer(toy, stop, strategy, sizes):
    toy.write = saying(THOUGHT + "Three\nmore")
    job = job_for(toy, strategy, stop=stop, **sizes)
    job["search"] |= {"n_expand": 1, "round_budget": 1} if strategy == "mcts" else {}
    [record] = await run(job, ["P"])
    [result] = record["results"]
    assert (result["text"], result["finish"]) == (THOUGHT + "Three", "stop")
    assert (result["thinking"], result["answer"]) == ("One.\nTwo é.", "Three")
    num_tokens = len(f"{THOUGHT}Three\n".encode())
    assert record["usage"]["generated_tokens"] == -result["logprob"] == num_tokens


async def test_any_number_of_stops_may_come_before_the_answer(toy):
    toy.write = saying("<think>a</think>" + "\n" * 300 + "b\nc")
    [record] = await run(job_for(toy, stop=["\n"], max_tokens=400), ["P"])
    assert record["results"][0]["answer"] == "b"


async def test_a_given_response_may_lack_its_opening_tag(toy):
    row = {"prompt": "P", "response": "zzz?</think>\n\nz"}
    [record] = await run(job_for(toy, "score"), [row])
    assert (record["results"][0]["answer"], round(record["results"][0]["score"])) == ("z", 1)


async def test_only_a_tag_that_opens_the_response_is_a_thought(toy):
    toy.write = saying("Say <think> and. More")
    [record] = await run(job_for(toy, stop=["."]), ["P"])
    assert record["results"][0]["text"] == "Say <think> and"
    assert "thinking" not in record["results"][0]
    toy.write = saying("[T]a.[/T]b.c")
    for tags, text in ((["[T]", "[/T]"], "[T]a.[/T]b"), ([], "[T]a")):
        [record] = await run(job_for(toy, stop=["."], thinking=tags), ["P"])
        assert record["results"][0]["text"] == text


@pytest.mark.parametrize("max_tokens", [99, 10])
async def test_an_unclosed_thought_is_unfinished_and_loses_to_any_answer(toy, tmp_path, max_tokens):
    toy.write = saying("<think>zzzzzzzz")
    job = job_for(toy, max_tokens=max_tokens)
    [record] = await run(job, ["P"], tmp_path)
    [result] = record["results"]
    assert (record["status"], result["finish"], result["answer"]) == ("rejected", "length", "")
    with pytest.raises(JobError, match="1 cut off"):
        loomwork.export(tmp_path, "sft", tmp_path / "sft.jsonl")
    toy.write, job["search"]["budget"] = saying("<think>zzzzzzzz", "bbb"), 2
    [record] = await run(job, ["P"])
    assert record["results"][0]["text"] == "bbb"


async def test_a_scorer_reads_the_answer_or_the_thought_so_far_unless_told_otherwise(toy):
    toy.write = saying("<think>abcde</think> fg")
    seen = []

    def note(prompt, response, row):
        seen.append(response)
        return 0

    job = job_for(toy, "beam", step_tokens=12)
    job["search"] |= {"n_expand": 1, "beam_width": 1}
    for reads in ("answer", "all"):
        await run(job | {"scorer": [{"function": note, "reads": reads}]}, ["P"])
    assert seen == ["abcde", "fg", "<think>abcde", "<think>abcde</think> fg"]


async def test_a_thought_that_the_template_opens_is_the_responses(toy, tmp_path):
    def template(body):
        thinks = body.get("chat_template_kwargs", {}).get("enable_thinking", True)
        return plain_template(body) + ("<think>\n" if thinks else "")

    toy.template, toy.write = template, saying("Quick.", THOUGHT + "Three. More")
    job = job_for(toy, stop=["."], input={"chat": True})
    [record] = await run(job, ["P"])
    assert record["results"][0]["text"] == THOUGHT + "Three"
    job["input"]["chat_template_kwargs"] = {"enable_thinking": False}
    await run(job, ["P"], tmp_path)
    loomwork.export(tmp_path, "sft", tmp_path / "sft.jsonl")
    [example] = read_lines(tmp_path / "sft.jsonl")
    assert example["completion"][0]["content"] == "Quick"
    assert example["chat_template_kwargs"] == {"enable_thinking": False}
    job["input"] = {"chat": False, "chat_template_kwargs": {"enable_thinking": False}}
    with pytest.raises(JobError, match="chat_template_kwargs needs a chat template"):
        await run(job, ["P"])


async def test_a_judge_has_its_own_template_arguments(toy):
    toy.template = lambda body: plain_template(body) + str(body.get("chat_template_kwargs"))
    await run(toy.job(scorer={"chat": True, "chat_template_kwargs": {"effort": 0}}), ["P"])
    assert {prompt.rpartition(">")[2] for prompt in toy.prompts(judged=True)} >= {"{'effort': 0}"}


async def test_an_export_keeps_or_drops_the_thinking(toy, tmp_path):
    toy.write = saying(THOUGHT + "z\nzz")
    job = job_for(toy, "beam", step_delimiter="\n", step_tokens=50)
    job["search"] |= {"n_expand": 1, "beam_width": 1}
    await run(job, ["P"], tmp_path)

    def exported(format, **options):
        loomwork.export(tmp_path, format, tmp_path / "out.jsonl", **options)
        return read_lines(tmp_path / "out.jsonl")[0]

    assert exported("sft")["completion"] == THOUGHT + "z\nzz"
    assert exported("sft", thinking="drop")["completion"] == "z\nzz"
    [apart] = exported("sft", thinking="apart", style="conversational")["completion"]
    assert (apart["reasoning_content"], apart["content"]) == ("One.\nTwo é.", "z\nzz")
    kept, dropped = exported("rows"), exported("rows", thinking="drop")
    assert (kept.pop("thinking"), kept["response"]) == ("One.\nTwo é.", "z\nzz")
    assert kept == dropped
    steps = ["<think>\n", "One.\n", "Two é.\n", "</think>\n\n", "z\n", "zz"]
    assert exported("prm")["completions"] == steps
    assert exported("prm", thinking="drop")["completions"] == steps[-2:]


class Reasoner(ToyService):
    """As vLLM's and SGLang's chat routes do, it looks for stop strings in the thought too."""

    def _choice(self, body):
        choice = super()._choice(body)
        said = {"reasoning_content": "Hm. END? No.", "content": "one two END three"}
        if "END" in body.get("stop", []):
            said = {"reasoning_content": "Hm. ", "content": None}
        return choice | {"message": said, "finish_reason": "stop"}


async def test_a_chat_apis_thought_is_kept_and_not_stopped():
    async with Reasoner(routes=["chat"]).running() as service:
        [record] = await run(service.job(stop=["END"]), ["Go:"])
    [result] = record["results"]
    assert (result["thinking"], result["answer"]) == ("Hm. END? No.", "one two ")
