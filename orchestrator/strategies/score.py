"""Rate a response that the row already has."""

from loomwork.orchestrator.context import Context
from loomwork.orchestrator.prompts import column_texts
from loomwork.orchestrator.strategies.results import commit
from loomwork.orchestrator.templates import Template
from loomwork.orchestrator.thinking import with_opener
from loomwork.orchestrator.tree import Node, Step


async def score(context: Context) -> list[Node]:
    template = Template(context.settings.response)
    text = with_opener(template.fill(column_texts(template, context.row)), context.thinking)
    node = context.attach(context.root, Step(0, text, [], logprob=None, finish="eos"))
    await context.score([node])
    return commit(context, [node])
