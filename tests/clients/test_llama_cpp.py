"""A real llama.cpp server, through its own API and through its OpenAI-style routes."""

import math
import os
import re
import shlex
import subprocess

import pytest

import loomwork
from loomwork.clients.connect import connect
from loomwork.clients.discovery import discover
from loomwork.clients.http import Transport, open_session
from loomwork.clients.pool import Patience
from loomwork.clients.requests import Readout, Sampling, Usage
from loomwork.clients.startup import Prober
from tests.support.helpers import MODEL, run, wait_until

SLOTS, CONTEXT = 2, 256
COUNTING, JAPANESE = "1, 2, 3, 4, 5, 6,", "Say: " + "日本語" * 5
QUESTION = [{"role": "user", "content": "Is Paris the capital of France? Answer Yes or No."}]
JUDGE = {"questions": ["Is it good?"], "template": "{response}\n{question} Answer Yes or No."}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    command = os.environ.get("LOOMWORK_TEST_LLAMA_CPP")
    if not command:
        pytest.skip("no real llama.cpp: set LOOMWORK_TEST_LLAMA_CPP (see docs/development.md)")
    flags = f"--host 127.0.0.1 --port 0 --alias {MODEL} -t 1 -np {SLOTS} -c {SLOTS * CONTEXT}"
    log = tmp_path_factory.mktemp("llama_cpp") / "server.log"
    with (
        log.open("wb") as output,
        subprocess.Popen(shlex.split(f"{command} {flags}"), stdout=output, stderr=output) as server,
    ):

        def address():
            text = log.read_text(errors="replace")
            assert server.poll() is None, text
            return re.search(r"listening on (http://[\d.:]+)\s", text)

        try:
            yield wait_until(address)[1]
        finally:
            server.kill()


@pytest.fixture
async def model(url):
    async with open_session() as session:
        yield await connect(None, [Transport(session, url)], Patience(60, 0))


def job(url, search, scorer=None, chat="auto", **generator):
    return {
        "input": {"chat": chat},
        "generator": {"servers": [url], "max_tokens": 6, "step_tokens": 3} | generator,
        "scorer": [JUDGE | (scorer or {})],
        "search": search,
    }


async def test_it_is_recognised_with_its_template_and_logprobs(model, reference):
    from transformers import AutoTokenizer

    assert (model.abilities.dialect, model.context_tokens) == ("llama.cpp", CONTEXT)
    ids = await model.tokenizer.encode_chat(QUESTION)
    expected = AutoTokenizer.from_pretrained(MODEL).apply_chat_template(
        QUESTION, add_generation_prompt=True, return_dict=False
    )
    assert ids == expected
    [samples] = await model.sample([tuple(ids)], Sampling(n=SLOTS, max_tokens=3, temperature=0.7))
    for sample in samples:
        rows = reference(ids + sample.token_ids)[len(ids) - 1 : -1]
        exact = [row[i].item() for row, i in zip(rows, sample.token_ids, strict=True)]
        assert not sample.logprobs or sample.logprobs == pytest.approx(exact, abs=0.1)

    text = await model.tokenizer.decode(ids)
    [reading] = await model.read([text], Readout((), False, (("yes",), ("no",))))
    for word, logprob in zip(("yes", "no"), reading.logprobs, strict=True):
        word_ids = list(await model.tokenizer.word_ids(word))
        assert logprob == pytest.approx(reference(ids)[-1, word_ids].logsumexp(0).item(), abs=0.1)


async def test_usage_counts_every_choice(url):
    async with open_session() as session:
        served = await discover(Transport(session, url), None, None, Prober(url, 60, 0))
        await served.client.sample([(216, 33, 28)], Sampling(SLOTS, 2, temperature=0))
    assert (served.max_in_flight, served.client.usage) == (SLOTS, Usage(2 * SLOTS, 3))


async def test_a_full_context_ends_a_response(url):
    job = {
        "input": {"chat": False},
        "generator": {"servers": [url], "temperature": 0},
        "search": {"strategy": "best_of_n"},
    }
    [record] = await run(job, [" a" * (CONTEXT - 3)])
    assert (record["results"][0]["finish"], record["usage"]["generated_tokens"]) == ("length", 3)


async def test_a_stream_adds_up_to_the_whole_text(model):
    sampling = Sampling(max_tokens=12, temperature=0, stop=("8, 9",))
    pieces = [piece async for piece in model.stream(COUNTING, sampling)]
    assert ("".join(piece.text for piece in pieces), pieces[-1].finish_reason) == (" 7, ", "stop")


async def test_weave_has_more_children_than_slots_and_they_differ(url, tmp_path):
    search = {"budget": 4, "round_budget": 3, "n_expand": 3}
    [record] = await run(job(url, search, temperature=5, top_k=500), ["Tell a story."], tmp_path)
    assert (record["status"], record["nodes"]) == ("ok", 4)
    assert len({node["text"] for node in loomwork.read_tree(tmp_path, 0)["nodes"][1:4]}) == 3
    stored = loomwork.read_status(tmp_path)["job"]
    assert (stored["input"]["chat"], stored["scorer"][0]["method"]) == (True, "top_logprobs")


@pytest.mark.parametrize(
    ("prompt", "settings", "text", "has_logprob"),
    [
        (JAPANESE, {"step_tokens": 2}, "日本語", False),
        (COUNTING, {"stop": ["7, 8"]}, " ", True),
        (COUNTING, {"dialect": "completions"}, " 7, 8,", True),
    ],
    ids=["split characters", "a stop string over two steps", "as text"],
)
async def test_steps_give_the_text_of_one_request(url, prompt, settings, text, has_logprob):
    search, scorer = {"n_expand": 1, "budget": 1}, {"min_coverage": 0, "chat": False}
    [record] = await run(job(url, search, scorer, False, temperature=0, **settings), [prompt])
    [result] = record["results"]
    assert (result["text"], result["logprob"] is not None) == (text, has_logprob)


async def test_its_chat_api_gives_the_score_of_its_own(url):
    search = {"strategy": "best_of_n", "budget": 1}
    [own], [chat] = [
        (await run(job(url, search, temperature=0, dialect=dialect), ["Hi"]))[0]["results"]
        for dialect in ("llama.cpp", "chat")
    ]
    assert chat["text"] == own["text"]
    assert (chat["score"], chat["logprob"]) == pytest.approx(
        (own["score"], own["logprob"]), abs=0.1
    )


async def test_votes_are_counted(url, tmp_path):
    scorer = {"method": "votes", "votes": 3, "vote_tokens": 2, "min_coverage": 0}
    await run(job(url, {"strategy": "best_of_n", "budget": 1}, scorer), ["Hi"], tmp_path)
    node = loomwork.read_tree(tmp_path, 0)["nodes"][1]
    cast = round(3 * node["coverage"]["Is it good?"])
    assert node["score"] in [math.log((yes + 1) / (cast - yes + 1)) for yes in range(cast + 1)]


@pytest.mark.parametrize(
    ("settings", "message"), [({"min_tokens": 2}, "min_tokens is set"), ({"model": "x"}, "not x")]
)
async def test_what_it_would_ignore_is_refused(url, settings, message):
    with pytest.raises(loomwork.JobError, match=message):
        await run(job(url, {}, **settings), ["Hi"])


async def test_it_follows_a_schema(url):
    schema = {"enum": ["qzx", "xzq"]}
    settings = job(url, {"strategy": "best_of_n", "budget": 1}, json_schema=schema, max_tokens=40)
    [record] = await run(settings | {"scorer": []}, ["Hello"])
    assert record["results"][0]["text"].strip() in ('"qzx"', '"xzq"')
