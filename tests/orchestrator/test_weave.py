import math
from collections import Counter
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loomwork.orchestrator import hashing
from loomwork.orchestrator.settings.search import SearchSettings
from loomwork.orchestrator.strategies.weave import Odds
from loomwork.orchestrator.tree import Node, Score, Step
from tests.support.toy_search import noise, search

P = (0.40, 0.30, 0.15, 0.05, 0.06, 0.04)
SECOND_PLACE = (0.305, 0.300, 0.188, 0.069, 0.082, 0.056)
TEMPERATURE = 0.5


@cache
def settings_at(temperature):
    return SearchSettings(temperature=temperature)


def fixed_tree(shape, seed=0, temperature=TEMPERATURE):
    """`shape` is nested lists of the leaves' scores. Inner nodes' own scores must not matter."""
    root = Node(0, b"", None, Step(0, "", []))
    odds = Odds(
        root, settings_at(temperature), lambda node, purpose: hashing.uniform(seed, node.id)
    )
    nodes, leaves = [root], []

    def grow(parent, branches):
        for branch in branches:
            nodes.append(parent.add_child(len(nodes), b"", Step(0, "", [])))
            nodes[-1].score = Score(7.0 if isinstance(branch, list) else branch)
        odds.add_children(parent)
        for child, branch in zip(parent.children, branches, strict=True):
            grow(child, branch) if isinstance(branch, list) else leaves.append(child)

    grow(root, shape)
    return odds, leaves


def test_leaves_are_drawn_without_replacement_in_proportion_to_their_odds():
    a, b, c, d, e, f = (TEMPERATURE * math.log(p) for p in P)
    pairs, n = Counter(), 20_000
    for seed in range(n):
        odds, leaves = fixed_tree([[a, [b, c]], d, [e, f]], seed)
        pairs[tuple(leaves.index(leaf) for leaf in odds.ranked(leaves)[:2])] += 1 / n
    for i in range(6):
        assert sum(pairs[i, j] for j in range(6)) == pytest.approx(P[i], abs=0.012)
        assert sum(pairs[j, i] for j in range(6)) == pytest.approx(SECOND_PLACE[i], abs=0.012)
        for j in set(range(6)) - {i}:
            assert pairs[i, j] == pytest.approx(P[i] * P[j] / (1 - P[i]), abs=0.01)


shapes = st.recursive(st.floats(-50, 50), lambda inner: st.lists(inner, min_size=1, max_size=4))


@given(st.lists(shapes, min_size=1, max_size=4), st.integers(0, 1000))
def test_children_share_their_parents_probability_and_one_has_its_value(shape, seed):
    odds, leaves = fixed_tree(shape, seed)
    values = odds.values(leaves, [*leaves[0].lineage()][-1])
    for parent, (phi, value) in values.items():
        if parent.children:
            total = sum(math.exp(values[child][0] - phi) for child in parent.children)
            assert total == pytest.approx(1)
            assert max(values[child][1] for child in parent.children) == value


@given(st.lists(shapes, min_size=1, max_size=4), st.integers(0, 1000), st.sampled_from([0, 0.25]))
def test_a_draw_under_a_node_has_the_order_of_a_draw_from_the_root(shape, seed, temperature):
    odds, leaves = fixed_tree([[-math.inf, -math.inf, -math.inf], *shape], seed, temperature)
    for top in (*leaves[-1].lineage(), leaves[0].parent):
        below = [leaf for leaf in leaves if top in leaf.lineage()]
        assert odds.ranked(below, under=top) == odds.ranked(below)


@pytest.mark.parametrize("temperature", [0, 0.25])
@pytest.mark.parametrize("bad", [math.nan, -math.inf])
def test_a_score_that_is_no_number_never_wins(bad, temperature):
    for seed in range(50):
        odds, leaves = fixed_tree([bad, [bad, -3.0], [bad, bad]], seed, temperature)
        assert odds.ranked(leaves)[0].value == -3.0


async def test_a_search_ends_when_every_score_is_minus_infinity():
    context, chosen = await search(lambda text: -math.inf, budget=20, beam_width=2)
    assert (len(context.nodes), len(chosen)) == (21, 1)


@given(
    budget=st.integers(1, 60),
    round_budget=st.integers(1, 12),
    n_expand=st.integers(1, 5),
    beam_width=st.integers(1, 4),
    max_lookahead=st.integers(1, 3),
    temperature=st.sampled_from([0, 0.25, 3]),
    depth=st.sampled_from([1, 3, 100]),
)
async def test_the_budget_is_spent_exactly_unless_the_tree_is_exhausted(depth, **settings):
    context, [chosen] = await search(depth=depth, **settings)
    live = [node for node in context.nodes if not node.children and node.state != "pruned"]
    num_made = len(context.nodes) - 1
    assert num_made <= settings["budget"]
    assert num_made == settings["budget"] or all(leaf.has_ended for leaf in live)
    assert chosen in live
    assert not any(node.children for node in context.nodes if node.has_ended)


def shape_of(context, chosen):
    return [(node.text, node.state) for node in context.nodes], [node.text for node in chosen]


@pytest.mark.parametrize("seed", range(5))
async def test_shifting_all_scores_changes_nothing_and_the_seed_does(seed):
    settings = {"budget": 40, "beam_width": 2, "temperature": 1}
    plain = shape_of(*await search(seed=seed, **settings))
    assert shape_of(*await search(lambda text: noise(text) + 100, seed=seed, **settings)) == plain
    assert shape_of(*await search(seed=seed + 100, **settings)) != plain


async def test_at_temperature_zero_it_expands_the_best_and_commits_by_the_best_below():
    scores = {"a": 2, "b": 1, "aa": -5, "ab": -6, "ba": 0, "bb": 0.5}
    context, [chosen] = await search(
        scores.get, depth=2, budget=6, round_budget=6, n_expand=2, temperature=0
    )
    assert [node.text for node in context.nodes[1:]] == ["a", "b", "aa", "ab", "ba", "bb"]
    assert [node.text for node in context.nodes if node.state == "pruned"] == ["a", "aa", "ab"]
    assert chosen.text == "bb"


async def test_lookahead_is_bounded_by_the_round():
    context, _ = await search(len, depth=9, budget=6, round_budget=99, n_expand=2, max_lookahead=1)
    assert [node.depth for node in context.nodes[1:]] == [1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize("seed", range(10))
async def test_a_committed_branch_that_turns_out_badly_loses(seed):
    def value(text):
        return {"a": 5, "b": 0}.get(text, -50 if text[0] == "a" else 50)

    settings = {"budget": 6, "round_budget": 4, "n_expand": 2, "beam_width": 2, "max_lookahead": 1}
    _, [chosen] = await search(value, depth=2, seed=seed, **settings)
    assert chosen.value == 50


async def test_depth_1100_needs_no_recursion():
    _, [chosen] = await search(depth=1100, budget=1100, round_budget=1, n_expand=1)
    assert chosen.text == "a" * 1100


async def test_the_default_sizes_reach_the_end_of_a_response():
    for seed in range(20):
        _, [chosen] = await search(depth=8, seed=seed)  # 256 tokens in steps of 32
        assert chosen.has_ended
