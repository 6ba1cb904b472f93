import asyncio
import itertools
import math
from contextlib import aclosing

import pytest
from aiohttp import web

import loomwork
from loomwork.clients.errors import JobError
from loomwork.terminal.forecast import dry_run
from tests.support.helpers import MODEL, read_lines, run
from tests.support.toy_server import EOS, NO, YES
from tests.support.toy_service import ToyService
from tests.support.toy_tokens import PROMPT, TokenServer, brute_force, random_model, table_model

WIDE = (*range(65, 125), ord(","), EOS)  # more tokens than a first list has


@pytest.fixture
async def toy():
    async with TokenServer().running() as server:
        yield server


async def search(job, prompt=PROMPT, out=None):
    """The paths that were streamed, and the row's record."""
    events = [event async for event in loomwork.stream(job, [{"prompt": prompt}], out)]
    paths = [(e["logprob"], e["text"], e["finish"]) for e in events if e["event"] == "completion"]
    assert events[-1]["status"] == "ok", events[-1]["error"]
    return paths, events[-1]


def likeliest(paths, num_texts):
    """The paths that are not empty, up to the first of the last text."""
    taken, texts = [], set()
    for path in paths:
        if path[1] and len(texts) < num_texts:
            taken.append(path)
            texts.add(path[1])
    return taken


def listed(record):
    return {result["text"]: math.exp(result["logprob"]) for result in record["results"]}


def assert_mass_is_conserved(record):
    details = record["details"]
    mass = details["mass"]
    assert sum(mass.values()) == pytest.approx(1, abs=1e-12)
    assert mass["results"] == pytest.approx(sum(listed(record).values()), abs=1e-12)
    assert details["remaining_mass"] == mass["frontier"] + mass["dropped"]


async def test_an_export_joins_its_prompt_and_a_dry_run_bounds_the_search(toy, tmp_path):
    toy.model = table_model({b"": {ord(" "): 0.6, ord("b"): 0.4}, b" ": {ord("a"): 1.0}})
    job = toy.job({}, results=2)
    bound = (await dry_run(loomwork.load_job(job), [PROMPT], None)).spent["toy"]
    _, record = await search(job, out=tmp_path / "run")
    assert list(listed(record)) == ["a", "b"]
    assert record["usage"]["prompt_tokens"] <= bound.prompt_tokens
    loomwork.export(tmp_path / "run", "sft", tmp_path / "sft.jsonl")
    assert [each["completion"] for each in read_lines(tmp_path / "sft.jsonl")] == [" a", "b"]


@pytest.mark.parametrize("batch", [1, 2, 7, 256])
@pytest.mark.parametrize("seed", range(2))
async def test_the_order_is_that_of_brute_force(toy, seed, batch):
    toy.model = random_model(seed)
    stops = [",", "es", "ob"]  # a token, the middle of one, and across two
    paths, record = await search(toy.job({"stop": stops}, results=30, batch=batch))
    expected = likeliest(brute_force(toy.model, 4, stops), 30)
    assert paths == expected
    totals = {text: sum(math.exp(p[0]) for p in expected if p[1] == text) for _, text, _ in paths}
    assert len(totals) == 30 < len(paths)
    assert listed(record) == pytest.approx(totals, abs=1e-12)
    assert list(listed(record)) == sorted(totals, key=totals.get, reverse=True)
    assert sum(result["details"]["paths"] for result in record["results"]) == len(paths)
    assert (record["details"]["uncertain_from"], record["details"]["ended_by"]) == (None, None)
    assert max(len(body["prompt"]) for body in toy.requests) <= batch
    assert_mass_is_conserved(record)


async def test_ties_fall_alike_at_every_batch_size(toy):
    toy.model = random_model(0, sharpness=0)
    one, many = [(await search(toy.job(results=20, batch=batch)))[0] for batch in (1, 64)]
    assert one == many


async def test_one_at_a_time_it_expands_only_what_could_beat_the_last_result(toy):
    paths, record = await search(toy.job(results=10, batch=1))
    for prompt in toy.expanded():
        tokens = prompt[len(PROMPT) :]
        chances = [toy.model(tokens[:i])[token] for i, token in enumerate(tokens)]
        assert math.log(math.prod(chances)) >= paths[-1][0]
    assert record["nodes"] == toy.expanded().total() == len(toy.expanded())


