import asyncio
import threading
from functools import partial

import pytest

from loomwork import JobError
from loomwork.orchestrator.fingerprint import fingerprint
from tests.support.helpers import run


def count(letter, prompt, response, row):
    return response.count(letter)


class Counting:
    def __init__(self, letter):
        self.letter, self.calls, self.lock = letter, 0, threading.Lock()  # which cannot be copied

    async def __call__(self, prompt, response, row):
        self.calls += 1
        row.clear()
        return response.count(self.letter)


def closure(letter):
    return lambda prompt, response, row: response.count(letter)


@pytest.mark.parametrize(
    ("make", "name"),
    [(closure, "lambda"), (Counting, "Counting"), (lambda each: partial(count, each), "count")],
)
async def test_a_function_steers_and_its_run_resumes_only_with_the_same(toy, tmp_path, make, name):
    function = make("d")
    [record] = await run(toy.job(scorer=function), ["P"], tmp_path)
    [result] = record["results"]
    assert result["scores"] == {name: result["text"].count("d")}
    assert record["input"] == {"prompt": "P"}
    assert (await run(toy.job(scorer=[function]), ["P", "Q"], tmp_path))[1]["status"] == "ok"
    with pytest.raises(JobError, match=r"scorer\.0 has changed") as refusal:
        await run(toy.job(scorer=make("c")), ["P", "Q", "R"], tmp_path)
    scorer = {"function": make("c"), "source_hash": str(refusal.value).split("'")[1]}
    assert len(await run(toy.job(scorer=[scorer]), ["P", "Q", "R"], tmp_path)) == 3


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_bad_call_fails_its_row_alone(toy, is_async):
    release = threading.Event()

    def plain(prompt, response, row):
        if prompt == "hangs":
            release.wait()
        if error := {"stops": StopIteration, "cancels": asyncio.CancelledError}.get(prompt):
            raise error
        return {"text": "1", "fine": 1, "hangs": 1}[prompt]

    async def waiting(prompt, response, row):
        return await asyncio.Future() if prompt == "hangs" else plain(prompt, response, row)

    scorer = {"function": waiting if is_async else plain, "timeout_seconds": 0.5}
    try:
        records = await run(
            toy.job(scorer=[scorer]), ["hangs", "raises", "text", "stops", "cancels", "fine"]
        )
    finally:
        release.set()
    reasons = "took longer than timeout_seconds", "raised KeyError", "not a finite number"
    reasons += "StopIteration", "CancelledError"
    assert all(reason in record["error"] for reason, record in zip(reasons, records, strict=False))
    assert records[-1]["status"] == "ok"


SOURCE = """
import functools, re
PATTERN, calls = re.compile("a"), 0

def scaled(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        return 2 * function(*arguments)
    return wrapper

def count_call():
    global calls
    calls += 1

class Scorer:
    BONUS = 3

    @scaled
    def __call__(self, response):
        count_call()
        return self.found(response) + self.BONUS + 0 * calls

    def found(self, response):
        return len(PATTERN.findall(response)) + 4
"""


@pytest.mark.parametrize("edit", [('"a"', '"b"'), ("2 *", "5 *"), ("= 3", "= 5"), ("+ 4", "+ 5")])
def test_a_fingerprint_follows_what_a_function_uses_and_not_its_state(edit):
    def load(source):
        exec(source, names := {"__name__": "mine"})
        return names["Scorer"]()

    (used := load(SOURCE))("a")
    assert (
        fingerprint(used) == fingerprint(load(SOURCE)) != fingerprint(load(SOURCE.replace(*edit)))
    )


async def test_a_wrong_signature_is_refused_at_the_start(toy):
    with pytest.raises(JobError, match=r"must take \(prompt, response, row\)"):
        await run(toy.job(scorer=lambda response: 1), ["P"])
