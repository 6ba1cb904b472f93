"""OpenAI-style services without a tokenizer, in the shapes that their documentation gives."""

import asyncio
import itertools
import math
import subprocess

import pytest

import loomwork
from loomwork.clients.errors import BadReply
from loomwork.clients.requests import Readout
from loomwork.clients.top_logprobs import reading_from
from tests.support.helpers import LOOMWORK, run
from tests.support.toy_server import error
from tests.support.toy_service import EXTENSIONS, OPTIONAL, STORY, ToyService


@pytest.fixture
async def service():
    async with ToyService().running() as service:
        yield service


async def result(job, out=None):
    [record] = await run(job, ["Go:"], out)
    assert record["error"] is None
    return record["results"][0]


@pytest.mark.parametrize(
    ("fields", "strict", "logprob", "score"),
    [
        (OPTIONAL, True, -len(STORY), math.log(0.6 / 0.2)),
        (set(), True, None, math.log(5 / 3)),
        (set(), False, None, math.log(5 / 3)),
    ],
    ids=["takes all", "refuses n and logprobs", "ignores them"],
)
async def test_a_chat_api_writes_and_judges_with_defaults(fields, strict, logprob, score):
    async with ToyService(["chat"], fields, strict).running() as service:
        job = service.job(scorer={}) | {"search": {"strategy": "best_of_n", "budget": 1}}
        found = await result(job)
    assert (found["text"], found["finish"], found["logprob"]) == (STORY, "eos", logprob)
    assert found["score"] == pytest.approx(score)


async def test_every_sample_is_asked_for_where_there_is_no_n():
    async with ToyService(["chat"], set()).running() as service:
        [record] = await run(service.job(), ["Go:"])
    asked = [body for body in service.requests if body["messages"][0]["content"] == "Go:"]
    assert record["nodes"] == len(asked) == 3


@pytest.mark.parametrize("base", ["/openai/v1", "/v1beta/openai", "/inference"])
@pytest.mark.parametrize("listing", [None, [{"id": "models/toy"}, {"id": "other"}]])
async def test_base_paths_listings_and_the_newer_length_field(base, listing):
    async with ToyService(["chat"], {"max_completion_tokens"}, base=base).running() as service:
        service.fields.remove("max_tokens")
        service.listing = listing
        found = await result(service.job(model="toy", max_tokens=7))
    assert (found["text"], found["finish"]) == ("one two", "length")


@pytest.mark.parametrize("step_tokens", [1, 3, 30])
@pytest.mark.parametrize(
    ("settings", "text", "finish"),
    [
        ({}, STORY, "eos"),
        ({"max_tokens": 5}, "one t", "length"),
        ({"stop": ["END"]}, "one two ", "stop"),
    ],
)
async def test_weave_on_text_gives_the_text_of_one_request(step_tokens, settings, text, finish):
    async with ToyService(["text"]).running() as service:
        found = await result(service.job("weave", {}, step_tokens=step_tokens, **settings))
    assert (found["text"], found["finish"]) == (text, finish)
    assert found["score"] == pytest.approx(math.log(3))
    assert finish == "stop" or found["logprob"] == -len(text)


async def test_a_stop_string_that_the_api_does_not_take_is_found_anyway():
    async with ToyService(["chat"], {"logprobs", "top_logprobs"}).running() as service:
        found = await result(service.job(stop=["END"]))
    assert (found["text"], found["finish"], found["logprob"]) == ("one two ", "stop", None)


async def test_a_server_like_sglang_steps_on_text_and_judges_by_chat():
    async with ToyService(fields=OPTIONAL | EXTENSIONS, strict=False).running() as service:
        service.listing = {"data": [{"id": "toy", "max_model_len": 90}]}
        service.has_sglangs_tokenizer = True
        job = service.job("weave", {"template": "{prompt}{response}|{question}"}, min_tokens=2)
        [record] = await run(job, ["x" * 230 + "Go:"])
    assert (record["results"][0]["text"], record["results"][0]["truncated"]) == (STORY, True)
    first = next(body for body in service.requests if body.get("prompt", "").endswith("Go:"))
    assert (first["top_k"], first["min_tokens"]) == (50, 2)
    assert service.requests[-1]["messages"][0]["content"].endswith(f"xGo:{STORY}|Good?")
    assert service.requests[-1]["top_k"] == -1