async def test_exhaustion_with_token_zero_empty_texts_and_split_characters(toy):
    toy.model = table_model(
        {
            b"": {0: 0.4, 0xE6: 0.3, ord(" "): 0.2, EOS: 0.1},
            b"\xe6": {0x97: 1.0},
            b"\xe6\x97": {0xA5: 0.6, 0xA6: 0.4},
            "旦".encode(): {0xE3: 1.0},
            "旦".encode() + b"\xe3": {0x80: 1.0},
            "旦".encode() + b"\xe3\x80": {0x82: 0.75, 0x81: 0.25},
        }
    )
    _, record = await search(toy.job({"stop": ["。"], "max_tokens": 9}, results=9))
    assert listed(record) == pytest.approx({"\0": 0.4, "日": 0.18, "旦": 0.09, "旦、": 0.03})
    assert [result["finish"] for result in record["results"]] == ["eos", "eos", "stop", "eos"]
    details = record["details"]
    assert (details["ended_by"], details["uncertain_from"]) == ("exhausted", None)
    assert (details["remaining_mass"], details["mass"]["empty"]) == (0, pytest.approx(0.3))


async def test_a_longer_list_is_asked_for_where_it_could_matter(toy):
    toy.model, toy.max_logprobs = random_model(1, WIDE, sharpness=0.2), 100
    paths, record = await search(toy.job({"max_tokens": 2}, results=2))
    assert paths == likeliest(brute_force(toy.model, 2, [","]), 2)
    assert toy.expanded()[tuple(PROMPT.encode())] == 2
    assert record["details"]["uncertain_from"] is None
    assert_mass_is_conserved(record)


@pytest.mark.parametrize(
    ("limit", "settings"),
    [
        ("top_k", {"results": 500}),
        ("frontier", {"frontier": 12}),
        ("min_probability", {"min_probability": 0.01}),
        ("budget", {"results": 1500, "budget": 20}),
    ],
)
async def test_a_limit_is_named_and_the_ranks_before_it_are_right(toy, limit, settings):
    toy.model = random_model(2, WIDE, sharpness=2)
    toy.max_logprobs = 20 if limit == "top_k" else 100
    job = toy.job({"max_tokens": 2}, **{"results": 200} | settings)
    paths, record = await search(job)
    details, truth = record["details"], brute_force(toy.model, 2, [","])
    assert details["ended_by"] == details["uncertain_because"] == limit
    assert 1 < details["uncertain_from"] <= len(record["results"]) + 1
    best_missed = next(path for path in truth if path[1] and path not in paths)
    certain = record["results"][: details["uncertain_from"] - 1]
    assert all(result["logprob"] >= best_missed[0] for result in certain)
    assert paths == [path for path in truth if path in paths]
    assert record["nodes"] <= job["search"]["budget"]
    assert_mass_is_conserved(record)


async def test_the_default_limits_reach_the_end_of_a_long_likely_text(toy):
    def model(tokens):
        return {EOS if len(tokens) >= 30 else 97: 0.95} | dict.fromkeys(range(65, 85), 0.0025)

    toy.model = model
    job = toy.job({"max_tokens": 40}) | {"search": {"strategy": "enumerate"}}
    _, record = await search(job)
    assert (list(listed(record)), record["nodes"]) == (["a" * 30], 31)


async def test_what_has_been_seen_fills_the_list_when_the_budget_runs_out(toy):
    table = {b"": {97: 0.6, 98: 0.4}, b"b": {EOS: 1.0}}
    toy.model = lambda tokens: table.get(bytes(tokens), {97: 1.0})
    _, record = await search(toy.job({"max_tokens": 99}, results=2, budget=9))
    assert listed(record) == pytest.approx({"b": 0.4})
    assert (record["details"]["uncertain_from"], record["details"]["ended_by"]) == (1, "budget")
    assert_mass_is_conserved(record)
    [failed] = await run(toy.job({"max_tokens": 99}, budget=1), [PROMPT])
    assert "the limit was budget" in failed["error"]


async def test_a_response_start_alone_is_empty(toy):
    toy.model = table_model({b"A:": {EOS: 0.7, 98: 0.3}})
    _, record = await search(toy.job() | {"input": {"chat": False, "response_start": "A:"}})
    assert listed(record) == pytest.approx({"A:b": 0.3})


async def test_eviction_drops_the_least_likely_and_says_from_which_rank(toy):
    toy.model = table_model(
        {b"": {97: 0.5, 98: 0.3, 99: 0.2}, b"b": {EOS: 0.4, 120: 0.35, 121: 0.25}}
    )
    _, record = await search(toy.job(results=2, frontier=2, batch=1))
    assert listed(record) == pytest.approx({"a": 0.5, "b": 0.12})  # "c" has 0.2
    assert (record["details"]["uncertain_from"], record["details"]["ended_by"]) == (2, None)


