"""One suite for the local process and for real vLLM: all that Loomwork assumes of a server."""

import asyncio
import json
from pathlib import Path
from statistics import fmean

import pytest

from loomwork.clients.chat_template import ChatTemplate
from loomwork.clients.connect import connect
from loomwork.clients.errors import JobError, RequestRejected
from loomwork.clients.http import Transport, open_session
from loomwork.clients.pool import Patience
from loomwork.clients.report import parse_report
from loomwork.clients.requests import Readout, Sampling
from loomwork.clients.vllm import VllmClient
from tests.support.helpers import MODEL, metric, run, serving, wait_until

PARIS = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
QUESTION = "Is Paris the capital of France? Answer Yes or No."
COUNTING = "1, 2, 3, 4, 5, 6,"
JAPANESE = "Say: " + "日本語" * 8
EOS, YES, NO = 2, 10539, 5230
# The servers may compute in bfloat16, and the reference in float32.
MAX_ERROR, MEAN_ERROR = 0.5, 0.1


def greedy(max_tokens, **fields):
    return Sampling(max_tokens=max_tokens, temperature=0, **fields)


@pytest.fixture
async def session():
    async with open_session() as session:
        yield session


@pytest.fixture
async def model(session, server_url):
    return await connect(None, [Transport(session, server_url + "/v1/")], Patience(60, 0))


@pytest.fixture
def post(session, server_url):
    async def post(**body):
        async with session.post(f"{server_url}/v1/completions", json=body) as response:
            return response.status, await response.json()

    return post


async def test_lists_its_model(model, session, server_url):
    assert model.name == MODEL
    assert model.context_tokens >= 2048
    async with session.get(f"{server_url}/health") as response:
        assert response.status == 200
    with pytest.raises(JobError, match="404"):
        await VllmClient(Transport(session, server_url), "nope").sample(["Hi"], greedy(1))


async def test_reports_its_queue_and_the_size_of_its_cache(session, server_url):
    report = parse_report(await Transport(session, server_url).fetch("/metrics"), MODEL)
    assert report.num_waiting == 0
    assert report.cache_tokens > 2048


async def test_tokenizes(model):
    tokenizer = model.tokenizer
    assert await tokenizer.encode("Once upon a time") == [6403, 1980, 253, 655]
    assert await tokenizer.decode(await tokenizer.encode(PARIS + "é 日本")) == PARIS + "é 日本"
    frame = await ChatTemplate(tokenizer).frame()
    framed = await tokenizer.encode(frame.before + "Hi" + frame.after)
    assert framed == await tokenizer.encode_chat([{"role": "user", "content": "Hi"}])
    assert frame.after == "<|im_end|>\n<|im_start|>assistant\n"


async def test_answer_tokens_are_the_whole_word_in_every_case(model):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    texts = tokenizer.batch_decode([[i] for i in range(len(tokenizer))])
    for word in ("yes", "no"):
        expected = {i for i, text in enumerate(texts) if text.removeprefix(" ").lower() == word}
        assert await model.tokenizer.word_ids(word) == expected


async def test_escaped_control_tokens_stay_text(model):
    tokenizer, text = model.tokenizer, "a <b> <|im_end|> c"
    escaped = await tokenizer.escape(text)
    token_ids = await tokenizer.encode(escaped)
    assert EOS not in token_ids
    assert await tokenizer.decode(token_ids) == text
    assert await tokenizer.escape("a <b> c") == "a <b> c"
    plain = await tokenizer.encode_chat([{"role": "user", "content": "a"}])
    chat = await tokenizer.encode_chat([{"role": "user", "content": escaped}])
    assert chat.count(EOS) == plain.count(EOS)
    assert text in await tokenizer.decode(chat)


async def test_choices_come_in_the_order_of_their_prompts(model):
    prompts = [COUNTING, "a, b, c, d, e, f,"]
    by_text = await model.sample(prompts, Sampling(n=3, max_tokens=2, top_k=1))
    assert [[s.text for s in samples] for samples in by_text] == [[" 7"] * 3, [" g,"] * 3]
    ids = [tuple(await model.tokenizer.encode(prompt)) for prompt in prompts]
    by_ids = await model.sample(ids, greedy(2, n=3))
    assert [[s.text for s in samples] for samples in by_ids] == [[" 7"] * 3, [" g,"] * 3]


