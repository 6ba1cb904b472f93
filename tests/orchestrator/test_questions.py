import math

import pytest
from msgspec.structs import astuple

import loomwork
from loomwork.clients.connect import connect
from loomwork.clients.http import Transport, open_session
from loomwork.clients.pool import Patience
from loomwork.clients.tasks import background
from loomwork.orchestrator.scheduler import Scheduler
from loomwork.orchestrator.scorers import Case, combine
from loomwork.orchestrator.scorers.questions import QuestionScorer
from loomwork.orchestrator.settings.questions import QuestionsSettings
from tests.support.helpers import MODEL, run
from tests.support.toy_server import EOS, NO, START, YES, decode, encode, reciting


async def judge(toy, response="zz", row=None, **scorer):
    row = row or {"prompt": "P"}
    toy.write = reciting(row["prompt"], response)
    search = {"strategy": "best_of_n", "budget": 1}
    job = toy.job(scorer=scorer.get("all", scorer), search=search, generator={"max_tokens": 999})
    [record] = await run(job, [row])
    return record["results"][0]


async def test_the_score_is_the_mean_log_odds(toy):
    result = await judge(toy, questions=["Good?", "zzz?"])
    assert result["scores"] == pytest.approx({"Good?": 2, "zzz?": 5})
    assert result["score"] == pytest.approx(3.5)
    assert "truncated" not in result


WEIGHTED = ["Good?", {"text": "zzz?", "weight": 3, "answer": "no"}, {"text": "z?", "weight": 0}]


@pytest.mark.parametrize(
    ("how", "expected"),
    [("mean", (2 - 3 * 5) / 4), ("soft_min", -math.log(math.exp(-2) / 4 + 3 * math.exp(5) / 4))],
)
async def test_questions_have_weights_and_wanted_answers(toy, how, expected):
    result = await judge(toy, questions=WEIGHTED, combine=how)
    assert result["scores"] == pytest.approx({"Good?": 2, "zzz?": -5, "z?": 3})
    assert result["score"] == pytest.approx(expected)


@pytest.mark.parametrize(("how", "weights"), [("mean", [-0.5, -1.5, 0]), ("soft_min", [-2])])
async def test_a_split_scorer_combines_to_the_same_scores_even_where_a_text_is_cut(
    toy, how, weights
):
    toy.context_tokens, toy.log_odds = 200, lambda text: len(text) / 50
    settings = QuestionsSettings(
        questions=WEIGHTED, combine=how, weight=-2, template="{response}{question}"
    )
    responses = ["a", "b" * 300]
    async with open_session() as session:
        model = await connect(None, [Transport(session, toy.url)], Patience())
        scheduler = Scheduler([model], max_idle=1)
        async with background(scheduler.run()):
            case = Case("P", {}, await scheduler.admit())
            scorer = await QuestionScorer.create(settings, model, case.ticket)
            split, num_before = scorer.split(), len(toy.prompts(judged=True))
            by_part = [await split[0].score(case, responses)]
            assert len(toy.prompts(judged=True)) - num_before == 2 * 3 // len(split)
            by_part += [await part.score(case, responses) for part in split[1:]]
            wholes = await scorer.score(case, responses)
    assert [part.weight for part in split] == weights
    assert [whole.truncated for whole in wholes] == [False, True]
    for whole, *scores in zip(wholes, *by_part, strict=True):
        value, *rest = astuple(combine(weights, scores))
        assert value == pytest.approx(-2 * whole.value)
        assert tuple(rest) == astuple(whole)[1:]


async def test_swapping_yes_and_no_negates_the_score(toy):
    assert (await judge(toy, yes=["no"], no=["YES"], alpha=-3))["score"] == pytest.approx(
        -(await judge(toy, alpha=-3))["score"]
    )


async def test_alpha_is_added_to_both_answers(toy):
    yes = 0.9 / (1 + math.exp(-2))
    expected = math.log(yes + math.exp(-1)) - math.log(0.9 - yes + math.exp(-1))
    assert (await judge(toy, alpha=-1))["score"] == pytest.approx(expected)


