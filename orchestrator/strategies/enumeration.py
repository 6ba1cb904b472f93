from loomwork.orchestrator.context import Context
from loomwork.orchestrator.tree import Node


async def enumerate_completions(context: Context) -> list[Node]:
    raise NotImplementedError
