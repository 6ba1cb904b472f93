"""`loomwork serve` as other programs meet it: the official client, /classify and the API key."""

import os
import socket

import openai
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import loomwork
from loomwork.clients.connect import connect
from loomwork.clients.errors import JobError, RequestRejected
from loomwork.clients.http import Transport, open_session
from loomwork.clients.pool import Patience
from loomwork.clients.wire import Classification, ClassifyRequest
from loomwork.orchestrator.hosting import Hosting
from loomwork.orchestrator.settings.models import LoadSettings
from loomwork.servers.serve import serve
from tests.support.helpers import MODEL, metric, run, serving, wait_until
from tests.support.tiny_models import save_tiny

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
FLAN = "google/flan-t5-small"
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what `openai` calls completions

KEY = "a-key-for-tests"
PARIS = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture
def client(local_url):
    with openai.OpenAI(base_url=f"{local_url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def reward(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reward")
    head = AutoModelForSequenceClassification
    return str(folder), save_tiny(folder, "llama", head=head, num_labels=1)


@pytest.fixture(scope="module")
def keyed_url(reward):
    flags = ["--dtype", "float32", "--cache-gib", "0.1"]
    with serving(SENTIMENT, FLAN, reward[0], *flags, LOOMWORK_API_KEY=KEY) as url:
        yield url


@pytest.fixture
async def transport(keyed_url):
    async with open_session() as session:
        yield Transport(session, keyed_url, KEY)


def test_the_official_client_lists_completes_and_chats(client):
    assert [model.id for model in client.models.list()] == [MODEL]
    completion = client.completions.create(model=MODEL, prompt="1, 2, 3, 4,", temperature=0)
    assert completion.choices[0].text.startswith(" 5, 6")
    chat = client.chat.completions.create(
        model=MODEL, messages=PARIS, temperature=0, logprobs=True, top_logprobs=2
    )
    [choice] = chat.choices
    assert (choice.finish_reason, choice.message.role) == ("stop", "assistant")
    assert "Paris" in choice.message.content
    assert len(choice.logprobs.content) == chat.usage.completion_tokens
    first = choice.logprobs.content[0]
    assert (len(first.top_logprobs), first.top_logprobs[0].token) == (2, first.token)
    parts = {"role": "user", "content": [{"type": "text", "text": "And of Italy?"}]}
    again = client.chat.completions.create(
        model=MODEL, messages=[*PARIS, choice.message, parts], temperature=0, presence_penalty=0
    )
    assert "Rome" in again.choices[0].message.content


def test_the_official_client_streams_a_chat(client):
    request = {"model": MODEL, "messages": PARIS, "n": 2, "top_p": 0.01, "max_completion_tokens": 5}
    request |= {"logprobs": True, "response_format": {"type": "text"}}
    with client.chat.completions.stream(
        **request, stream_options={"include_usage": True}
    ) as stream:
        for _ in stream:
            pass
        streamed = stream.current_completion_snapshot
    whole = client.chat.completions.create(**request)
    assert streamed.usage == whole.usage
    for got, expected in zip(streamed.choices, whole.choices, strict=True):
        assert (got.message.role, got.finish_reason) == ("assistant", "length")
        assert got.message.content == expected.message.content
        assert "".join(entry.token for entry in got.logprobs.content) == got.message.content


def test_the_official_client_gets_its_own_errors(client):
    with pytest.raises(openai.NotFoundError, match=MODEL):
        client.chat.completions.create(model="other", messages=PARIS)
    with pytest.raises(openai.BadRequestError, match="tools"):
        client.chat.completions.create(model=MODEL, messages=PARIS, tools=[{"type": "function"}])
    with pytest.raises(openai.BadRequestError, match="context length of 8192"):
        client.completions.create(model=MODEL, prompt=[5] * 9000, stream=True)


def test_leaving_a_stream_frees_its_work(client, local_url):
    before = metric(local_url, "generation_tokens_total")
    request = {"max_tokens": 3000, "extra_body": {"min_tokens": 3000}}
    with client.completions.create(model=MODEL, prompt="Hi", stream=True, **request) as stream:
        assert next(stream).choices[0].finish_reason is None
    wait_until(lambda: metric(local_url, "kv_cache_usage_perc") == 0)
    assert metric(local_url, "generation_tokens_total") - before < 3000


