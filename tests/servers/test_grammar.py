"""A model with random weights writes noise, so whatever fits a schema is the mask's doing."""

import asyncio
import json
import math
import re
import threading
from contextlib import contextmanager
from dataclasses import replace

import jsonschema_rs
import msgspec
import openai
import pytest
import torch
from llguidance import LLParserLimits
from transformers import AutoModelForSeq2SeqLM

from loomwork.clients.errors import RequestRejected
from loomwork.clients.wire import CompletionRequest
from loomwork.orchestrator.settings.models import LoadSettings
from loomwork.servers.engine import grammar
from loomwork.servers.engine.assembly import model_engine
from loomwork.servers.engine.hardware import detect
from loomwork.servers.engine.loading import load
from loomwork.servers.engine.loop import EngineLoop, wait_for_grammars
from loomwork.servers.engine.sampler import pick_tokens
from loomwork.servers.routes import completions
from tests.support.engines import check_picks, finish, load_one, plain_forward
from tests.support.helpers import MODEL
from tests.support.tiny_models import save_tiny

PET = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 4},
        "kind": {"enum": ["cat", "a dog", "żółw", "</s>"]},
        "legs": {"$ref": "#/$defs/few"},
    },
    "required": ["name", "kind", "legs"],
    "additionalProperties": False,
    "$defs": {"few": {"type": "integer", "minimum": 0, "maximum": 120}},
}
FLAGS = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 4}
# The tokenizer's own, a letter, and one in the padding beyond the tokenizer's 287 tokens.
EOS = [2, 285, 299]


def begin(engine, schema, **fields):
    body = {"prompt": "a", "max_tokens": 200, "seed": 0, "logprobs": 2}
    if schema is not None:
        body["structured_outputs"] = {"json": schema}
    return completions.begin(msgspec.convert(body | fields, CompletionRequest), engine).sequences


def check_fit(sequences, schema):
    for sequence in sequences:
        assert (sequence.error, sequence.finish_reason) == (None, "stop")
        jsonschema_rs.validate(schema, json.loads(sequence.text.text))


def save(folder, architecture):
    model = save_tiny(folder, architecture)
    model.generation_config.eos_token_id = EOS
    model.generation_config.save_pretrained(folder)
    return model


@contextmanager
def running(engine):
    loop = EngineLoop([engine])
    thread = threading.Thread(target=loop.run)
    thread.start()
    try:
        yield loop
    finally:
        loop.stop()
        thread.join()


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    save(folder, "llama")
    return load_one(folder)


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_a_mixed_batch_fits_its_schemas_and_logprobs_stay_raw(tmp_path, architecture):
    reference = plain_forward(save(tmp_path, architecture))
    engine = load_one(tmp_path)
    ways = [{"n": 12, "temperature": 5}, {"temperature": 0}, {"n": 2, "top_k": 40}]
    ways += [{"n": 2, "top_p": 0.5}, {"n": 2, "repetition_penalty": 1.5}]
    pets = [each for way in ways for each in begin(engine, PET, **way)]
    flags = [each for way in ways for each in begin(engine, json.dumps(FLAGS), **way)]
    free = begin(engine, None, n=3, max_tokens=20, temperature=5)
    finish(engine, pets + free + flags)
    check_fit(pets, PET)
    check_fit(flags, FLAGS)
    assert {each.output[-1] for each in pets + flags} == set(EOS)
    kinds = {json.loads(each.text.text)["kind"] for each in pets}
    assert kinds == set(PET["properties"]["kind"]["enum"])
    alone = finish(engine, begin(engine, None, n=3, max_tokens=20, temperature=5))
    assert [each.output for each in free] == [each.output for each in alone]
    # Alone in its step, a request has its mask written over the step's own logits.
    for each in pets + flags + finish(engine, begin(engine, PET, n=2)):
        rows = reference(each.tokens)[len(each.prompt) - 1 : -1]
        check_picks(each.picks, rows)
        tops = [max(pick.others.values()) for pick in each.picks]
        assert tops == pytest.approx(rows.amax(-1).tolist(), abs=1e-3)


def test_a_sequence_keeps_its_place_when_it_is_preempted_or_a_step_is_repeated(tmp_path):
    save(tmp_path, "llama")
    model = load(str(tmp_path), LoadSettings(dtype="float32"), detect())
    engine = model_engine(model, replace(detect(), num_lanes=2), lambda _: 600 * 256)
    schema, decide, calls = FLAGS | {"minItems": 55, "maxItems": 55}, engine._decide, []

    def decide_and_sometimes_fail(*arguments):
        calls.append(decide(*arguments))
        if len(calls) % 50 == 0:
            raise MemoryError
        return calls[-1]

    engine._decide = decide_and_sometimes_fail
    check_fit(finish(engine, begin(engine, schema, n=2, max_tokens=450)), schema)
    assert engine.backend.load.num_prompt_tokens > 256  # one was admitted a second time


def test_a_model_that_loves_white_space_cannot_run_on_in_it(engine):
    loosened = FLAGS | {"x-guidance": {"whitespace_flexible": True, "whitespace_pattern": r"\s+"}}
    [sequence] = begin(engine, loosened, temperature=0)
    logits = torch.zeros(1, 300)
    logits[0, engine.tokenizer.convert_tokens_to_ids(["<0x09>", "<0x0A>", "<0x20>", "\u2581"])] = 50
    while not sequence.is_over:
        sequence.take(*pick_tokens(logits.clone(), [0], [sequence], EOS))
    assert re.fullmatch(r"\[\w+(, \w+)+\]", sequence.text.text)


