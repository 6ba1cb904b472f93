"""The contract of every strategy that samples responses and keeps the best."""

import itertools
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loomwork.orchestrator.settings.search import STEERING
from tests.support.toy_search import drawing, noise, search

every_strategy = pytest.mark.parametrize("strategy", [*STEERING, "best_of_n"])
stepwise = pytest.mark.parametrize("strategy", STEERING)
LETTERS = "abcdefghijklmnop"


def walk(text):
    """Each step adds to the score, so a good beginning is worth keeping."""
    return sum(noise(text[: i + 1]) for i in range(len(text)))


@every_strategy
async def test_reordering_replies_changes_nothing(strategy):
    outcomes = set()
    for _ in range(10):
        context, chosen = await search(
            strategy=strategy, write=drawing("abcdef."), jitter=9, budget=80, results=3
        )
        nodes = tuple((node.id, node.key, node.text, node.state) for node in context.nodes)
        outcomes.add((nodes, tuple(node.id for node in chosen)))
    assert len(outcomes) == 1


@every_strategy
async def test_it_returns_as_many_scored_leaves_as_asked_for(strategy):
    context, chosen = await search(strategy=strategy, depth=3, budget=40, results=3, beam_width=1)
    assert len(set(chosen)) == 3
    assert all(node.score and not node.children for node in chosen)
    assert len(context.nodes) - 1 <= 40


@every_strategy
@settings(max_examples=60)
@given(
    budget=st.integers(3, 60),
    n_expand=st.integers(1, 5),
    results=st.integers(1, 3),
    diversity=st.sampled_from([0, 0.5, 1]),
    target=st.sampled_from([None, 0.0, 1.0]),
    depth=st.sampled_from([1, 3, 100]),
    letters=st.sampled_from(["a", ".", "ab.", LETTERS]),
    value=st.sampled_from([noise, len, lambda text: 0.0]),
)
async def test_it_ends_within_its_budget(strategy, letters, **sizes):
    context, chosen = await search(strategy=strategy, write=drawing(letters), **sizes)
    assert context.num_spent == len(context.nodes) - 1 <= sizes["budget"]
    assert 1 <= len(set(chosen)) == len(chosen) <= sizes["results"]
    assert not any(node.children for node in context.nodes if node.has_ended)


@stepwise
async def test_the_default_sizes_reach_the_end_and_beat_best_of_n(strategy):
    scores = {strategy: [], "best_of_n": []}
    for seed, name in itertools.product(range(30), scores):
        write = drawing(LETTERS, seed)
        _, [chosen] = await search(walk, strategy=name, depth=8, seed=seed, write=write)
        assert chosen.has_ended
        scores[name].append(chosen.value)
    assert fmean(scores[strategy]) > fmean(scores["best_of_n"]) + 2


@pytest.mark.parametrize("strategy", sorted({*STEERING} - {"weave"}))  # which has its own
async def test_depth_1100_needs_no_recursion(strategy):
    sizes = {"budget": 2200, "round_budget": 1, "n_expand": 1, "beam_width": 1}
    _, [chosen] = await search(len, strategy=strategy, depth=1100, **sizes)
    assert len(chosen.text) == 1100


@stepwise
async def test_results_part_in_their_first_half_unless_diversity_is_off(strategy):
    longest = {0: 0, 0.5: 0}
    for seed, diversity in itertools.product(range(10), longest):
        sizes = {"depth": 8, "results": 3, "diversity": diversity}
        _, chosen = await search(walk, strategy=strategy, write=drawing(LETTERS, seed), **sizes)
        assert [node.has_ended for node in chosen] == [True] * 3
        for a, b in itertools.combinations(chosen, 2):
            shared = max(i for i in range(9) if a.text[:i] == b.text[:i])
            longest[diversity] = max(longest[diversity], shared)
    assert longest[0.5] <= 4
    assert longest[0] >= 7


@every_strategy
async def test_a_row_stops_at_its_target(strategy):
    def value(text):
        return 1.0 if text.endswith(".") else 0.0

    sizes = {"strategy": strategy, "write": drawing("ab."), "depth": 20, "budget": 400}
    whole, _ = await search(value, **sizes)
    context, [chosen] = await search(value, target=1.0, **sizes)
    assert (chosen.value, chosen.has_ended) == (1.0, True)
    assert context.num_spent <= min(20, whole.num_spent)


@every_strategy
async def test_a_response_at_the_target_beats_a_better_beginning(strategy):
    def value(text):
        return 1.0 if text.endswith(".") else 2.0

    _, [chosen] = await search(value, strategy=strategy, write=lambda _, i: ".a"[i % 2], target=1.0)
    assert chosen.value == 1


async def test_best_of_n_keeps_the_best_whole_responses():
    context, chosen = await search(strategy="best_of_n", depth=3, budget=10, results=2)
    responses = [node.text for node in context.nodes[1:]]
    assert [len(text) for text in responses] == [3] * 10
    assert [node.text for node in chosen] == sorted(responses, key=noise, reverse=True)[:2]


async def test_equal_responses_are_results_only_to_make_up_the_number():
    sizes = {"strategy": "best_of_n", "depth": 1, "budget": 4, "write": lambda _, i: "aaab"[i]}
    for results, expected in ((2, ["a", "b"]), (3, ["a", "b", "a"])):
        _, chosen = await search({"a": 1, "b": 0}.get, results=results, **sizes)
        assert [node.text for node in chosen] == expected
