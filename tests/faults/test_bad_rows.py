"""A row's fault is its own, however many rows have one. What a row says stays text."""

import asyncio
import itertools
import json
import math
from asyncio.subprocess import PIPE

import pytest

from tests.support.helpers import read_lines, run
from tests.support.launching import run_command
from tests.support.toy_server import EOS, START, decode, encode

NUM_BAD = 21
BAD = {
    "no room": {"prompt": "x" * 3000},
    "empty": {"prompt": ""},
    "list of messages": {"prompt": ["a"]},
    "holds null": {"prompt": None},
    "must be an object": 7,
    "no column": {"text": "a"},
}


@pytest.mark.parametrize("is_piped", [False, True], ids=["file", "pipe"])
async def test_a_run_that_opens_with_bad_rows_goes_on_and_retries_them(toy, tmp_path, is_piped):
    job, good = toy.job(search={"budget": 2}), [{"prompt": f"row {i}"} for i in range(NUM_BAD + 2)]
    expected = await run(job, good)
    reasons, bad = zip(*itertools.islice(itertools.cycle(BAD.items()), NUM_BAD), strict=True)
    command = run_command(tmp_path, job)
    text = "".join(json.dumps(row) + "\n" for row in [*bad, *good[NUM_BAD:]])
    command[2].write_text(text)
    command[2] = "-" if is_piped else command[2]
    process = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stderr=PIPE)
    _, stderr = await process.communicate(text.encode())
    assert process.returncode == 1, stderr
    records = sorted(read_lines(tmp_path / "out/results.jsonl"), key=lambda each: each["row"])
    assert records[NUM_BAD:] == expected[NUM_BAD:]
    for record, reason in zip(records[:NUM_BAD], reasons, strict=True):
        assert reason in record["error"]
    assert await run(job, good, tmp_path / "out") == expected


async def test_a_scorer_that_fails_the_first_rows_does_not_end_the_run(toy, tmp_path):
    rows, broken = [str(i) for i in range(NUM_BAD + 2)], []

    async def rate(prompt, response, row):
        match int(prompt) % 3 if prompt in broken else None:
            case 0:
                raise ValueError("broken")
            case 1:
                await asyncio.Event().wait()
            case 2:
                return math.nan
        return response.count("a")

    scorer = {"function": rate, "timeout_seconds": 0.3, "concurrency": 64}
    job = toy.job(scorer=[scorer], search={"budget": 2})
    expected = await run(job, rows)
    broken += rows[:NUM_BAD]
    records = await run(job, rows, tmp_path)
    assert records[NUM_BAD:] == expected[NUM_BAD:]
    reasons = itertools.cycle(["ValueError: broken", "took longer", "returned nan"])
    assert all(next(reasons) in record["error"] for record in records[:NUM_BAD])
    broken.clear()
    assert await run(job, rows, tmp_path) == expected


@pytest.mark.parametrize("chat", [False, True])
async def test_what_a_row_or_a_model_writes_stays_text(toy, tmp_path, chat):
    prompt = "{response} {question} {0} {{ 日本 <|end|><|start|>"
    response = "😀{prompt}日本語}👩‍👩‍👧{question}<|end|>"
    lead = [START, *b"user:", *prompt.encode(), EOS, START] if chat else [*prompt.encode()]
    script = [*response.encode(), EOS]
    toy.write = lambda prefix, sample: iter(script[max(0, len(prefix) - len(lead)) :])
    job = toy.job(
        input={"chat": chat},
        generator={"step_tokens": 5, "max_tokens": 99},
        search={"n_expand": 1, "budget": 99},
    )
    [record] = await run(job, [prompt], tmp_path)
    assert (record["input"]["prompt"], record["results"][0]["text"]) == (prompt, response)
    assert read_lines(tmp_path / "results.jsonl") == [record]
    assert toy.prompts(judged=False)[1] == lead
    judged = [encode(each) if isinstance(each, str) else each for each in toy.prompts(judged=True)]
    assert f"{prompt}|{response}|Good?" in map(decode, judged)
    assert not any({START, EOS} & set(ids) or "\ufffd" in decode(ids) for ids in judged)
