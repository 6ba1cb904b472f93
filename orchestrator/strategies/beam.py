"""Step-wise beam search. With several subtrees it is diverse verifier tree search (DVTS)."""

from loomwork.clients.tasks import gather
from loomwork.orchestrator.context import Context
from loomwork.orchestrator.strategies.results import by_score, varied
from loomwork.orchestrator.strategies.subtrees import Rounds, in_subtrees
from loomwork.orchestrator.tree import Node


async def beam(context: Context) -> list[Node]:
    return await in_subtrees(context, _rounds)


async def _rounds(context: Context, budget: int) -> Rounds:
    settings, kept = context.settings, [context.root]
    while budget and (parents := [node for node in kept if not node.has_ended][:budget]):
        ended = [node for node in kept if node.has_ended]
        size = min(budget, settings.n_expand * (settings.beam_width - len(ended)))
        budget -= size
        families = await gather(
            context.generate(parent, (size + len(parents) - 1 - rank) // len(parents))
            for rank, parent in enumerate(parents)
        )
        children = [child for family in families for child in family]
        await context.score(children, keep=settings.beam_width)
        ranked = by_score(node for node in ended + children if not node.is_screened_out)
        kept = varied(ranked, settings, settings.beam_width)
        yield kept
