"""What is particular to beam search, the particle filter and MCTS."""

import itertools
import math
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loomwork.orchestrator.strategies.mcts import Arm, descend
from loomwork.orchestrator.strategies.particle import Particle, advance, resample, weigh
from tests.support.toy_search import drawing, noise, search, toy_context


@pytest.mark.parametrize("width", [1, 2, 3])
async def test_beam_expands_the_best_of_each_depth(width):
    context, [chosen] = await search(strategy="beam", depth=4, beam_width=width, n_expand=3)
    for depth in (1, 2, 3):
        level = sorted((n for n in context.nodes if n.depth == depth), key=lambda n: -n.value)
        assert [len(node.children) for node in level] == [3] * width + [0] * 2 * width
    assert chosen.value == max(node.value for node in context.nodes if node.has_ended)


async def test_subtrees_keep_a_line_that_one_beam_would_drop():
    def value(text):  # the best end lies under the worst beginning
        return -ord(text[0]) + 1000 * (len(text) == 3 and text[0] > "b")

    sizes = {"strategy": "beam", "depth": 3, "n_expand": 2}
    one, [alone] = await search(value, beam_width=2, **sizes)
    several, [apart] = await search(value, subtrees=2, **sizes)
    assert (alone.text[0], apart.text[0], one.num_spent) == ("a", "c", several.num_spent)


async def test_a_response_that_has_ended_keeps_its_place_in_the_beam():
    sizes = {"strategy": "beam", "depth": 3, "write": lambda parent, i: ".abc"[i + parent.depth]}
    context, [chosen] = await search(lambda text: text == ".", beam_width=2, n_expand=2, **sizes)
    assert (chosen.text, context.num_spent) == (".", 4 + 2 + 2)


@pytest.mark.parametrize("resample_after", [(), (1,), (1, 2)])
async def test_weighted_particles_follow_the_model_tilted_by_the_score(resample_after):
    context = toy_context(depth=3, write=drawing("ab."), temperature=1.0)
    particles = [Particle(context.root)] * 10_000
    for step in (1, 2, 3):
        particles = await advance(context, particles)
        weights = weigh(particles, 1.0)
        if step in resample_after:
            particles = resample(particles, weights, 0.3)
    found = Counter()
    for each, weight in zip(particles, weights, strict=True):
        found[each.node.text] += weight
    texts = {"".join("".join(p).partition(".")[:2]) for p in itertools.product("ab.", repeat=3)}
    exact = {text: 3 ** -len(text) * math.exp(noise(text)) for text in texts}
    total = sum(exact.values())
    assert found == pytest.approx({text: p / total for text, p in exact.items()}, abs=0.02)


@given(st.lists(st.floats(-9, 9), min_size=1, max_size=9), st.floats(0.01, 0.99))
async def test_resampling_gives_each_its_expected_copies_rounded(scores, u):
    context = toy_context(lambda text: scores[ord(text) - 97])
    particles = list(map(Particle, await context.expand(context.root, len(scores))))
    weights = weigh(particles, 2.0)
    copies = Counter(each.node for each in resample(particles, weights, u))
    for each, weight in zip(particles, weights, strict=True):
        assert abs(copies[each.node] - weight * len(scores)) < 1


@pytest.mark.parametrize(("spread", "expected"), [(0.01, [1, 1, 1, 1]), (9.0, [0, 0, 0, 4])])
async def test_particles_are_resampled_only_once_their_weights_are_uneven(spread, expected):
    context, _ = await search(
        lambda text: spread * ord(text[0]), strategy="particle", depth=2, particles=4
    )
    assert [len(node.children) for node in context.root.children] == expected


def test_uct_trades_the_mean_against_the_visits_and_widens_by_their_root():
    often, seldom = Arm(None, mean=1.0, visits=14), Arm(None, mean=0.0, visits=1)
    root = Arm(None, visits=15, expansions=3, arms=[often, seldom])
    tipping = 1 / (math.sqrt(math.log(15)) * (1 - 1 / math.sqrt(14)))
    assert descend(root, 0.99 * tipping, 0.5) == [root, often]
    assert descend(root, 1.01 * tipping, 0.5) == [root, seldom]
    root.visits = 16
    assert descend(root, tipping, 0.5) == [root]


async def test_mcts_leaves_a_beginning_that_leads_nowhere():
    def value(text):
        return {"a": 1, "b": 0}.get(text, 5 if text[0] == "b" else -5)

    _, [chosen] = await search(value, strategy="mcts", depth=4, n_expand=2, round_budget=8)
    assert chosen.text[0] == "b"


@pytest.mark.parametrize("strategy", ["mcts", "shuttle", "beam"])
async def test_the_unit_of_the_scores_changes_nothing(strategy):
    plain, _ = await search(strategy=strategy)
    scaled, _ = await search(lambda text: 64 * noise(text), strategy=strategy)
    assert [node.text for node in plain.nodes] == [node.text for node in scaled.nodes]