def test_a_model_that_allows_nothing_that_fits_gives_an_error(engine):
    for temperature in (0, 1):
        [sequence] = begin(engine, FLAGS, temperature=temperature)
        logits = torch.full((1, 300), -math.inf).index_fill(1, torch.tensor(EOS), 0)
        sequence.take(*pick_tokens(logits, [0], [sequence], EOS))
        assert "cannot go on within the JSON schema" in sequence.error


def test_a_matcher_that_gives_up_ends_only_its_own_sequence(engine, monkeypatch):
    good = begin(engine, FLAGS, n=2)
    good[0].guide.grammar.result()
    monkeypatch.setattr(grammar, "_LIMITS", LLParserLimits(max_lexer_states=30))
    [bad] = begin(engine, {"type": "string", "pattern": "^[ab]{100}$"})
    finish(engine, [bad, *good])
    assert bad.picks
    assert "cannot go on within the JSON schema" in bad.error
    check_fit(good, FLAGS)


async def test_a_slow_compilation_is_shared_and_holds_up_no_other_request(engine, monkeypatch):
    slow, to_lark, go_on = FLAGS | {"title": "slow"}, grammar._to_lark, threading.Event()

    def held_up(schema, vocabulary):
        assert schema != slow or go_on.wait(60)
        return to_lark(schema, vocabulary)

    monkeypatch.setattr(grammar, "_to_lark", held_up)
    leaving, staying, quick = begin(engine, slow), begin(engine, slow), begin(engine, PET)
    assert leaving[0].guide.grammar is staying[0].guide.grammar
    with running(engine) as loop:
        tasks = [asyncio.create_task(loop.complete(engine, each)) for each in (leaving, staying)]
        await loop.complete(engine, quick)
        tasks[0].cancel()
        go_on.set()
        await tasks[1]
    check_fit(quick, PET)
    check_fit(staying, slow)


def chain(length):
    links = {f"d{i}": {"items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {}}}


@pytest.mark.parametrize(
    ("schema", "fields", "cause"),
    [
        ("{", {}, "truncated"),
        ("[]", {}, "Expected `object`"),
        ("[" * 10**5, {}, "Expected `object`"),
        ({"type": "text"}, {}, "Invalid type: text"),
        ({"uniqueItems": True, "x-guidance": {"lenient": True}}, {}, "uniqueItems"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, {}, "Unsatisfiable"),
        ({"$ref": "#"}, {}, "no text fits it"),
        (chain(10_000), {}, r"too many different \$ref"),
        ({"required": list(map(str, range(40_000)))}, {}, "more than 5000 properties"),
        ({"const": "a" * 2**20}, {}, "bytes at most"),
        (FLAGS, {"min_tokens": 1}, "min_tokens"),
        (FLAGS, {"allowed_token_ids": [5]}, "allowed_token_ids"),
        (FLAGS, {"response_format": {"type": "json_object"}}, "either"),
        (None, {"response_format": {"type": "json_schema"}}, "needs json_schema"),
        (None, {"structured_outputs": {}}, "needs json"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
async def test_what_cannot_work_is_refused_with_its_cause(engine, schema, fields, cause):
    with pytest.raises(RequestRejected, match=cause):
        await wait_for_grammars(begin(engine, schema, **fields))


async def test_the_longest_chain_of_references_that_is_let_through_compiles(engine):
    await wait_for_grammars(begin(engine, chain(249)))


async def test_a_reference_is_never_fetched(engine, tmp_path):
    (tmp_path / "flags.json").write_text(json.dumps(FLAGS))
    visits = []
    async with await asyncio.start_server(lambda *both: visits.append(both), "127.0.0.1") as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/flags.json"
        for target in (url, (tmp_path / "flags.json").as_uri()):
            with pytest.raises(RequestRejected, match="does not fetch"):
                await wait_for_grammars(begin(engine, {"$ref": target}))
    assert not visits


def test_an_encoder_decoder_is_refused(tmp_path):
    save_tiny(tmp_path, "t5", head=AutoModelForSeq2SeqLM)
    with pytest.raises(RequestRejected, match="encoder-decoder"):
        begin(load_one(tmp_path), FLAGS)


def test_the_official_client_gets_json_from_a_real_model(local_url):
    client = openai.OpenAI(base_url=f"{local_url}/v1", api_key="none")
    question = [{"role": "user", "content": "Describe a pet in JSON."}]
    request = {"model": MODEL, "messages": question, "temperature": 0, "max_tokens": 40}

    def asking_for(schema):
        form = {"type": "json_schema", "json_schema": {"name": "pet", "schema": schema}}
        return request | {"response_format": form}

    chunks = client.chat.completions.create(**asking_for(PET), stream=True)
    text = "".join(chunk.choices[0].delta.content for chunk in chunks)
    jsonschema_rs.validate(PET, json.loads(text))
    begun = client.chat.completions.create(
        **request | {"max_tokens": 3}, response_format={"type": "json_object"}
    )
    assert begun.choices[0].message.content.startswith("{")
    with pytest.raises(openai.BadRequestError, match="Invalid type: pet"):
        client.chat.completions.create(**asking_for({"type": "pet"}))
    with pytest.raises(openai.BadRequestError, match="Invalid type: pet"):
        list(client.chat.completions.create(**asking_for({"type": "pet"}), stream=True))
