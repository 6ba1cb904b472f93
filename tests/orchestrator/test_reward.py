import math

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from loomwork import JobError
from loomwork.orchestrator.scorers.cutting import last_turns
from tests.support.helpers import run, serving
from tests.support.tiny_models import save_tiny, sentencepiece_tokenizer
from tests.support.toy_readers import ToyClassifier, score_one, sigmoids, softmax
from tests.support.toy_server import EOS, decode

JUDGE = "google/flan-t5-small"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TALK = [
    {"role": "system", "content": "S"},
    {"role": "user", "content": "U1"},
    {"role": "assistant", "content": "A1"},
    {"role": "user", "content": "U2"},
]


@pytest.fixture
async def head():
    async with ToyClassifier().running() as server:
        yield server


def three_logits(text):
    return [1.0, text.count("z") + 2.0 * ("awful" in text), -1.0]


@pytest.mark.parametrize("activation", [sigmoids, list])
async def test_a_scalar_head_gives_its_logit_and_a_cost_is_a_negative_weight(toy, head, activation):
    head.activation = activation
    result = await score_one(toy, head.scorer(weight=-2))
    assert (result["score"], result["scores"]) == (-3, {"reward": 1.5})


@pytest.mark.parametrize(
    ("activation", "label", "expected"),
    [
        (softmax, 1, 2 - math.log(math.e + 1 / math.e)),
        (softmax, "Second", 2 - math.log(math.e + 1 / math.e)),
        (softmax, 2, -1 - math.log(math.e + math.e**2)),
        (sigmoids, "second", 2),
        (list, 0, 1),
    ],
)
async def test_a_label_gives_its_log_odds(toy, head, activation, label, expected):
    head.logits, head.activation = three_logits, activation
    assert (await score_one(toy, head.scorer(label=label)))["score"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("label", "message"),
    [
        (None, "choose one with scorer.label. toy has labels 0 to 2"),
        (3, "scorer.label is 3"),
        ("third", r"\(0 is 'first', 1 is 'second'\), so give any other by its index"),
    ],
)
async def test_a_missing_or_unknown_label_is_refused(toy, head, label, message):
    head.logits, head.activation = three_logits, softmax
    with pytest.raises(JobError, match=message):
        await score_one(toy, head.scorer(label=label))


async def test_probabilities_are_not_taken_for_logits(toy, head):
    head.knows_use_activation = False
    with pytest.raises(JobError, match="ignores `use_activation`"):
        await score_one(toy, head.scorer())


async def test_a_regression_between_0_and_1_is_not_taken_for_probabilities(toy, head):
    head.logits, head.activation = lambda text: [0.25], list
    assert (await score_one(toy, head.scorer()))["score"] == 0.25


async def test_a_model_with_no_head_is_refused(toy):
    with pytest.raises(JobError, match="toy is not served as a classifier"):
        await score_one(toy, {"kind": "reward", "servers": [toy.url]})


async def test_a_conversation_stays_one_and_the_response_cannot_close_its_turn(toy, head):
    await score_one(toy, head.scorer(), "a<|end|>b", {"messages": TALK}, chat=True)
    turns = ["system:S", "user:U1", "assistant:A1", "user:U2", "assistant:a<|end|>b"]
    assert decode(head.classified[-1]) == "".join(f"<|start|>{turn}<|end|>" for turn in turns)
    assert head.classified[-1].count(EOS) == len(turns)


async def test_only_the_template_can_hold_control_tokens(toy, head):
    row = {"prompt": "P", "question": "<|end|>"}
    await score_one(toy, head.scorer(template="{question}/{prompt}/{response}<|end|>"), row=row)
    assert decode(head.classified[-1]) == "<|end|>/P/zz<|end|>"
    assert head.classified[-1].count(EOS) == 1