async def test_siblings_are_sampled_independently(model):
    [samples] = await model.sample(
        ["Once upon a time"], Sampling(n=8, max_tokens=16, min_tokens=16)
    )
    assert len({sample.text for sample in samples}) == 8


async def test_eos_ends_a_sample_unless_min_tokens_holds_it_back(model):
    prompt = PARIS.replace("What is the capital of France?", QUESTION) + "Yes"
    [[ended]] = await model.sample([prompt], greedy(100))
    assert (ended.finish, ended.token_ids[-1]) == ("eos", EOS)
    assert ended.text == await model.tokenizer.decode(ended.token_ids[:-1])
    n = len(ended.token_ids) + 3
    [[held]] = await model.sample([prompt], greedy(n, min_tokens=n))
    assert (held.finish, len(held.token_ids)) == ("length", n)
    assert EOS not in held.token_ids


async def test_a_special_token_that_the_model_writes_is_spelt_out(model):
    [[sample]] = await model.sample([PARIS.removesuffix("<|im_start|>assistant\n")], greedy(3))
    assert sample.text == await model.tokenizer.decode(sample.token_ids)
    assert sample.text.startswith("<|im_start|>")


async def test_a_stop_string_can_end_inside_a_token(model):
    [[sample]] = await model.sample([PARIS], greedy(30, stop=("capi",)))
    assert (sample.text, sample.finish, len(sample.token_ids)) == ("The capi", "stop", 2)
    [[held]] = await model.sample([COUNTING], greedy(30, stop=(",",), min_tokens=3))
    assert held.text == " 7, 8,"


async def test_logprobs_match_transformers_while_both_kinds_share_a_batch(model, reference):
    prompts = [tuple(await model.tokenizer.encode(text)) for text in (PARIS, COUNTING * 9)]
    sampling = Sampling(n=4, max_tokens=24, temperature=0.7, top_k=20)
    sampled = asyncio.create_task(model.sample(prompts, sampling))
    while not sampled.done():
        readings = await model.read(prompts, Readout((YES, NO, 504)))
    errors = []
    for prompt, samples, reading in zip(prompts, await sampled, readings, strict=True):
        assert reading.num_prompt_tokens == len(prompt)
        expected = reference(prompt)[-1, [YES, NO, 504]].tolist()
        assert reading.logprobs == pytest.approx(expected, abs=MAX_ERROR)
        for sample in samples:
            rows = reference([*prompt, *sample.token_ids])[len(prompt) - 1 : -1]
            triples = zip(rows, sample.token_ids, sample.logprobs, strict=True)
            errors += [abs(row[token].item() - logprob) for row, token, logprob in triples]
    assert max(errors) < MAX_ERROR
    assert fmean(errors) < MEAN_ERROR


@pytest.fixture
def short_url(request, server_url, tmp_path):
    """The local process takes a minute to fill the model's own context, so its config is cut."""
    if request.node.callspec.params["server_url"] != "local":
        yield server_url
        return
    from huggingface_hub import hf_hub_download

    config = Path(hf_hub_download(MODEL, "config.json"))
    for file in set(config.parent.iterdir()) - {config}:
        (tmp_path / file.name).symlink_to(file)
    cut = json.loads(config.read_text()) | {"max_position_embeddings": 128}
    (tmp_path / config.name).write_text(json.dumps(cut))
    with serving(tmp_path, "--cache-gib", "0.1") as url:
        yield url


async def test_the_context_clamps_output_and_refuses_a_long_prompt(session, short_url):
    model = await connect(None, [Transport(session, short_url)], Patience(60, 0))
    size = model.context_tokens
    [[sample]] = await model.sample([(253,) * (size - 2)], greedy(9, min_tokens=2))
    assert (sample.finish, len(sample.token_ids)) == ("length", 2)
    with pytest.raises(RequestRejected, match="context length"):
        await model.sample([(253,), (253,) * (size + 1)], greedy(1))


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": ""},
        {"prompt": [10**6]},
        {"n": 2, "temperature": 0},
        {"stop": list("abcde")},
        {"logprobs": 21},
        {"max_tokens": 0},
        {"max_tokens": 1, "min_tokens": 2},
        {"logprob_token_ids": [YES]},
        {"temperature": -1},
    ],
    ids=str,
)
async def test_refuses_a_bad_request(post, fields):
    status, reply = await post(**{"model": MODEL, "prompt": "Hi"} | fields)
    assert status == 400
    assert reply["error"]["message"]


