"""Runs one row: from its prompt, through its strategy, to its record and tree."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from msgspec import UNSET

from loomwork.clients.errors import RowError
from loomwork.clients.tasks import gather
from loomwork.orchestrator.context import Context
from loomwork.orchestrator.job import Job
from loomwork.orchestrator.journal import Journal
from loomwork.orchestrator.next_tokens import NextTokens
from loomwork.orchestrator.progress import EventSink, Progress
from loomwork.orchestrator.records import (
    RowRecord,
    Searched,
    count_routes,
    to_result,
    traces_of,
)
from loomwork.orchestrator.scene import Writer
from loomwork.orchestrator.scheduler import Ticket
from loomwork.orchestrator.scorers import Scorer
from loomwork.orchestrator.strategies import Strategy
from loomwork.orchestrator.tree import Node


@dataclass(frozen=True)
class Searcher:
    job: Job
    first_writer: Writer  # of the responses under the root: the prompter, if the job has one
    generator: Writer
    scorers: Sequence[Scorer]
    strategy: Strategy
    next_tokens: NextTokens | None
    progress: Progress
    on_event: EventSink | None
    live: dict[int, Context] = field(default_factory=dict)  # by row, the oldest first

    async def search(self, index: int, row: Any, ticket: Ticket, journal: Journal) -> Searched:
        record = RowRecord(index, row, "ok")
        if self.job.input.repeat > 1:
            record.source_row, record.repeat = divmod(index, self.job.input.repeat)
        try:
            context = self.live[index] = Context(
                seed=self.job.seed,
                index=index,
                settings=self.job.search,
                scene=await self.first_writer.open(row, ticket),
                open_scene=partial(self.generator.open, ticket=ticket),
                scorers=self.scorers,
                next_tokens=self.next_tokens,
                journal=journal,
                progress=self.progress,
                on_event=self.on_event,
            )
            record.usage = context.usage
            chosen = await self.strategy(context)
            record.nodes, record.details = context.num_spent, context.details or UNSET
            chosen = await gather(self._finish(context, node) for node in chosen)
        except RowError as error:
            record.status, record.error = "failed", str(error)
            return Searched(record)
        finally:
            self.live.pop(index, None)
        if not context.keeps_order:
            chosen = sorted(chosen, key=lambda node: -node.value)
        record.results = [to_result(node) for node in chosen]
        record.collaboration = count_routes(node.step for node in context.nodes)
        tree = context.describe(chosen)
        for node in context.nodes:
            node.children.clear()  # with no cycles, the tree is freed without the collector
        return Searched(record, tree, traces_of(chosen))

    async def _finish(self, context: Context, node: Node) -> Node:
        while self.job.search.complete and not node.has_ended:  # a server may cap a request
            [rest] = await context.expand(node, to_end=True)
            rest.state, rest.details, node = "committed", node.details, rest
        if self.scorers and (node.score is None or node.is_screened_out):
            await context.score([node])
        return node
