"""Monte Carlo tree search: UCT with progressive widening, and scores in place of roll-outs.

As in a game, the root moves on by one step after each `round_budget` nodes. Otherwise a budget
would be spent on the opening of a response.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from loomwork.orchestrator.context import Context
from loomwork.orchestrator.strategies.subtrees import Rounds, in_subtrees
from loomwork.orchestrator.tree import Node

_REJECTION = 1.0  # a mean needs a number, so a rejected node counts as this far below the lowest


@dataclass(eq=False, slots=True)
class Arm:
    node: Node
    mean: float = 0.0  # of its own score, and the best new score of each visit since
    visits: int = 1
    expansions: int = 0
    arms: list[Arm] = field(default_factory=list)


async def mcts(context: Context) -> list[Node]:
    return await in_subtrees(context, _rounds)


async def _rounds(context: Context, budget: int) -> Rounds:
    settings, root = context.settings, Arm(context.root)
    low, high = math.inf, -math.inf
    while budget and not root.node.has_ended:
        allowance = settings.round_budget
        while budget and allowance > 0:
            # Scores have no fixed range, so exploration is in units of the range seen so far.
            path = descend(root, settings.exploration * max(0, high - low), settings.widening)
            leaf = path[-1]
            if leaf.node.has_ended:
                back_up(path, leaf.mean)
                allowance -= 1  # so that a round ends, though this costs nothing
                continue
            size = min(settings.n_expand, budget, allowance)
            budget, allowance = budget - size, allowance - size
            children = await context.expand(leaf.node, size)
            sound = [child.value for child in children if not child.rejected_by]
            low, high = min([low, *sound]), max([high, *sound])
            worst = (low if low < math.inf else 0) - _REJECTION
            values = [worst if child.rejected_by else child.value for child in children]
            leaf.arms += map(Arm, children, values)
            leaf.expansions += 1
            back_up(path, max(values))
            yield [_line(root)]
        root = _favourite(root)


def descend(root: Arm, exploration: float, widening: float) -> list[Arm]:
    """To the first arm that has ended, or has had fewer expansions than visits ** widening."""
    path = [root]
    while (arm := path[-1]).expansions >= math.floor(arm.visits**widening):
        scale = exploration * math.sqrt(math.log(arm.visits))
        path.append(max(arm.arms, key=lambda each: each.mean + scale / math.sqrt(each.visits)))
    return path


def back_up(path: list[Arm], value: float) -> None:
    for arm in path:
        arm.visits += 1
        arm.mean += (value - arm.mean) / arm.visits


def _favourite(arm: Arm) -> Arm:
    return max(arm.arms, key=lambda each: (each.mean, each.visits))


def _line(arm: Arm) -> Node:
    while arm.arms:
        arm = _favourite(arm)
    return arm.node