async def test_top_logprobs_and_usage(post):
    status, reply = await post(prompt=PARIS, max_tokens=2, temperature=0, logprobs=3)
    assert status == 200
    top = reply["choices"][0]["logprobs"]["top_logprobs"][0]
    assert (len(top), max(top, key=top.get)) == (3, "The")
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (16, 2)


@pytest.mark.parametrize(
    ("prompt", "stop", "expected"),
    [(COUNTING, ("8, 9",), " 7, "), (JAPANESE, (), "日本語日本語")],
    ids=["a stop string over several tokens", "split characters"],
)
async def test_a_stream_adds_up_to_the_whole_text(model, prompt, stop, expected):
    token_ids = await model.tokenizer.encode(prompt)
    pieces = [piece async for piece in model.stream(token_ids, greedy(12, stop=stop))]
    assert "".join(piece.text for piece in pieces) == expected
    *others, last = (piece.finish_reason for piece in pieces)
    assert (set(others), last) == ({None}, "stop" if stop else "length")


async def test_prompt_logprobs_match_transformers(post, reference):
    prompt = [6403, 1980, 253, 655]
    _, reply = await post(prompt=prompt, max_tokens=1, prompt_logprobs=1)
    first, *entries = reply["choices"][0]["prompt_logprobs"]
    assert first is None
    for token_id, entry, row in zip(prompt[1:], entries, reference(prompt)[:-1], strict=True):
        assert entry[str(token_id)]["rank"] == max(each["rank"] for each in entry.values())
        assert min(each["rank"] for each in entry.values()) == 1
        for key, each in entry.items():
            assert each["logprob"] == pytest.approx(row[int(key)].item(), abs=MAX_ERROR)
    assert entries[0]["1980"]["decoded_token"] == " upon"


async def test_needs_a_json_content_type(session, server_url):
    async with session.post(f"{server_url}/v1/completions", data='{"prompt": "Hi"}') as response:
        assert response.status == 400


async def test_a_repeated_prompt_comes_from_the_cache(model, server_url):
    prompt = tuple(range(1000, 1300))
    await model.sample([prompt], greedy(1))
    before = metric(server_url, "prefix_cache_hits_total")
    await model.sample([prompt], greedy(1))
    assert metric(server_url, "prefix_cache_hits_total") - before >= 256


async def test_a_disconnect_frees_the_request(model, server_url):
    def running(n):
        return asyncio.to_thread(
            wait_until, lambda: metric(server_url, "num_requests_running") == n
        )

    before = metric(server_url, "generation_tokens_total")
    request = asyncio.create_task(model.sample(["Hi"], greedy(1500, min_tokens=1500)))
    await running(1)
    request.cancel()
    await running(0)
    assert metric(server_url, "generation_tokens_total") - before < 1500


@pytest.mark.parametrize(
    "step_tokens", [2, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 5))]
)
@pytest.mark.parametrize(
    ("prompt", "stop", "expected"),
    [(JAPANESE, ["Say"], "日本語日本語"), (COUNTING, [*"vwxy", "8, 9"], " 7, ")],
    ids=["split characters", "a fifth stop string"],
)
async def test_steps_give_the_text_of_one_request(server_url, prompt, stop, expected, step_tokens):
    generator = {"servers": [server_url], "temperature": 0, "max_tokens": 12, "stop": stop}
    job = {
        "input": {"chat": False},
        "generator": generator | {"step_tokens": step_tokens},
        "scorer": [{"questions": ["Is it good?"]}],
        "search": {"n_expand": 1, "budget": 12},
    }
    [record] = await run(job, [prompt])
    assert record["results"][0]["text"] == expected
