"""/pooling, and the scorer that reads it, against plain transformers passes."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from loomwork import JobError
from loomwork.clients.pooling_wire import PoolingRequest
from loomwork.servers.routes import pooling
from tests.support.engines import finish, load_one, ragged_prompts
from tests.support.helpers import run, serving
from tests.support.tiny_models import (
    qwen_tokenizer,
    save_qwen_prm,
    save_tiny,
    sentencepiece_tokenizer,
)

PROMPT, STEPS = "what is it?", ["a sum.", "two\nlines.", "so four"]
SEPARATOR_ID = qwen_tokenizer().convert_tokens_to_ids("<extra_0>")


def save_classifier(folder, architecture, tokenizer=None, **shape):
    model = save_tiny(folder, architecture, tokenizer, AutoModelForTokenClassification, **shape)
    return torch.inference_mode()(lambda ids: model(torch.tensor([ids])).logits[0])


async def pool(engine, prompts, **fields):
    async def complete(sequences):
        finish(engine, sequences)

    reply = await pooling.answer(PoolingRequest(prompts, **fields), engine, complete)
    return [torch.tensor(each.data) for each in reply.data]


@pytest.mark.parametrize("architecture", ["qwen2", "gpt2", "bert", "bloom"])
async def test_every_token_is_as_in_a_plain_pass(tmp_path, monkeypatch, architecture):
    monkeypatch.setattr(pooling, "_MAX_PREFIXES", 30)
    plain = save_classifier(tmp_path, architecture, num_labels=3)
    engine, prompts = load_one(tmp_path), [*ragged_prompts()[:2], [7], [7, 8, 0, 0]]
    for prompt, rows in zip(prompts, await pool(engine, prompts), strict=True):
        torch.testing.assert_close(rows, plain(prompt).softmax(-1), atol=1e-3, rtol=0)
    [rows] = await pool(engine, prompts[-1], use_activation=False, at_token_id=0)
    torch.testing.assert_close(rows, plain(prompts[-1])[2:], atol=1e-3, rtol=0)


@pytest.mark.parametrize("settings", [{}, {"device_map": "cpu"}])
async def test_siblings_compute_their_prefix_once(tmp_path, settings):
    plain = save_qwen_prm(tmp_path)
    engine = load_one(tmp_path, **settings)
    parent = [*range(10, 50), SEPARATOR_ID, *range(50, 70), SEPARATOR_ID]
    await pool(engine, parent)
    children = [[*parent, *[token] * 5, SEPARATOR_ID, 9] for token in (3, 4)]
    for child, rows in zip(
        children, await pool(engine, children, use_activation=False), strict=True
    ):
        torch.testing.assert_close(rows, plain(child)[[40, 61, 67]], atol=1e-3, rtol=0)
    load = engine.backend.load
    assert load.num_prompt_tokens - load.num_shared_prompt_tokens == len(parent) + 2 * 6


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """A float32 server's URL, and each of its models' folders and plain passes."""
    folders = {name: tmp_path_factory.mktemp(name) for name in ("qwen", "trl", "llama", "whole")}
    passes = {
        "qwen": save_qwen_prm(folders["qwen"]),
        "trl": save_classifier(folders["trl"], "qwen2", qwen_tokenizer()),
        "llama": save_classifier(folders["llama"], "llama"),
    }
    save_tiny(folders["whole"], "llama", head=AutoModelForSequenceClassification)
    with serving(*map(str, folders.values()), "--dtype", "float32") as url:
        yield url, folders, passes


async def step_scores(real, name, responses, **settings):
    url, folders, _ = real
    scorer = {"kind": "process_reward", "model": str(folders[name]), "servers": [url]} | settings
    rows = [{"prompt": PROMPT, "response": "\n\n".join(steps)} for steps in responses]
    records = await run({"scorer": [scorer], "search": {"strategy": "score"}}, rows)
    return [[value for _, value in each["results"][0]["step_scores"]] for each in records]


async def test_qwens_format_needs_no_settings(real):
    system = r"Please reason step by step, and put your final answer within \boxed{}."
    turns = {"system": system, "user": PROMPT, "assistant": "<extra_0>".join([*STEPS, ""])}
    messages = [{"role": role, "content": content} for role, content in turns.items()]
    ids = qwen_tokenizer().apply_chat_template(messages)["input_ids"]
    wrong, right = real[2]["qwen"](ids)[torch.tensor(ids) == SEPARATOR_ID].T
    expected = (right - wrong).tolist()

    whole, opening, typed = await step_scores(real, "qwen", [STEPS, STEPS[:2], ["a<extra_0>b"]])
    assert whole == pytest.approx(expected, abs=1e-3)
    assert opening == pytest.approx(expected[:2], abs=1e-3)
    assert len(typed) == 1


@pytest.mark.parametrize(
    ("name", "tokenizer"), [("trl", qwen_tokenizer()), ("llama", sentencepiece_tokenizer())]
)
async def test_trls_format_tokenizes_each_piece_alone(real, name, tokenizer):
    def encode(text):
        return tokenizer.encode(text, add_special_tokens=False)

    ids, places = [tokenizer.bos_token_id] * bool(tokenizer.bos_token) + encode(PROMPT), []
    for step in STEPS:
        ids += encode(step) + encode("\n")
        places.append(len(ids) - 1)
    wrong, right = real[2][name](ids)[places].T
    [found] = await step_scores(real, name, [STEPS], separator="\n", delimiter="\n\n")
    assert found == pytest.approx((right - wrong).tolist(), abs=1e-3)


@pytest.mark.parametrize(
    ("name", "kind", "other"),
    [("trl", "reward", "process_reward"), ("whole", "process_reward", "reward")],
)
async def test_the_wrong_kind_is_refused(real, name, kind, other):
    with pytest.raises(JobError, match=f'set kind = "{other}"'):
        await step_scores(real, name, [STEPS], kind=kind)