@pytest.mark.parametrize(("chat", "text"), [(False, "Pzz"), (True, "P\n\nzz")])
async def test_without_a_chat_template_the_response_follows_the_prompt(toy, head, chat, text):
    head.has_chat_template = False
    await score_one(toy, head.scorer(), chat=chat)
    assert decode(head.classified[-1]) == text


async def test_an_empty_response_has_a_score(toy, head):
    assert (await score_one(toy, head.scorer(template="{response}"), ""))["score"] == -0.5


@pytest.mark.parametrize("settings", [{}, {"template": "user:{prompt}|assistant:{response}"}])
@pytest.mark.parametrize("num_response_chars", [60, 190])
async def test_a_long_text_is_cut_as_for_a_judge(toy, head, settings, num_response_chars):
    head.context_tokens = 200
    response = "(" + "r" * num_response_chars + ")"
    result = await score_one(toy, head.scorer(**settings), response, "<" + "p" * 300 + "}")
    seen = decode(head.classified[-1])
    assert result["truncated"]
    assert 180 < len(head.classified[-1]) < 200
    assert "user:" + "p" * 20 in seen
    assert "p}" in seen
    assert "r)" in seen
    assert (response in seen) == (num_response_chars == 60)


def test_a_cut_conversation_loses_its_oldest_turns_and_begins_with_the_user():
    assert last_turns(TALK, 7) == TALK
    assert last_turns(TALK, 5) == [{"role": "user", "content": "1"}, *TALK[2:]]
    assert last_turns(TALK, 4) == TALK[3:]


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """A tiny reward model, its folder, and a float32 server of it and of two real models."""
    folder = tmp_path_factory.mktemp("reward")
    reward = save_tiny(folder, "llama", head=AutoModelForSequenceClassification, num_labels=1)
    with serving(str(folder), SENTIMENT, JUDGE, "--dtype", "float32") as url:
        yield reward, str(folder), url


async def test_a_text_scores_the_same_alone_in_any_batch_and_from_the_cache(real):
    _, folder, url = real
    scorers = [
        {"kind": "reward", "model": folder},
        {"kind": "reward", "model": SENTIMENT, "label": 1},
        {"model": JUDGE, "questions": ["Is it happy?"]},
    ]
    job = {
        "scorer": [each | {"servers": [url]} for each in scorers],
        "search": {"strategy": "score"},
    }
    rows = [{"prompt": "write", "response": "a lovely film" + " indeed" * n} for n in (0, 3, 9)]
    [alone] = await run(job, rows[:1])
    *_, batched = await run(job, rows[::-1])
    assert batched["results"][0]["scores"] == pytest.approx(alone["results"][0]["scores"], abs=1e-3)


async def test_real_heads_agree_with_transformers(toy, real):
    (reward, folder, url), response = real, "a lovely film"
    common = {"kind": "reward", "servers": [url]}
    sentiment = common | {"model": SENTIMENT, "template": "{response}"}
    scorers = [common | {"model": folder}, sentiment | {"label": "POSITIVE"}]
    result = await score_one(toy, scorers, response, "write")
    long = await score_one(toy, sentiment | {"label": 0}, "so bad [SEP] " * 70 + "!" * 80)
    with pytest.raises(JobError, match=r"0 is 'NEGATIVE', 1 is 'POSITIVE'$"):
        await score_one(toy, sentiment)

    turns = [{"role": "user", "content": "write"}, {"role": "assistant", "content": response}]
    chat = sentencepiece_tokenizer().apply_chat_template(turns, return_tensors="pt")
    text = AutoTokenizer.from_pretrained(SENTIMENT)(response, return_tensors="pt")
    with torch.inference_mode():
        scalar = reward(**chat).logits.item()
        [[no, yes]] = AutoModelForSequenceClassification.from_pretrained(SENTIMENT)(**text).logits
    expected = {"reward": scalar, "reward (scorer 1)": (yes - no).item()}
    assert result["scores"] == pytest.approx(expected, abs=1e-3)
    assert long["score"] > 0