@pytest.mark.parametrize("strict", [True, False], ids=["refused", "ignored"])
@pytest.mark.parametrize("name", sorted(EXTENSIONS))
async def test_a_setting_that_cannot_be_honoured_is_refused(strict, name):
    async with ToyService(strict=strict).running() as service:
        with pytest.raises(loomwork.JobError, match=f"generator.{name} is set"):
            await result(service.job(**{name: 2}))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"strategy": "weave", "scorer": {}, "dialect": "chat"}, "only a chat API.*best_of_n"),
        ({"strategy": "weave", "scorer": {}, "input": {"chat": True}}, "only in a chat API"),
        ({"input": {"response_start": "A"}, "dialect": "chat"}, "response_start is set"),
        ({"input": {"chat": False}, "dialect": "chat"}, "input.chat is false"),
        ({"input": {"chat": True}, "dialect": "completions"}, "no chat API"),
        ({"scorer": {"method": "exact"}}, 'offers is "top_logprobs"'),
        ({"scorer": {"answer_suffix": "A:"}}, "answer_suffix cannot"),
        ({"scorer": {"method": "votes", "alpha": -3}}, "vote_smoothing"),
        ({"scorer": {"yes": ["oui"], "no": ["non"]}}, "only 0.0%"),
        ({"dialect": "vllm"}, "tokenize answered 404"),
        ({"model": "other"}, "serves toy: not other"),
    ],
)
async def test_a_job_that_the_api_cannot_do_is_refused_at_the_start(service, settings, message):
    with pytest.raises(loomwork.JobError, match=message):
        await result(service.job(**settings))
    assert "Go:" not in str(service.requests)


async def test_a_long_listing_is_cut_to_the_nearest_names(service):
    service.listing = {"data": [{"id": f"model-{i}"} for i in range(300)] + [{"id": "toy"}]}
    with pytest.raises(loomwork.JobError, match=r"serves toy, .* and 293 more: not tox"):
        await result(service.job(model="tox"))


async def test_replicas_must_be_of_one_dialect(service, toy):
    with pytest.raises(loomwork.JobError, match="one dialect"):
        await result(service.job(servers=[service.url, toy.url]))


async def test_filtered_samples_are_dropped_and_a_row_with_none_left_fails_alone(service):
    every_other = itertools.cycle([False, True])
    service.finish = lambda prompt, finish: (
        "content_filter" if prompt == "bad" or (prompt == "Go:" and next(every_other)) else finish
    )
    good, bad = await run(service.job(), ["Go:", "bad"])
    assert (good["status"], good["nodes"], bad["status"]) == ("ok", 2, "failed")
    assert "content filter" in bad["error"]


async def test_a_resumed_run_keeps_its_kind_of_judge(service, tmp_path):
    service.fields -= {"logprobs"}
    job = service.job(scorer={"vote_smoothing": 0.5}) | {
        "search": {"strategy": "best_of_n", "budget": 1}
    }
    await result(job, tmp_path)
    service.fields |= {"logprobs"}
    records = await run(job, ["Go:", "Go:"], tmp_path)
    assert [r["results"][0]["score"] for r in records] == pytest.approx([math.log(4.5 / 2.5)] * 2)
    stored = loomwork.read_status(tmp_path)["job"]
    assert (stored["scorer"][0]["method"], stored["generator"]["top_k"]) == ("votes", 0)


@pytest.mark.parametrize(
    ("top", "yes", "no"),
    [
        ([("yes", 0.3), ("yes", 0.2), (" NO", 0.1), ("yesterday", 0.3)], 0.5, 0.1),
        ([("Yes", 0.5), ("now", 0.1)], 0.5, 0.1),
        ([("Yes", 0.7), ("not", 0.28)], 0.7, 0.02),
        ([("Yes", 1.0)], 1.0, 1e-9),
    ],
    ids=["equal texts", "smallest listed", "unlisted mass", "floor"],
)
def test_an_unlisted_answer_gets_a_finite_bound(top, yes, no):
    listed = [(token, math.log(chance)) for token, chance in top]
    reading = reading_from("", listed, Readout((), answers=(("yes",), ("no",))), 1)
    assert reading.logprobs == pytest.approx([math.log(yes), math.log(no)])
    assert reading.coverage == pytest.approx(yes + (no if " NO" in dict(top) else 0))