async def test_token_texts_are_fetched_in_bulk_and_once_for_a_run(toy):
    await run(toy.job(results=1), [PROMPT])
    for_a_few_nodes, toy.num_detokenized = toy.num_detokenized, 0
    await run(toy.job(results=100), [PROMPT] * 4)
    assert toy.num_detokenized == for_a_few_nodes


async def test_a_result_streams_early_and_a_resume_replays_the_journal(toy, tmp_path):
    job = toy.job(results=40, batch=4)
    whole = await search(job)
    toy.requests.clear()

    async def hang(request, body):
        if toy.expanded().total() > 20:
            has_hung.set()
            await asyncio.Event().wait()

    has_hung, toy.fault, toy.max_delay = asyncio.Event(), hang, 0.002
    async with aclosing(loomwork.stream(job, [{"prompt": PROMPT}], tmp_path)) as events:
        assert (await anext(events))["text"] == whole[0][0][1]
        await has_hung.wait()
    toy.fault = None
    assert await search(job, out=tmp_path) == whole
    repeated = [prompt for prompt, count in toy.expanded().items() if count > 1]
    assert 1 <= len(repeated) <= 4  # the batch that was in flight


async def test_a_judge_on_the_same_server_takes_turns_and_leaves_the_order_alone(toy):
    toy.max_delay = 0.01
    toy.model = lambda tokens: random_model(tokens[:1])(tokens)
    prompts = [PROMPT + letter for letter in "abcdefghijklmnop"]
    plain = await run(toy.job(results=8, batch=2), prompts)
    judged = await run(toy.job(scorer={}, results=8, batch=2), prompts)
    assert [list(listed(each).items()) for each in judged] == [
        list(listed(each).items()) for each in plain
    ]
    assert all(result["scores"] for record in judged for result in record["results"])
    kinds = ["logprob_token_ids" in body for body in toy.requests]
    assert len(list(itertools.groupby(kinds))) > 4
    assert toy.num_mixed == 0


@pytest.mark.parametrize(
    "top",
    [
        {f"token_id:{YES}": -0.001, "token_id:0": -9999.0},
        {f"token_id:{YES}": -0.7},
        {f"token_id:{YES}": -0.1, f"token_id:{NO}": -0.1},
        {"yes": 0.0},
        {},
    ],
    ids=["corrupt", "short", "too likely", "by text", "none"],
)
async def test_a_bad_list_is_asked_for_again(toy, top):
    async def spoil(request, body):
        if toy.expanded().total() == 1 and toy.fault:
            reply, toy.fault = toy.reply(body), None
            reply["choices"][0]["logprobs"]["top_logprobs"] = [top]
            return web.json_response(reply)
        return None

    toy.fault = spoil
    paths, _ = await search(toy.job(results=3))
    assert paths == likeliest(brute_force(toy.model, 4, [","]), 3)
    assert toy.expanded()[tuple(PROMPT.encode())] == 2


async def test_what_cannot_be_enumerated_is_refused_at_the_start(toy):
    with pytest.raises(JobError, match="min_tokens"):
        await search(toy.job({"min_tokens": 1}))
    async with ToyService().running() as service:
        with pytest.raises(JobError, match="needs vLLM or the local process"):
            await search(service.job("enumerate"))
    toy.max_logprobs = 5
    with pytest.raises(JobError, match="too many logprobs"):
        await search(toy.job())
    toy.max_logprobs, toy.honours_allowed = 20, False
    with pytest.raises(JobError, match="allowed_token_ids"):
        await search(toy.job())
    assert not toy.expanded()


async def test_a_real_model_ends_at_its_eos_and_agrees_with_a_forward_pass(server_url, reference):
    from transformers import AutoTokenizer

    question = "Is Paris the capital of France? Answer Yes or No."
    job = {
        "generator": {"servers": [server_url], "max_tokens": 3},
        "scorer": [{"questions": ["Is it polite?"], "min_coverage": 0.0}],
        "search": {"strategy": "enumerate", "results": 6},
    }
    paths, record = await search(job, question)
    assert paths == sorted(paths, key=lambda path: -path[0])
    assert len(record["results"]) == 6
    assert all(result["scores"] and "<|" not in result["text"] for result in record["results"])
    assert sum(record["details"]["mass"].values()) == pytest.approx(1, abs=0.01)
    logprob, text, _ = next(path for path in paths if path[2] == "eos")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    messages = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    tokens = [*tokenizer.encode(text), tokenizer.eos_token_id]
    logprobs = reference(prompt + tokens)[len(prompt) - 1 :]
    assert logprob == pytest.approx(logprobs[range(len(tokens)), tokens].sum().item(), abs=0.3)