async def test_classify_gives_what_transformers_does(transport):
    texts = ["I loved it.", "A dull, slow and altogether joyless film.", "I loved it."]
    reply = await transport.call("/classify", ClassifyRequest(SENTIMENT, texts), Classification)
    assert [each.label for each in reply.data] == ["POSITIVE", "NEGATIVE", "POSITIVE"]
    model = AutoModelForSequenceClassification.from_pretrained(SENTIMENT)
    tokenizer = AutoTokenizer.from_pretrained(SENTIMENT)
    for text, each in zip(texts, reply.data, strict=True):
        expected = model(**tokenizer(text, return_tensors="pt")).logits[0].softmax(-1)
        assert each.probs == pytest.approx(expected.tolist(), rel=1e-3)


async def test_a_reward_model_scores_a_conversation(transport, reward):
    name, model = reward
    inputs = AutoTokenizer.from_pretrained(name).apply_chat_template(PARIS, return_tensors="pt")
    logit = model(**inputs).logits[0]
    for use_activation, expected in ((False, logit), (None, torch.sigmoid(logit))):
        request = ClassifyRequest(name, messages=PARIS, use_activation=use_activation)
        [scored] = (await transport.call("/classify", request, Classification)).data
        assert scored.probs == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (ClassifyRequest(FLAN, "a"), "no classification head"),
        (ClassifyRequest(SENTIMENT), "either input or messages"),
        (ClassifyRequest(SENTIMENT, "word " * 511), "context length of 512"),
    ],
)
async def test_classify_refuses_what_it_cannot_do(transport, body, message):
    with pytest.raises(RequestRejected, match=message):
        await transport.call("/classify", body, Classification)


async def test_an_encoder_decoder_judges_a_run_and_cannot_write_one(keyed_url, monkeypatch):
    monkeypatch.setenv("LOOMWORK_API_KEY", KEY)
    flan = {"model": FLAN, "servers": [keyed_url]}
    job = {
        "scorer": [flan | {"questions": ["Is the response happy?"]}],
        "search": {"strategy": "score", "response": "{text}"},
    }
    texts = ["She laughed with joy, so happy. ", "He wept in grief, so sad. ", "word </s> " * 300]
    records = await run(job, [{"prompt": "Write.", "text": text} for text in texts])
    happy, sad, long = (record["results"][0] for record in records)
    assert happy["score"] > sad["score"]
    assert long["truncated"]
    with pytest.raises(loomwork.JobError, match="cannot be the generator"):
        await run(job | {"generator": flan, "search": {"strategy": "best_of_n"}}, ["a"])


async def test_an_escaped_end_token_leaves_the_real_one_at_the_end(transport):
    tokenizer = (await connect(FLAN, [transport], Patience())).tokenizer
    token_ids = await tokenizer.encode(await tokenizer.escape("a </s> b"), add_special_tokens=True)
    assert token_ids.index(1) == len(token_ids) - 1


async def test_a_key_guards_all_but_health(keyed_url):
    async with open_session() as session:
        for key in ("", KEY + "x", "é"):
            transport = Transport(session, keyed_url, key)
            await transport.fetch("/health")
            for path in ("/v1/models", "/metrics"):
                with pytest.raises(JobError, match="401"):
                    await transport.fetch(path)


@pytest.mark.parametrize(
    ("host", "key", "message"),
    [
        ("0.0.0.0", "", "put a key in LOOMWORK_API_KEY"),
        ("", "", "cannot listen|put a key"),
        ("0.0.0.0", KEY, "would bind 0.0.0.0"),
        ("localhost", "", "would bind 127.0.0.1"),
    ],
)
def test_it_will_not_leave_loopback_without_a_key(monkeypatch, host, key, message):
    def bind(_, address):
        raise JobError(f"would bind {address[0]}")

    monkeypatch.setattr(socket.socket, "bind", bind)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    with pytest.raises(JobError, match=message):
        serve(Hosting({"never loaded": LoadSettings(trust_remote_code=True)}), print, host, 0, key)