async def test_loomwork_chat_streams_and_remembers(service):
    command = [LOOMWORK, "chat", "--server", service.url]
    done = await asyncio.to_thread(
        subprocess.run, command, input="a\nb\n", capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, f"{STORY}\n" * 2)
    assert [turn["content"] for turn in service.requests[-1]["messages"]] == ["a", STORY, "b"]


def test_minus_9999_may_pad_a_whole_list_but_not_stand_for_missing_mass():
    readout = Readout((), answers=(("yes",), ("no",)))
    padded = reading_from("", [("yes", 0.0), ("no", -9999.0)], readout, 1)
    assert padded.logprobs == pytest.approx([0, math.log(1e-9)])
    with pytest.raises(BadReply, match="entries missing"):
        reading_from("", [("yes", math.log(0.5)), ("no", -9999.0)], readout, 1)


async def test_a_list_that_has_lost_the_drawn_token_is_no_score(service):
    service.top, service.drawn = [("Yes", 0.001), ("No", 0.09)], 0.9
    with pytest.raises(loomwork.JobError, match=r"spelt alike.*votes"):
        await result(service.job(scorer={}))


async def test_a_completions_route_that_applies_a_template_is_not_stepped_on(service):
    service.usage = {"prompt_tokens": 11}
    with pytest.raises(loomwork.JobError, match="only a chat API"):
        await result(service.job("weave", {}))


async def test_no_more_choices_are_asked_for_than_a_server_takes(service):
    service.max_choices = 5
    job = service.job() | {"search": {"strategy": "best_of_n", "budget": 9}}
    [record] = await run(job, ["Go:"])
    assert record["nodes"] == 9
    assert sorted(body.get("n", 1) for body in service.requests[-3:]) == [1, 4, 4]


async def test_thinking_that_only_the_total_counts_is_spent_too(service, tmp_path):
    service.usage = {"prompt_tokens": 2, "completion_tokens": 1, "total_tokens": 1002}
    await result(service.job(), tmp_path)
    spent = loomwork.read_status(tmp_path)["models"]["toy"]
    assert spent["generated_tokens"] == 500 * spent["prompt_tokens"] > 0


async def test_an_answer_that_never_began_is_no_result(service):
    service.finish = lambda prompt, finish: "length"
    [record] = await run(service.job(), [f"Go:{STORY}"])
    assert "had not begun its answer" in record["error"]


@pytest.mark.parametrize("route", ["/tokenize", "/v1/chat/completions"])
async def test_a_server_error_at_the_start_does_not_settle_the_run_for_less(service, route):
    service.listing = {"data": [{"id": "toy", "max_model_len": 90}]}
    service.gate = lambda request: error(500, "oops") if request.path == route else None
    with pytest.raises(loomwork.JobError, match="oops"):
        await result(service.job())


async def test_a_model_has_the_context_of_its_parent_and_of_no_other(service):
    service.listing = {"data": [{"id": "toy"}, {"id": "small", "max_model_len": 5}]}
    assert (await result(service.job(model="toy")))["text"] == STORY
    service.listing["data"][0]["parent"] = "small"
    assert (await result(service.job(model="toy")))["finish"] == "length"


@pytest.mark.parametrize(("num_refusals", "status"), [(3, "ok"), (4, "failed")])
async def test_a_lone_sample_survives_a_few_refusals(service, num_refusals, status):
    refusals = iter(["content_filter"] * num_refusals)
    service.finish = lambda prompt, end: next(refusals, end) if prompt == "Go:one" else end
    job = service.job("weave", {}, input={"chat": False})
    job["search"]["n_expand"] = 1
    [record] = await run(job, ["Go:"])
    assert record["status"] == status