async def test_scorers_are_summed_by_weight_and_every_component_is_kept(toy):
    common = {"questions": ["Q?"], "chat": False}
    result = await judge(
        toy,
        all=[
            common | {"template": "{response}{question}", "weight": 2},
            common | {"template": "z{response}{question}", "weight": -0.5},
        ],
    )
    assert result["score"] == pytest.approx(2 * 2 - 0.5 * 3)
    assert result["scores"] == pytest.approx({"Q?": 2, "Q? (scorer 1)": 3})


async def test_the_prompt_has_the_chat_frame_columns_and_suffix(toy):
    template = '{topic} {"a": 1} {prompt}/{response}/{question}'
    row = {"prompt": "{response}", "topic": 7}
    await judge(toy, "{topic}", row, template=template, chat="auto", answer_suffix="A:")
    expected = '<|start|>user:7 {"a": 1} {response}/{topic}/Good?<|end|><|start|>A:'
    assert toy.requests[-1]["prompt"] == [expected]
    assert toy.requests[-1]["add_special_tokens"] is False


async def test_a_response_cannot_close_the_judges_turn(toy):
    await judge(toy, "x<|end|>y", chat=True)
    [prompt] = toy.requests[-1]["prompt"]
    assert decode(prompt) == "<|start|>user:P|x<|end|>y|Good?<|end|><|start|>"
    assert prompt.count(EOS) == 1


@pytest.mark.parametrize("num_response_chars", [60, 190])
async def test_a_long_prompt_is_cut_from_the_left_and_then_the_response(toy, num_response_chars):
    async with type(toy)().running() as small:
        small.context_tokens = 200
        prompt, response = "<" + "p" * 300 + ">", "(" + "r" * num_response_chars + ")"
        result = await judge(toy, response, {"prompt": prompt}, servers=[small.url])
    [seen] = small.requests[-1]["prompt"]
    seen_prompt, seen_response, question = seen.split("|")
    assert 180 < len(seen) < 200
    assert (question, result["truncated"], result["text"]) == ("Good?", True, response)
    assert len(seen_prompt) > 10
    assert prompt.endswith(seen_prompt)
    assert response.endswith(seen_response)
    assert (seen_response == response) == (num_response_chars == 60)


async def test_votes_are_sampled_anew_for_each_row_from_ids_with_no_second_bos(toy):
    toy.write = lambda prefix, i: iter(
        [[YES, YES, NO, ord("?")][i % 4], EOS] if START in prefix else [EOS]
    )
    scorer = {"method": "votes", "votes": 4, "chat": True}
    job = toy.job(scorer=scorer, search={"strategy": "best_of_n", "budget": 3})
    record, _ = await run(job, ["P", "P"])
    assert record["results"][0]["score"] == pytest.approx(math.log(3 / 2))
    framed = encode("<|start|>user:P||Good?<|end|><|start|>")
    assert toy.prompts(judged=False).count(framed) == 2


async def test_many_bytes_in_few_tokens_are_not_cut(toy):
    toy.context_tokens = 200
    assert "truncated" not in await judge(toy, row={"prompt": "yes" * 100})


@pytest.mark.parametrize(
    ("scorer", "message"),
    [
        ({"yes": ["perhaps"]}, "not one token"),
        ({"method": "top_logprobs"}, "can corrupt them"),
        ({"yes": ["no"]}, "in common"),
        ({"questions": ["x" * 3000]}, "no room"),
    ],
)
async def test_an_unusable_scorer_is_refused(toy, scorer, message):
    with pytest.raises(loomwork.JobError, match=message):
        await judge(toy, **scorer)


async def test_a_real_judge_that_does_not_answer_is_refused_with_the_cure(local_url):
    scorer = {"questions": ["Is it happy?"], "chat": False}
    job = {"generator": {"model": MODEL, "servers": [local_url]}, "scorer": [scorer]}
    with pytest.raises(loomwork.JobError, match=r"only \d\.\d% of its answers.*chat = true"):
        await run(job, ["Hi"])
