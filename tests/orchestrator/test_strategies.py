"""The contract of every strategy, and what is particular to best-of-N."""

import pytest

from loomwork.orchestrator.strategies import STRATEGIES
from tests.support.toy_search import noise, search


@pytest.mark.parametrize("strategy", STRATEGIES)
async def test_reordering_replies_changes_nothing(strategy):
    outcomes = set()
    for _ in range(10):
        context, chosen = await search(strategy=strategy, jitter=9, budget=50, results=3)
        nodes = frozenset((node.id, node.key, node.text, node.state) for node in context.nodes)
        outcomes.add((nodes, tuple(node.id for node in chosen)))
    assert len(outcomes) == 1


@pytest.mark.parametrize("strategy", STRATEGIES)
async def test_it_returns_as_many_scored_leaves_as_asked_for(strategy):
    context, chosen = await search(strategy=strategy, depth=3, budget=40, results=3, beam_width=1)
    assert len(set(chosen)) == 3
    assert all(node.score and not node.children for node in chosen)
    assert len(context.nodes) - 1 <= 40


async def test_best_of_n_keeps_the_best_whole_responses():
    context, chosen = await search(strategy="best_of_n", depth=3, budget=10, results=2)
    responses = [node.text for node in context.nodes[1:]]
    assert [len(text) for text in responses] == [3] * 10
    assert [node.text for node in chosen] == sorted(responses, key=noise, reverse=True)[:2]
