"""Weave, from MiniHF: look ahead best-first under a beam, then commit one step by a Gumbel draw."""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator

from loomwork.orchestrator.context import Context
from loomwork.orchestrator.logspace import logsumexp
from loomwork.orchestrator.settings.search import SearchSettings
from loomwork.orchestrator.strategies.gumbel import condition_on_max, gumbel, log_softmax
from loomwork.orchestrator.strategies.results import at_target, commit, varied
from loomwork.orchestrator.tree import Node


async def weave(context: Context) -> list[Node]:
    settings = context.settings
    odds = Odds(context.root, settings, context.uniform)
    beam, budget, max_depth = [context.root], settings.budget, settings.max_lookahead
    while budget and any(not leaf.has_ended for leaf in _leaves(beam)):
        budget -= await _explore(context, odds, beam, min(budget, settings.round_budget), max_depth)
        if results := at_target(context):
            return commit(context, results)
        children = (child for node in beam for child in node.children or [node])
        candidates = odds.ranked(children, under=_common_ancestor(beam))
        beam = varied(candidates, settings, settings.beam_width)
        for node in beam:
            node.state = "committed"
        for node in _subtrees(set(candidates).difference(beam)):
            node.state = "pruned"
        max_depth += 1
    # Pruned leaves make up the number when a narrow beam has left too few.
    leaves = sorted(odds.ranked(_leaves([context.root])), key=lambda leaf: leaf.state == "pruned")
    return varied(leaves, settings, settings.results)


async def _explore(
    context: Context, odds: "Odds", beam: list[Node], budget: int, max_depth: int
) -> int:
    """One round of expansions under the beam. Returns the number of nodes made."""
    queue: list[tuple[bool, float, int, Node]] = []

    def enqueue(leaves: Iterable[Node]) -> None:
        for leaf in leaves:
            if not leaf.has_ended and leaf.depth < max_depth:
                entry = leaf.state != "committed", -odds.priority(leaf), leaf.id, leaf
                heapq.heappush(queue, entry)

    enqueue(_leaves(beam))
    num_made = 0
    while queue and num_made < budget and not at_target(context):
        parent = heapq.heappop(queue)[-1]
        children = await context.expand(parent, min(context.settings.n_expand, budget - num_made))
        num_made += len(children)
        odds.add_children(parent)
        enqueue(children)
    return num_made


class Odds:
    """Each node's logit, backed up from its leaves, and its permanent Gumbel draw.

    At temperature 0 the logit is the score, the back-up is a maximum and there is no noise.
    """

    def __init__(
        self, root: Node, settings: SearchSettings, uniform: Callable[[Node, str], float]
    ) -> None:
        self._temperature = settings.temperature
        self._is_mean = settings.backup == "mean"
        self._redraws = settings.redraw
        self._uniform = uniform
        self._root = root
        self._logits = {root: 0.0}
        self._noise = {root: 0.0}
        self._stale: dict[int, set[Node]] = {}  # by depth: those whose children's logits changed

    def add_children(self, parent: Node) -> None:
        for child in parent.children:
            logit = child.value / (self._temperature or 1)
            self._logits[child] = -math.inf if math.isnan(logit) else min(logit, 1e300)
            self._noise[child] = self._draw(child, "weave")
        self._stale.setdefault(parent.depth, set()).add(parent)

    def priority(self, node: Node) -> float:
        """Of a leaf."""
        noise = self._draw(node, "look ahead") if self._redraws else self._noise[node]
        return self._logits[node] + noise

    def ranked(self, nodes: Iterable[Node], under: Node | None = None) -> list[Node]:
        """Nodes of which none is above another, in the order of a draw without replacement.

        What lies above an ancestor of them all has no say in that order, unless it leaves them no
        chance at all. So a round need not pay for the depth that has been committed.
        """
        nodes, top = list(nodes), under or self._root
        self._back_up(top)
        if self._logits[top] == -math.inf:
            top = self._root
        if not self._temperature:
            return sorted(nodes, key=lambda node: (-self._logits[node], node.id))
        values = self.values(nodes, top)
        return sorted(nodes, key=lambda node: (-values[node][1], node.id))

    def values(self, nodes: Iterable[Node], top: Node) -> dict[Node, tuple[float, float]]:
        """The log-probability and conditioned Gumbel value of each node from `top` down to them."""
        self._back_up(top)
        values = {top: (0.0, 0.0)}
        for node in nodes:
            parents = []
            while node not in values:
                assert node.parent
                node = node.parent
                parents.append(node)
            for parent in reversed(parents):
                phi, bound = values[parent]
                children = parent.children
                phis = [phi + share for share in log_softmax([self._logits[c] for c in children])]
                perturbed = [p + self._noise[c] for p, c in zip(phis, children, strict=True)]
                pairs = zip(phis, condition_on_max(perturbed, bound), strict=True)
                values.update(zip(children, pairs, strict=True))
        return values

    def _back_up(self, top: Node) -> None:
        """Bring the logits up to date, from the leaves to the depth of `top`."""
        for depth in range(max(self._stale, default=-1), top.depth - 1, -1):
            for node in self._stale.pop(depth, ()):
                logits = [self._logits[child] for child in node.children]
                self._logits[node] = logsumexp(logits) if self._temperature else max(logits)
                if self._is_mean and self._temperature:
                    self._logits[node] -= math.log(len(logits))
                if node.parent:
                    self._stale.setdefault(depth - 1, set()).add(node.parent)

    def _draw(self, node: Node, purpose: str) -> float:
        return gumbel(self._uniform(node, purpose)) if self._temperature else 0.0


def _common_ancestor(nodes: Iterable[Node]) -> Node:
    level = set(nodes)
    while len(level) > 1:
        depth = max(node.depth for node in level)
        level = {node.parent if node.parent and node.depth == depth else node for node in level}
    return level.pop()


def _subtrees(roots: Iterable[Node]) -> Iterator[Node]:
    stack = list(roots)
    while stack:
        node = stack.pop()
        stack += node.children
        yield node


def _leaves(roots: Iterable[Node]) -> Iterator[Node]:
    return (node for node in _subtrees(roots) if not node.children)
