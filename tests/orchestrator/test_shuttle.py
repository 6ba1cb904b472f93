import math
import random
from statistics import fmean

import pytest

from loomwork import JobError, load_job
from loomwork.orchestrator.strategies.shuttle import Gains
from tests.support.toy_search import drawing, search


def faults(text):
    """An "x" is a fault, and so is whatever follows a "q": that is a dead end."""
    return -(text.count("x") + text[:-1].count("q"))


async def outcomes(**settings):
    """The share of rows with no fault, and the mean of their nodes."""
    runs = [
        await search(faults, depth=12, write=drawing("abcdefgqxxx", seed), **settings)
        for seed in range(150)
    ]
    return fmean(best.value == 0 for _, [best] in runs), fmean(c.num_spent for c, _ in runs)


async def test_it_meets_a_constraint_more_often_than_a_beam_that_spends_more():
    passed, spent = await outcomes(strategy="shuttle", budget=48)
    for beam_width in (1, 2):
        beams = await outcomes(strategy="beam", beam_width=beam_width, n_expand=4 // beam_width)
        assert (passed > beams[0] + 0.1, spent < 0.8 * beams[1]) == (True, True)


async def test_with_a_target_a_large_budget_is_spent_only_where_it_is_needed():
    passed, spent = await outcomes(strategy="shuttle", budget=240, target=0.0)
    assert (passed > 0.97, spent < 40) == (True, True)


@pytest.mark.parametrize("results", [1, 3])
async def test_it_starts_again_until_enough_responses_reach_the_target(results):
    def verify(text):
        return float(text == "a" * 5 + ".")

    def write(parent, i):
        return "." if parent.depth == 5 else "ab"[not parent.depth and i < 5]

    sizes = {"depth": 200, "budget": 400, "results": results, "diversity": 0}
    _, chosen = await search(verify, strategy="shuttle", write=write, target=1.0, **sizes)
    assert [node.value for node in chosen] == [1] * results


async def test_it_backs_out_of_a_dead_end():
    def write(parent, i):
        return "q" if (parent.depth, i) == (3, 0) else "a"

    context, [chosen] = await search(faults, strategy="shuttle", depth=6, write=write, target=0.0)
    [dead_end] = (node for node in context.nodes if node.text == "aaaq")
    assert (chosen.text, bool(dead_end.children)) == ("aaaaaa", True)


async def test_scores_that_never_differ_are_no_reason_to_stop_looking():
    def write(parent, i):
        return "z" if (parent.depth, i) == (5, 7) else "a"

    _, [chosen] = await search(
        lambda text: text.count("z"), strategy="shuttle", depth=8, write=write
    )
    assert chosen.value == 1


async def test_responses_that_end_at_once_take_one_steps_share():
    context, _ = await search(strategy="shuttle", depth=8, write=lambda parent, i: ".")
    assert (context.num_spent, context.settings.budget) == (8, 64)


async def test_a_budget_too_small_to_reach_the_end_still_has_a_choice_at_each_step():
    context, [chosen] = await search(lambda text: 0.0, strategy="shuttle", depth=50, budget=8)
    assert [node.depth for node in context.nodes[1:]] == [1, 1, 2, 2, 3, 3, 4, 4]
    assert chosen.depth == 4


def test_the_bar_is_what_one_step_in_so_many_reaches():
    gains = Gains()
    for gain in random.Random(0).sample([3, 2, 2, 2, 0, -1, -math.inf, -math.inf], 8):
        gains.add(gain)
    assert [gains.bar(tries) for tries in (8, 4, 1)] == [3, 2, -1]
    assert (gains.tries_for(2), gains.can_judge(8), gains.can_judge(9)) == (2, True, False)
    assert gains.deviation == pytest.approx(math.sqrt(22 / 6 - (8 / 6) ** 2))


def test_it_is_the_default_unless_a_job_has_settings_that_it_would_ignore():
    def chosen(**search):
        search = load_job({"scorer": [{"questions": ["?"]}], "search": search}).search
        return search.strategy, search.screen

    assert chosen(budget=9) == ("shuttle", True)
    assert chosen(n_expand=2) == ("weave", False)
    with pytest.raises(JobError, match='particles needs strategy = "particle"'):
        chosen(particles=9)
