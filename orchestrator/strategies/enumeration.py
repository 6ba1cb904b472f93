"""List the most probable completions, by best-first search over tokens in batches.

A batch is chosen from the frontier alone, and all of its replies are in before the next result is
emitted. So the search does not depend on the order of replies.
"""

import math
from collections import defaultdict
from typing import Any

from msgspec.structs import replace

from loomwork.clients.errors import RowError
from loomwork.clients.tasks import gather
from loomwork.orchestrator.context import Context
from loomwork.orchestrator.logspace import logsumexp
from loomwork.orchestrator.settings.enumeration import LIST_SIZES
from loomwork.orchestrator.strategies.frontier import Entry, Frontier, Limit, Path, Rest
from loomwork.orchestrator.tree import Node

# A batch looks this many entries down the frontier, and more for each result that is missing.
# What it takes from further down is mostly never needed.
_MIN_REACH = 32
_REACH_PER_RESULT = 1.0
# It also stops at entries that are less likely than its first by this factor for each of those.
_ODDS_PER_RESULT = 10
# A first list is as long as this, times the results that are wanted and the node's probability.
_TOKENS_PER_SHARE = 10
# Results are scored and journalled in groups of this size.
_GROUP = 64


async def enumerate_completions(context: Context) -> list[Node]:
    search = _Enumeration(context, await context.max_next_tokens())
    batch = [Rest(0.0, (), 1.0, context.root)]
    while batch:
        await search.expand(batch)
        await search.emit_ended()
        batch = search.take_batch()
    await search.emit_ended(is_last_call=True)
    context.keeps_order = True
    context.details.update(search.account())
    if not (results := search.ranked()):
        raise RowError(f"no completion was found; the limit was {context.details['ended_by']}")
    await gather(context.score(results[i : i + _GROUP]) for i in range(0, len(results), _GROUP))
    return results


class _Enumeration:
    def __init__(self, context: Context, max_count: int) -> None:
        self._context = context
        self._settings = settings = context.settings
        self._sizes = [size for size in LIST_SIZES if size <= max_count]
        self._frontier = Frontier(settings.frontier, settings.min_probability, max_count)
        self._nodes: dict[str, Node] = {}  # of each text's likeliest path
        self._logprobs: dict[str, list[float]] = defaultdict(list)  # of all its paths
        self._empty_mass = 0.0
        self._start = context.root.text.strip()
        self._unexplored_cost: float | None = None  # the least that the budget left open

    async def expand(self, batch: list[Rest]) -> None:
        groups: dict[int, list[Rest]] = defaultdict(list)
        # The large group of short lists goes first, or a server spends a step on a few long ones.
        for rest in sorted(batch, key=self._list_size):
            groups[self._list_size(rest)].append(rest)
        replies = await gather(
            self._context.next_tokens([rest.node for rest in group], count)
            for count, group in groups.items()
        )
        for (count, group), lists in zip(groups.items(), replies, strict=True):
            for rest, steps in zip(group, lists, strict=True):
                self._frontier.add(rest, steps, count)
        self._frontier.settle()

    async def emit_ended(self, *, is_last_call: bool = False) -> None:
        """Up to the first entry that could still lead to a better one, or at the last past it."""
        entries, num_seen = self._frontier.entries, 0
        passed: list[Entry] = []
        for entry in entries:
            if not self._num_missing:
                break
            if isinstance(entry, Rest) or entry.completion is None:
                if not is_last_call:
                    break
                passed.append(entry)
                self._unexplored_cost = passed[0].cost
            elif entry.completion == self._start:
                self._empty_mass += entry.mass
            else:
                await self._emit(entry, entry.completion)
            num_seen += 1
        entries[:num_seen] = passed

    def take_batch(self) -> list[Rest]:
        settings, entries, num_missing = self._settings, self._frontier.entries, self._num_missing
        room = min(settings.batch, settings.budget - self._context.num_spent)
        reach = _MIN_REACH + int(_REACH_PER_RESULT * num_missing)
        batch: list[Rest] = []
        ended: list[Entry] = []
        new_texts: set[str] = set()
        max_gap = math.log(_ODDS_PER_RESULT * max(1, num_missing))
        for entry in entries[:reach]:
            # Nothing that lies below enough completions can make the list.
            if len(batch) >= room or len(new_texts) == num_missing:
                break
            if entry.cost > entries[0].cost + max_gap:
                break
            if isinstance(entry, Rest):
                batch.append(entry)
            elif entry.completion is None:
                node = self._context.attach(entry.parent, entry.step)
                batch.append(Rest(entry.cost, entry.token_ids, entry.mass, node))
            else:
                ended.append(entry)
                if entry.completion != self._start and entry.completion not in self._nodes:
                    new_texts.add(entry.completion)
        entries[: len(batch) + len(ended)] = ended
        return batch

    def ranked(self) -> list[Node]:
        return [self._nodes[text] for text in sorted(self._nodes, key=self._total, reverse=True)]

    def account(self) -> dict[str, Any]:
        frontier, totals = self._frontier, list(map(self._total, self._nodes))
        queued_mass = math.fsum([entry.mass for entry in frontier.entries])
        costs = dict(frontier.dropped_costs)
        if self._unexplored_cost is not None:
            costs["budget"] = self._unexplored_cost
        culprit = min(costs, key=costs.__getitem__, default=None)
        num_certain = sum([-total <= costs[culprit] for total in totals]) if culprit else math.inf
        is_certain = num_certain >= self._settings.results
        # Of several, it is the one to relax first in order to get more.
        limits: tuple[Limit, ...] = "budget", "frontier", "min_probability", "top_k"
        limit = next((each for each in limits if each in costs), "exhausted")
        return {
            "remaining_mass": queued_mass + frontier.dropped_mass,
            "mass": {
                "results": math.fsum(map(math.exp, totals)),
                "empty": self._empty_mass,
                "frontier": queued_mass,
                "dropped": frontier.dropped_mass,
            },
            "uncertain_from": None if is_certain else num_certain + 1,
            "uncertain_because": None if is_certain else culprit,
            "ended_by": limit if self._num_missing else None,
        }

    @property
    def _num_missing(self) -> int:
        return self._settings.results - len(self._nodes)

    def _total(self, text: str) -> float:
        return logsumexp(self._logprobs[text])

    def _list_size(self, rest: Rest) -> int:
        wanted = max(len(rest.listed) + 1, _TOKENS_PER_SHARE * self._settings.results * rest.mass)
        return next((size for size in self._sizes if size >= wanted), self._sizes[-1])

    async def _emit(self, path: Path, text: str) -> None:
        if text not in self._nodes:
            step = replace(path.step, keep=0, text=text)
            self._nodes[text] = self._context.attach(path.parent, step)
            written = path.parent.text[: path.step.keep] + path.step.text
            lead = written[: len(written) - len(written.lstrip())]
            self._nodes[text].details = {"lead": lead}
            for each in self._nodes[text].lineage():
                each.state = "committed"
        node, logprobs = self._nodes[text], self._logprobs[text]
        logprobs.append(-path.cost)
        node.logprob, node.details = (
            self._total(text),
            {**(node.details or {}), "paths": len(logprobs)},
        )
        await self._context.emit(
            "completion",
            node=node.id,
            text=text,
            logprob=-path.cost,
            finish=path.step.finish,
            paths=len(logprobs),
        )
