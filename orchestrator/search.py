"""Runs one row: from its prompt, through its strategy, to its record and tree."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from msgspec import UNSET, json

from loomwork.clients.errors import RowError
from loomwork.clients.tasks import gather
from loomwork.orchestrator.context import Context
from loomwork.orchestrator.job import Job
from loomwork.orchestrator.journal import Journal
from loomwork.orchestrator.jury import Jury
from loomwork.orchestrator.next_tokens import NextTokens
from loomwork.orchestrator.progress import EventSink, Progress
from loomwork.orchestrator.records import (
    RowRecord,
    Searched,
    count_routes,
    traces_of,
)
from loomwork.orchestrator.scene import Writer
from loomwork.orchestrator.scheduler import Ticket
from loomwork.orchestrator.settings.search import STEERING
from loomwork.orchestrator.strategies import Strategy
from loomwork.orchestrator.strategies.results import by_score, commit, varied
from loomwork.orchestrator.tree import Node

MAX_ROW_BYTES = 2**24  # as JSON. It is four times a context of a million tokens.


@dataclass(frozen=True)
class Searcher:
    job: Job
    first_writer: Writer  # of the responses under the root: the prompter, if the job has one
    generator: Writer
    jury: Jury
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
            if (size := len(encoded := json.encode(row))) > MAX_ROW_BYTES:
                record.input = None
                raise RowError(f"the row has {size:,} bytes, and the limit is {MAX_ROW_BYTES:,}")
            row = json.decode(encoded)  # a user's code may change it, and the record's must stay
            context = self.live[index] = Context(
                seed=self.job.seed,
                index=index,
                settings=self.job.search,
                scene=await self.first_writer.open(row, ticket),
                open_scene=partial(self.generator.open, ticket=ticket),
                jury=self.jury,
                next_tokens=self.next_tokens,
                journal=journal,
                progress=self.progress,
                on_event=self.on_event,
            )
            record.usage = context.usage
            chosen = await self.strategy(context)
            record.nodes, record.details = context.num_spent, context.details or UNSET
            finished = await gather(self._finish(context, node) for node in chosen)
        except RowError as error:
            record.status, record.error = "failed", str(error)
            return Searched(record)
        finally:
            self.live.pop(index, None)
        num_searched = {end: node.num_tokens for node, end in zip(chosen, finished, strict=True)}
        if not (chosen := self._passing(context, finished)) and finished:
            record.status, chosen = "rejected", finished
        if not context.keeps_order:
            chosen = sorted(chosen, key=lambda node: -node.value)
        is_steered = self.job.search.strategy in STEERING
        for node in chosen:
            share = num_searched.get(node, node.num_tokens) / (node.num_tokens or 1)
            record.results.append(context.result_of(node, round(share, 3) if is_steered else None))
        record.collaboration = count_routes(node.step for node in context.nodes)
        tree = context.describe(chosen)
        for node in context.nodes:
            node.children.clear()  # with no cycles, the tree is freed without the collector
        return Searched(record, tree, traces_of(chosen))

    async def _finish(self, context: Context, node: Node) -> Node:
        while self.job.search.complete and not node.has_ended:  # a server may cap a request
            [rest] = await context.expand(node, to_end=True)
            rest.state, rest.details, node = "committed", node.details, rest
        is_unscored = node.score is None or node.is_screened_out
        if self.jury.scorers and is_unscored and not node.rejected_by:
            await context.score([node])
        if not node.has_ended:
            context.settle(node)
        return node

    def _passing(self, context: Context, finished: list[Node]) -> list[Node]:
        """A search in steps learns late that a result fails. Another in its tree may pass."""
        passing = [node for node in finished if not node.rejected_by]
        if len(passing) == len(finished) or self.job.search.strategy not in STEERING:
            return passing
        ended = {node for node in context.nodes if node.has_ended}.difference(passing)
        ranked = passing + by_score(node for node in ended if node.value > -math.inf)
        passing = varied(ranked, self.job.search, len(finished))
        return commit(context, passing) if passing else []
