"""Shuttle: spend a row's budget at the steps that turn out to be hard.

It is a stack search, as in sequential decoding. Nodes of different depths are compared after
taking off what a good step gains, and that bar is learnt from the row's own steps.
"""

import bisect
import math
from collections import Counter

from loomwork.orchestrator.context import Context
from loomwork.orchestrator.strategies.subtrees import Rounds, in_subtrees
from loomwork.orchestrator.tree import Node

_MAX_STEPS_BACK = 2
_MIN_WIDTH = 2  # a budget too small for it steers only the opening, since one child is no choice
_WAVES = 3  # in which the children that a good step should take are asked for
# In standard deviations of the gains: what a node is credited for each step of its depth, and what
# it loses by having had a step's even share of the budget in children.
_DEPTH_CREDIT = 0.1
_FATIGUE = 0.5


async def shuttle(context: Context) -> list[Node]:
    return await in_subtrees(context, _rounds)


async def _rounds(context: Context, budget: int) -> Rounds:
    settings = context.settings
    num_missing = math.ceil(settings.results / settings.subtrees)
    search = _Search(context, budget, keep=num_missing)
    while search.budget:
        node, wanted = search.choose()
        if steps_to_go := search.steps_to_go(node):
            await search.expand(node, max(1, min(round(wanted), search.budget - steps_to_go + 1)))
            yield search.levels[-1]
            continue
        yield [node]
        if not node.rejected_by:
            if settings.target is None:
                return
            num_missing -= node.value >= settings.target
        if not num_missing or search.budget < _MIN_WIDTH * node.depth:
            return
        search = _Search(context, search.budget, keep=num_missing)


class Gains:
    """What steps have added to their parents' scores. One that was screened out ranks last."""

    def __init__(self) -> None:
        self._known: list[float] = []
        self._count = 0
        self._sum = self._sum_of_squares = 0.0

    def add(self, gain: float) -> None:
        self._count += 1
        if math.isfinite(gain):
            bisect.insort(self._known, gain)
            self._sum += gain
            self._sum_of_squares += gain * gain

    def can_judge(self, tries: float) -> bool:
        """Whether there are enough to tell the best of so many, and some are better than others."""
        if self._count < tries or not self._known:
            return False
        return self._known[0] < self._known[-1] or len(self._known) < self._count

    def bar(self, tries: float) -> float:
        """The gain that one step in `tries` reaches."""
        rank = min(math.ceil(self._count / tries), len(self._known))
        return self._known[-rank] if rank else 0.0

    def tries_for(self, bar: float) -> float:
        """Fewer than the bar was set for, where many steps tie at it."""
        return self._count / (len(self._known) - bisect.bisect_left(self._known, bar))

    @property
    def deviation(self) -> float:
        n = len(self._known) or 1
        return math.sqrt(max(0, self._sum_of_squares / n - (self._sum / n) ** 2))


class _Search:
    def __init__(self, context: Context, budget: int, keep: int) -> None:
        self.budget = budget
        self.levels = [[context.root]]  # by depth
        self._context = context
        self._max_depth = max(1, budget // _MIN_WIDTH)
        self._width = budget / self.steps_to_go(context.root)
        self._target = math.inf if context.settings.target is None else context.settings.target
        self._keep = keep
        self._gains = Gains()  # but not those of first steps, since the root has no score
        self._tries: Counter[Node] = Counter()

    def steps_to_go(self, node: Node) -> int:
        return min(self._context.steps_left(node), self._max_depth - node.depth)

    def choose(self) -> tuple[Node, float]:
        """The node to expand, and by about how many children. One with no steps to go is final."""
        levels, gains, has_target = self.levels, self._gains, self._target < math.inf
        leader = max(levels[-1], key=lambda node: node.value)
        if not leader.parent:
            return leader, 1 if has_target else self._width
        recent = [
            node
            for level in levels[max(1, leader.depth - _MAX_STEPS_BACK) :]
            for node in level
            if not node.is_screened_out and self.steps_to_go(node) <= self.budget
            if not (node.has_ended and node.value < leader.value)
        ]
        if leader.value >= self._target or not recent:
            return leader, 1
        if any(node.value >= self._target for node in recent):  # a step need only hold that score
            roots = levels[0] if leader.depth <= _MAX_STEPS_BACK else []
            best = self._most_promising([*roots, *filter(self._may_hold, recent)], bar=0)
            return best, self._tries[best] / _WAVES

        num_levels, num_made = self.steps_to_go(leader.parent), len(levels[-1])
        tries = max(1, self.budget / num_levels)
        bar, is_known = gains.bar(tries), gains.can_judge(tries)
        missing = (self.budget + num_made) / num_levels - num_made  # of this level's even share
        if missing > 0 and self.budget >= num_levels and not (is_known and leader.depth > 1):
            wanted = num_made / _WAVES if has_target else missing
            if leader.depth == 1:
                return leader.parent, wanted
            return self._most_promising(levels[-2], bar), min(wanted, tries / _WAVES)
        wanted = gains.tries_for(bar) if is_known else tries
        return self._most_promising(recent, bar), wanted / _WAVES

    async def expand(self, parent: Node, n: int) -> None:
        self.budget -= n
        self._tries[parent] += n
        children = await self._context.generate(parent, n)
        if parent.depth + 1 == len(self.levels):
            self.levels.append([])
        level = self.levels[parent.depth + 1]
        await self._context.score(children, keep=self._keep, rivals=level)
        level += children
        for child in children if parent.parent else ():
            self._gains.add(self._worth(child) - self._worth(parent))

    def _most_promising(self, nodes: list[Node], bar: float) -> Node:
        deviation = self._gains.deviation
        per_step, per_try = bar - _DEPTH_CREDIT * deviation, _FATIGUE * deviation / self._width

        def promise(node: Node) -> tuple[float, int, float]:
            charges = per_step * node.depth + per_try * self._tries[node]
            return self._worth(node) - charges, node.depth, node.value

        return max(nodes, key=promise)

    def _may_hold(self, node: Node) -> bool:
        return not node.has_ended or node.value >= self._target

    def _worth(self, node: Node) -> float:
        """The root has no score. It competes only where the aim is to hold the target."""
        return min(node.value, self._target) if node.parent else self._target
