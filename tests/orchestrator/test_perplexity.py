import math

import pytest
from transformers import AutoTokenizer

from loomwork import JobError
from tests.support.helpers import MODEL, run
from tests.support.toy_readers import ToyLanguage, score_one
from tests.support.toy_server import EOS, YES, decode
from tests.support.toy_service import ToyService

SCORER = {"kind": "perplexity"}


@pytest.fixture
async def toy():
    async with ToyLanguage().running() as server:
        yield server


def last_read(toy):
    return toy.requests[-1]["prompt"][-1]


async def test_a_uniform_model_gives_the_vocabulary_size(toy):
    toy.logprob = lambda token: -math.log(260)
    result = await score_one(toy, SCORER, "any text")
    assert result["scores"] == pytest.approx({"perplexity": 260})
    assert result["score"] == pytest.approx(-math.log(260))


async def test_a_certain_token_counts_too(toy):
    toy.logprob = lambda token: -3.0 if token == ord("z") else 0.0
    assert (await score_one(toy, SCORER, "aaz"))["score"] == pytest.approx(-1)


@pytest.mark.parametrize(
    ("generator_chats", "settings", "text", "expected"),
    [
        (False, {}, "Gozz", -2),
        (True, {}, "<|start|>user:Go<|end|><|start|>zz", -2),
        (False, {"chat": True}, "<|start|>user:Go<|end|><|start|>zz", -2),
        (True, {"chat": False}, "Go\n\nzz", -2),
        (True, {"template": "{n}{prompt}{response}"}, "7Gozz", -1.25),
    ],
)
async def test_only_the_response_counts_unless_there_is_a_template(
    toy, generator_chats, settings, text, expected
):
    row = {"prompt": "Go", "n": 7}
    result = await score_one(toy, SCORER | settings, row=row, chat=generator_chats)
    assert (decode(last_read(toy)), result["score"]) == (text, expected)


async def test_a_token_that_spans_the_boundary_is_the_responses(toy):
    toy.logprob = lambda token: -4.0 if token == YES else -1.0
    assert (await score_one(toy, SCORER, "s!", "Say ye"))["score"] == -2.5


@pytest.mark.parametrize("chat", [False, True])
async def test_a_control_token_in_a_response_is_text(toy, chat):
    await score_one(toy, SCORER, "a<|end|>", chat=chat)
    assert decode(last_read(toy)).endswith("a<|end|>")
    assert last_read(toy).count(EOS) == chat


@pytest.mark.parametrize("settings", [{}, {"chat": True}, {"template": "{response}"}])
@pytest.mark.parametrize(("weight", "perplexity"), [(1, 1e6), (-1, 1)])
async def test_an_empty_response_gets_the_worst_score(toy, settings, weight, perplexity):
    result = await score_one(toy, SCORER | settings | {"weight": weight}, "")
    assert result["scores"] == pytest.approx({"perplexity": perplexity})


@pytest.mark.parametrize("chat", [False, True])
async def test_a_long_prompt_is_cut_and_still_does_not_count(toy, chat):
    async with ToyLanguage().running() as small:
        small.context_tokens = 100
        result = await score_one(toy, SCORER | {"servers": [small.url]}, row="p" * 300, chat=chat)
    assert (result["score"], result["truncated"]) == (-2, True)
    assert 90 < len(last_read(small)) < 100


async def test_a_server_that_ignores_the_field_is_refused(toy):
    toy.knows_prompt_logprobs = False
    with pytest.raises(JobError, match="no `prompt_logprobs`"):
        await score_one(toy, SCORER)


@pytest.mark.parametrize("kind", ["perplexity", "reward"])
async def test_another_dialect_is_refused(toy, kind):
    async with ToyService().running() as service:
        with pytest.raises(JobError, match=f'"{kind}" needs vLLM or the local process'):
            await run(toy.job(scorer=[{"kind": kind, "servers": [service.url]}]), ["P"])


async def test_a_real_model_agrees_with_transformers(toy, server_url, reference):
    # Alone, the prompt's two new lines are one token. Before the response, they are two.
    prompt, response = "Name a colour.\n\n", "Blue is a colour of the sky."
    scorer = SCORER | {"servers": [server_url]}
    scorers = [scorer | {"chat": True}, scorer, scorer | {"template": "{response}"}]
    result = await score_one(toy, scorers, response, prompt)

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    turns = [{"role": "user", "content": prompt}]
    framed = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    num_tokens = len(tokenizer.encode(response))
    expected = []
    for before in (framed, prompt, ""):
        ids = tokenizer.encode(before + response)
        logprobs = reference(ids)[range(len(ids) - 1), ids[1:]]
        expected.append(logprobs[-num_tokens:].mean().item())
    found = [-math.log(perplexity) for perplexity in result["scores"].values()]
    assert found == pytest.approx(expected, abs=0.08)  # the servers compute in bfloat16
