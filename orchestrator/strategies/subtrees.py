"""Runs several searches of one row that share nothing but the root."""

from collections.abc import AsyncGenerator, Callable
from contextlib import AsyncExitStack, aclosing

from loomwork.clients.tasks import gather
from loomwork.orchestrator.context import Context
from loomwork.orchestrator.strategies.results import at_target, commit, finalists
from loomwork.orchestrator.tree import Node

# After each round, the nodes that are still in the running. A round generates once, at its start.
type Rounds = AsyncGenerator[list[Node]]


async def in_subtrees(context: Context, search: Callable[[Context, int], Rounds]) -> list[Node]:
    """Each gets a share of the budget. They keep in step, so node ids do not depend on timing."""
    budget, count = context.settings.budget, context.settings.subtrees
    running: dict[Rounds, list[Node]] = {}

    async def advance(rounds: Rounds) -> bool:
        if (nodes := await anext(rounds, None)) is not None:
            running[rounds] = nodes
        return nodes is not None

    async with AsyncExitStack() as stack:
        searches = [
            await stack.enter_async_context(aclosing(search(context, (budget + i) // count)))
            for i in range(count)
        ]
        while searches:
            goes_on = await gather(map(advance, searches))
            searches = [each for each, is_live in zip(searches, goes_on, strict=True) if is_live]
            if results := at_target(context):
                return commit(context, results)
    return finalists(context, (node for nodes in running.values() for node in nodes))
