import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loomwork import JobError, export
from loomwork.orchestrator.scorers.step_texts import split_steps
from tests.support.helpers import read_lines, run
from tests.support.toy_readers import ToyClassifier, ToyTokenClassifier, score_one
from tests.support.toy_server import EOS, START, decode, encode

RESPONSE = "zz\nbbb\n\n z z "  # the toy's log-odds after each line are 2, -1 and 1
CHAT = {"separator": "<|end|>", "chat": True}


@pytest.fixture
async def prm():
    async with ToyTokenClassifier().running() as server:
        yield server


async def score(scorer, response, prompt="P", out=None):
    job = {"scorer": [scorer], "search": {"strategy": "score"}}
    [record] = await run(job, [{"prompt": prompt, "response": response}], out)
    return record["results"][0] if record["results"] else record


@pytest.mark.parametrize(
    ("combine", "expected"),
    [
        ("min", -1),
        ("last", 1),
        ("mean", 2 / 3),
        ("product", sum(-math.log1p(math.exp(-odds)) for odds in (2, -1, 1))),
    ],
)
async def test_every_step_is_rated_in_one_request_and_they_combine(toy, prm, combine, expected):
    result = await score_one(toy, prm.scorer(combine=combine, weight=2), RESPONSE)
    assert result["step_scores"] == [[3, 2], [8, -1], [13, 1]]
    assert result["scores"] == {"process_reward": pytest.approx(expected)}
    assert result["score"] == pytest.approx(2 * expected)
    assert [decode(each) for each in prm.classified if b"P"[0] in each] == ["Pzz\nbbb\nz z\n"]


async def test_the_export_labels_each_step_of_the_answer_by_its_score(prm, tmp_path):
    result = await score(prm.scorer(), f"<think>b\nb</think>{RESPONSE}", out=tmp_path)
    assert result["step_scores"] == [[21, 2], [26, -1], [31, 1]]
    export(tmp_path, "prm", tmp_path / "prm.jsonl", thinking="drop")
    [example] = read_lines(tmp_path / "prm.jsonl")
    assert example["completions"] == ["zz\n", "bbb\n\n", " z z "]
    assert example["labels"] == [True, False, True]


@given(st.text("ab \n.", max_size=20), st.sampled_from(["\n", "\n\n", "."]), st.integers(0, 20))
def test_steps_cover_the_response_and_a_cut_moves_no_end(response, delimiter, start):
    whole, start = split_steps(response, delimiter), min(start, len(response))
    assert "".join(step.text for step in whole) == response
    assert len(whole) == 1 or all(step.text.strip() for step in whole)
    assert all(delimiter in step.text for step in whole[:-1])
    rest = split_steps(response, delimiter, start)
    assert "".join(step.text for step in rest) == response[start:]
    assert rest[-1].end == len(response)
    assert all((step in whole) == step.is_whole for step in rest)


@pytest.mark.parametrize(
    ("settings", "response", "read", "steps"),
    [
        ({"delimiter": "\n\n"}, "z\nz\n\nb", "P\nQz\nz\nb\n", [[5, 2], [6, 1]]),
        ({"separator": "--"}, "z-z\n\nb", "P\nQz-z--b--", [[5, 2], [6, 1]]),
        ({"separator": "#", "delimiter": "#"}, "z# b #", "P\nQz#b#", [[2, 1], [6, 0]]),
        ({"strip": False, "delimiter": "\n\n"}, " z\n\nb", "P\nQ z\n\n\nb\n", [[4, 1], [5, 0]]),
        ({"template": "{prompt}: {response}b\n"}, "z", "P\nQ: z\nb\n", [[1, 1]]),
        ({"label": 0}, "z", "P\nQz\n", [[1, -1]]),
        ({}, "", "P\nQ\n", [[0, 0]]),
    ],
)
async def test_only_the_separator_after_a_step_is_read(prm, settings, response, read, steps):
    result = await score(prm.scorer(**settings), response, "P\nQ")
    assert (decode(prm.classified[-1]), result["step_scores"]) == (read, steps)


@pytest.mark.parametrize("template", [None, "<|start|>{prompt}{response}"])
async def test_the_bos_comes_once(prm, template):
    await score(prm.scorer(bos="<|start|>", template=template), "z")
    assert prm.classified[-1] == [START, *encode("Pz\n")]


async def test_a_typed_control_token_stays_text(prm):
    prm.step_tag = EOS
    result = await score(prm.scorer(separator="<|end|>", chat=False), "z<|end|>z\n\nb", "<|end|>")
    assert decode(prm.classified[-1]) == "<|end|>z<|end|>z<|end|>b<|end|>"
    assert prm.classified[-1].count(EOS) == 2
    assert result["step_scores"] == [[11, 2], [12, 1]]


async def test_steps_that_are_cut_have_no_value(prm):
    prm.context_tokens = 200
    result = await score(prm.scorer(), ("z" * 69 + "\n") * 4, "p" * 300)
    num_read = prm.classified[-1].count(ord("z"))
    assert result["truncated"]
    assert 2 * 69 < num_read < 3 * 69
    assert result["step_scores"] == [[210, num_read - 69], [280, num_read]]
    assert result["score"] == num_read - 69

    lone = await score(prm.scorer(), "z" * 300)
    assert (lone["truncated"], lone.get("step_scores")) == (True, None)
    assert lone["score"] == prm.classified[-1].count(ord("z"))


async def test_a_run_resumes_with_the_conventions_that_it_found(prm, tmp_path):
    first, again = [await score(prm.scorer(), RESPONSE, out=tmp_path) for _ in range(2)]
    assert first == again


@pytest.mark.parametrize(
    ("server", "settings", "message"),
    [
        ({}, {"separator": None}, "set scorer.separator. For TRL"),
        ({}, {"bos": None}, "set scorer.bos"),
        ({}, {"system": "S"}, "scorer.system needs chat = true"),
        ({}, {"chat": True}, "must be one control token"),
        ({}, CHAT | {"bos": "<|start|>"}, "scorer.bos has no place"),
        ({}, CHAT, "the chat template writes 3 separators for 1 steps"),
        ({}, {"template": "{response}{response}"}, "only once"),
        ({}, {"label": "good"}, "names none, so give it by its index"),
        ({"step_tag": EOS}, {}, "at one token only, which is not the separator"),
        ({"step_tag": EOS}, {"separator": "<|end|>"}, "set scorer.chat"),
        ({"logits": lambda text: [0, 1, 2]}, {}, "choose one with scorer.label"),
        ({"spoil": lambda rows: rows[-1]}, {}, "is not served as a token classifier"),
        ({"knows_use_activation": False}, {}, "ignores `use_activation`"),
    ],
)
async def test_what_cannot_be_found_out_is_asked_for(prm, server, settings, message):
    vars(prm).update(server)
    with pytest.raises(JobError, match=message):
        await score(prm.scorer(**settings), "z")


async def test_the_two_kinds_of_classifier_are_told_apart(prm):
    with pytest.raises(JobError, match='set kind = "process_reward"'):
        await score({"kind": "reward", "servers": [prm.url]}, "z")
    async with ToyClassifier().running() as whole:
        with pytest.raises(JobError, match='set kind = "reward"'):
            await score(prm.scorer(servers=[whole.url]), "z")
