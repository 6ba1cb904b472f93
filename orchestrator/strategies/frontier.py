"""The token paths that enumerate has seen and not yet taken, and an account of those it drops."""

import math
from typing import Literal, NamedTuple

from loomwork.orchestrator.tree import Node, Step

type Limit = Literal["frontier", "min_probability", "top_k", "budget"]


class Path(NamedTuple):
    """One step past a node. Paths sort by `cost`, and tokens break ties whatever the batch."""

    cost: float  # minus the log-probability
    token_ids: tuple[int, ...]
    mass: float
    parent: Node
    step: Step
    completion: str | None  # its stripped text, if it has ended


class Rest(NamedTuple):
    """All the next tokens of a node that have not been listed. None costs less than `cost`."""

    cost: float
    token_ids: tuple[int, ...]  # the node's own
    mass: float
    node: Node
    listed: frozenset[int] = frozenset()


type Entry = Path | Rest


class Frontier:
    def __init__(self, size: int, min_probability: float, max_count: int) -> None:
        self.entries: list[Entry] = []  # the likeliest first, after `settle`
        self.dropped_mass = 0.0
        self.dropped_costs: dict[Limit, float] = {}  # the least that each limit has dropped
        self._size = size
        self._max_cost = -math.log(min_probability) if min_probability else math.inf
        self._max_count = max_count

    def add(self, rest: Rest, steps: list[Step], count: int) -> None:
        """Put in place of `rest` what came of asking for its node's `count` likeliest tokens."""
        node, cost = rest.node, rest.cost
        assert node.logprob is not None
        before, mass = node.text, math.exp(node.logprob)
        for step in steps:
            assert step.logprob is not None
            token_id, logprob = step.token_ids[0], node.logprob + step.logprob
            own = math.exp(logprob)
            if token_id not in rest.listed:
                # A longer list is another forward pass, whose rounding must not undo the order.
                cost = max(cost, -logprob)
                if cost > self._max_cost:
                    self._drop("min_probability", cost, mass)
                    return
                text = (before[: step.keep] + step.text).strip() if step.finish else None
                self.entries.append(Path(cost, (*rest.token_ids, token_id), own, node, step, text))
            mass -= own
        if len(steps) < count or mass <= 0:  # there are no others
            return
        cost = max(cost, -math.log(mass))
        if cost > self._max_cost:
            self._drop("min_probability", cost, mass)
        elif count >= self._max_count:
            self._drop("top_k", cost, mass)
        else:
            listed = rest.listed.union([step.token_ids[0] for step in steps])
            self.entries.append(Rest(cost, rest.token_ids, mass, node, listed))

    def settle(self) -> None:
        # A sorted list serves as the heap, since both of its ends are needed. Most is in order.
        self.entries.sort()
        if evicted := self.entries[self._size :]:
            self._drop("frontier", evicted[0].cost, sum([entry.mass for entry in evicted]))
            del self.entries[self._size :]

    def _drop(self, limit: Limit, cost: float, mass: float) -> None:
        self.dropped_mass += max(mass, 0.0)
        self.dropped_costs[limit] = min(cost, self.dropped_costs.get(limit, math.inf))
