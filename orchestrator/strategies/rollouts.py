"""Sample responses in steps, and find the first wrong step of each that a gate rejects.

A step is right if a response that passes can be sampled from it, as in Math-Shepherd (Wang et al.,
2023). The first that is not is found by bisection, as in OmegaPRM (Luo et al., 2024).
"""

from dataclasses import dataclass

from loomwork.clients.tasks import gather
from loomwork.orchestrator.context import Context
from loomwork.orchestrator.records import describe_node
from loomwork.orchestrator.strategies.results import by_score, commit, distinct
from loomwork.orchestrator.tree import FINISHED, Node


@dataclass
class _Bisection:
    path: list[Node]  # by depth
    last_right: int
    first_wrong: int

    @property
    def middle(self) -> Node:
        return self.path[(self.last_right + self.first_wrong) // 2]

    @property
    def is_done(self) -> bool:
        return self.first_wrong - self.last_right == 1


async def rollouts(context: Context) -> list[Node]:
    settings = context.settings
    [first] = await _roll_out(context, [context.root], settings.subtrees)
    for node in filter(_passes, first):
        node.details = {"first_wrong_step": None}
    # With no response that passes, every step would be called wrong, and so may the gold answer be.
    wrong = [node for node in first if _is_wrong(node)] if any(map(_passes, first)) else []
    searches = [_Bisection([*node.lineage()][::-1], 0, node.depth) for node in wrong]
    while searches:
        for search in searches:
            if search.is_done:
                search.path[-1].details = {"first_wrong_step": search.first_wrong}
        searches = [search for search in searches if not search.is_done]
        room = (settings.budget - context.num_spent) // settings.n_expand
        searches = searches[:room]
        outcomes = await _roll_out(context, [each.middle for each in searches], settings.n_expand)
        # Probes that the budget or max_tokens cut short decide nothing.
        decided = []
        for search, ends in zip(searches, outcomes, strict=True):
            if any(map(_passes, ends)):
                search.last_right = search.middle.depth
            elif all(node.has_ended for node in ends) and any(map(_is_wrong, ends)):
                search.first_wrong = search.middle.depth
            else:
                continue
            decided.append(search)
        searches = decided
    passing = by_score(filter(_passes, context.nodes))
    results = distinct(passing, settings.results, settings.diversity)
    return commit(context, results or sorted(first, key=lambda node: node.has_ended)[:1])


async def _roll_out(context: Context, parents: list[Node], n: int) -> list[list[Node]]:
    """`n` responses from each, all a step at a time, so that node ids do not depend on timing."""
    families = await gather(context.generate(parent, n) for parent in parents)
    newest = [node for family in families for node in family]
    while newest:
        await context.score([node for node in newest if node.has_ended])
        running = [node for node in newest if not node.has_ended]
        for node in running:
            await context.emit("node", **describe_node(node))
        del running[max(0, context.settings.budget - context.num_spent) :]
        newest = [child for [child] in await gather(map(context.generate, running))]
    return [list(map(_tip, family)) for family in families]


def _tip(node: Node) -> Node:
    while node.children:
        [node] = node.children
    return node


def _passes(node: Node) -> bool:
    return node.step.finish in FINISHED and not node.rejected_by


def _is_wrong(node: Node) -> bool:
    """One that was cut off may have had no wrong step."""
    return node.step.finish in FINISHED and bool(node.rejected_by)
