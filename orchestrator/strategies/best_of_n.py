"""Sample `budget` whole responses and keep the best. With no scorer it is plain sampling."""

from loomwork.clients.tasks import gather
from loomwork.orchestrator.context import Context
from loomwork.orchestrator.tree import Node

# Responses are journalled, scored and streamed in groups of this size.
_GROUP = 16


async def best_of_n(context: Context) -> list[Node]:
    budget = context.settings.budget
    groups = await gather(
        context.expand(context.root, min(_GROUP, budget - start), to_end=True)
        for start in range(0, budget, _GROUP)
    )
    ranked = sorted((node for group in groups for node in group), key=lambda node: -node.value)
    for rank, node in enumerate(ranked):
        node.state = "committed" if rank < context.settings.results else "pruned"
    return ranked[: context.settings.results]
