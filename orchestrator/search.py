"""Runs one row: from its prompt, through its strategy, to its record and tree."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from loomwork.clients.errors import RowError
from loomwork.clients.model import Model
from loomwork.clients.tasks import gather
from loomwork.orchestrator.context import Context
from loomwork.orchestrator.job import Job
from loomwork.orchestrator.journal import Journal
from loomwork.orchestrator.next_tokens import NextTokens
from loomwork.orchestrator.progress import EventSink, Progress
from loomwork.orchestrator.prompts import PromptBuilder
from loomwork.orchestrator.records import RowRecord, describe_tree, to_result
from loomwork.orchestrator.scheduler import Ticket
from loomwork.orchestrator.scorers import Case, Scorer
from loomwork.orchestrator.steps import Stepper
from loomwork.orchestrator.strategies import Strategy
from loomwork.orchestrator.text_steps import TextStepper
from loomwork.orchestrator.tree import Node


@dataclass(frozen=True)
class Searcher:
    job: Job
    generator: Model
    prompts: PromptBuilder
    scorers: Sequence[Scorer]
    strategy: Strategy
    progress: Progress
    on_event: EventSink | None
    next_tokens: NextTokens

    async def search(
        self, index: int, row: Any, ticket: Ticket, journal: Journal
    ) -> tuple[RowRecord, dict[str, Any] | None]:
        record = RowRecord(index, row, "ok")
        try:
            prompt = await self.prompts.build(row)
            stepper = Stepper if self.generator.tokenizer else TextStepper
            context = Context(
                seed=self.job.seed,
                index=index,
                settings=self.job.search,
                stepper=stepper(self.job.generator, self.generator, ticket, prompt),
                scorers=self.scorers,
                case=Case(prompt.text, row, ticket, prompt.messages),
                journal=journal,
                progress=self.progress,
                on_event=self.on_event,
                next_tokens=self.next_tokens,
            )
            record.usage, record.details = context.usage, context.details
            chosen = await self.strategy(context)
            record.nodes = context.num_spent
            if self.job.search.complete:
                chosen = await gather(_complete(context, node) for node in chosen)
        except RowError as error:
            record.status, record.error = "failed", str(error)
            return record, None
        if not context.keeps_order:
            chosen = sorted(chosen, key=lambda node: -node.value)
        record.results = [to_result(node) for node in chosen]
        tree = describe_tree(prompt.text, context.nodes, chosen)
        for node in context.nodes:
            node.children.clear()  # with no cycles, the tree is freed without the collector
        return record, tree


async def _complete(context: Context, node: Node) -> Node:
    while not node.has_ended:  # a server may cap the tokens of one request
        [node] = await context.expand(node, to_end=True)
    return node
