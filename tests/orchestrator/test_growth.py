"""A search's own work for each node stays level as its tree grows. Work is counted in lines run."""

import sys

import pytest

from loomwork.orchestrator.settings.search import STEERING
from tests.support.toy_search import search


async def lines_per_node(within="", **settings):
    count = 0

    def trace(frame, event, _):
        nonlocal count
        count += event == "line"
        return trace if f"loomwork/orchestrator/{within}" in frame.f_code.co_filename else None

    sys.settrace(trace)
    try:
        context, _ = await search(**settings)
    finally:
        sys.settrace(None)
    return count / len(context.nodes)


@pytest.mark.parametrize("strategy", [*STEERING, "best_of_n"])
async def test_a_wider_tree_with_a_target_that_it_never_reaches(strategy):
    def sizes(width):
        by_strategy = {"weave": {"beam_width": width}, "beam": {"beam_width": 2 * width}}
        by_strategy["mcts"] = {"round_budget": 8 * width}
        return by_strategy.get(strategy, {"budget": 64 * width})

    usual, wider = [
        await lines_per_node(strategy=strategy, depth=8, target=99.0, **sizes(width))
        for width in (2, 20)
    ]
    assert wider < 1.3 * usual


@pytest.mark.parametrize("strategy", STEERING)
async def test_a_deeper_tree_costs_the_strategy_no_more(strategy):
    """The prefix that each request carries is the context's work, and does grow."""
    usual, deeper = [
        await lines_per_node("strategies", strategy=strategy, depth=depth, target=99.0)
        for depth in (8, 80)
    ]
    assert deeper < 1.3 * usual
