"""Sample `budget` whole responses and keep the best. With no scorer it is plain sampling."""

from loomwork.clients.tasks import gather
from loomwork.orchestrator.context import Context
from loomwork.orchestrator.strategies.results import at_target, finalists
from loomwork.orchestrator.strategies.voting import elect
from loomwork.orchestrator.tree import Node

# Responses are journalled, scored and streamed in groups of this size.
_GROUP = 16
# On the way to a target, a wave adds this share to what has been sampled. Little is then wasted.
_GROWTH = 0.5


async def best_of_n(context: Context) -> list[Node]:
    settings, num_asked = context.settings, 0
    keep = None if settings.vote else settings.results
    while num_asked < settings.budget and not at_target(context):
        size = settings.budget - num_asked
        if settings.target is not None:
            size = min(size, max(settings.results, int(_GROWTH * num_asked)))
        num_asked += size
        await gather(
            context.expand(context.root, min(_GROUP, size - start), to_end=True, keep=keep)
            for start in range(0, size, _GROUP)
        )
    return elect(context) if settings.vote else finalists(context)
