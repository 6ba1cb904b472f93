"""What a strategy sees of a run: one row's tree, and the means to grow and score it."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from loomwork.clients.errors import RowError
from loomwork.clients.requests import Usage
from loomwork.clients.tasks import gather
from loomwork.orchestrator import hashing, records
from loomwork.orchestrator.journal import Journal
from loomwork.orchestrator.next_tokens import NextTokens
from loomwork.orchestrator.progress import EventSink, Progress
from loomwork.orchestrator.scorers import Case, Scorer, combine
from loomwork.orchestrator.settings.search import SearchSettings
from loomwork.orchestrator.steps import Stepper
from loomwork.orchestrator.tree import Node, Score, Step


class Context:
    """A strategy must be a function of this context alone, so that a resumed run replays it.

    That means no clock, no `random` (use `uniform`), and no choice by which reply came first.
    """

    def __init__(
        self,
        *,
        seed: int,
        index: int,
        settings: SearchSettings,
        stepper: Stepper,
        scorers: Sequence[Scorer],
        case: Case,
        journal: Journal,
        progress: Progress,
        on_event: EventSink | None,
        next_tokens: NextTokens | None = None,
    ) -> None:
        self.settings = settings
        self.index = index
        self.root = Node(0, hashing.digest(seed, index), None, stepper.first_step())
        self.root.state = "committed"
        self.nodes = [self.root]
        self.num_spent = 0  # of the budget
        self.usage = Usage()
        self.details: dict[str, Any] = {}  # a strategy's own, for the row's record
        self.keeps_order = False  # of the strategy's results, which are otherwise listed by score
        self._next_tokens = next_tokens
        self._stepper = stepper
        self._scorers = scorers
        self._case = case
        self._journal = journal
        self._progress = progress
        self._on_event = on_event
        # Of the text, not the ids: a chat template that shows the date must not undo a journal.
        self._row_hash = hashing.row_digest(case.row)
        if stepper.prompt.untokenized is not None:  # its steps have no ids to go on from
            self._row_hash = hashing.digest(self._row_hash, "as text")
        self._num_ids = 1
        self._num_places: Counter[bytes] = Counter()
        self._best_value = -math.inf

    async def generate(self, parent: Node, n: int = 1, *, to_end: bool = False) -> list[Node]:
        """Give `parent` `n` new children of one step each, or running to the response's end."""
        if parent.has_ended or n < 1:
            raise ValueError("a node that has not ended can be given one child or more")
        stepper = self._stepper
        sampling = stepper.sampling(
            parent, n, stepper.max_tokens if to_end else stepper.step_tokens
        )
        # Claimed before waiting, so that neither depends on the order of replies.
        place, first_id = self._claim_place(parent.key), self._num_ids
        self._num_ids += n

        async def ask() -> list[Step]:
            steps = await stepper.sample(parent, sampling)
            self._count(len(steps), sum([step.num_tokens for step in steps]))
            return steps

        request_hash = hashing.digest(self._row_hash, parent.token_ids, sampling)
        steps = await self._journal.reply(place, request_hash, list[Step], ask)
        children = [
            parent.add_child(first_id + i, hashing.digest(place, i), step)
            for i, step in enumerate(steps)
        ]
        self.nodes += children
        self.num_spent += len(children)
        self.usage.generated_tokens += sum([step.num_tokens for step in steps])
        self.usage.prompt_tokens += stepper.prompt.num_tokens + parent.num_tokens
        return children

    async def score(self, nodes: Sequence[Node]) -> None:
        """Set each node's `score`, of its whole response so far, and stream the node."""
        texts = [node.text for node in nodes]
        if self._scorers:
            place = self._claim_place(hashing.digest([node.key for node in nodes]))
            request_hash = hashing.digest(self._row_hash, texts)
            by_scorer = await gather(
                self._journal.reply(
                    place + i.to_bytes(2),
                    request_hash,
                    list[Score],
                    partial(scorer.score, self._case, texts),
                )
                for i, scorer in enumerate(self._scorers)
            )
            for node, *scores in zip(nodes, *by_scorer, strict=True):
                node.score = combine(self._scorers, scores)
                self.usage.prompt_tokens += node.score.num_prompt_tokens
                if not node.value < math.inf:
                    raise RowError(f"a score is {node.value}")
        for node, text in zip(nodes, texts, strict=True):
            await self._announce(node, text)

    async def expand(self, parent: Node, n: int = 1, *, to_end: bool = False) -> list[Node]:
        """`generate`, then `score`."""
        children = await self.generate(parent, n, to_end=to_end)
        await self.score(children)
        return children

    @property
    def max_next_tokens(self) -> int:
        """The highest `count` that the generator's servers allow in `next_tokens`."""
        assert self._next_tokens
        return self._next_tokens.max_count

    async def next_tokens(self, parents: Sequence[Node], count: int = 20) -> list[list[Step]]:
        """Each parent's `count` likeliest next tokens, in that order, as steps to `attach`."""
        stepper, reader = self._stepper, self._next_tokens
        assert reader

        async def ask() -> list[list[Step]]:
            steps = await reader.after(stepper, parents, count)
            self._count(len(parents), len(parents))
            return steps

        place = self._claim_place(hashing.digest("next", [node.key for node in parents]))
        request_hash = hashing.digest(self._row_hash, [node.token_ids for node in parents], count)
        steps = await self._journal.reply(place, request_hash, list[list[Step]], ask)
        self.usage.generated_tokens += len(parents)
        self.usage.prompt_tokens += sum([stepper.prompt.num_tokens + p.num_tokens for p in parents])
        self.num_spent += len(parents)
        return steps

    def attach(self, parent: Node, step: Step) -> Node:
        """Give `parent` a child that costs nothing, since its step is known."""
        child = parent.add_child(self._num_ids, self._claim_place(parent.key), step)
        self._num_ids += 1
        self.nodes.append(child)
        return child

    def uniform(self, node: Node, purpose: str) -> float:
        """A draw from (0, 1), fixed by the job's seed, the row, the node's path and `purpose`."""
        return hashing.uniform(node.key, purpose)

    async def emit(self, event: str, **fields: Any) -> None:
        if self._on_event:
            await self._on_event({"event": event, "row": self.index, **fields})

    async def _announce(self, node: Node, text: str) -> None:
        if self._on_event:
            await self.emit("node", **records.describe_node(node))
        if node.value > self._best_value:
            self._best_value = node.value
            self._progress.latest_best = text
            if node.score:
                await self.emit("best", node=node.id, score=node.value, text=text)

    def _claim_place(self, subject: bytes) -> bytes:
        self._num_places[subject] += 1
        return hashing.digest(subject, self._num_places[subject])

    def _count(self, num_nodes: int, num_tokens: int) -> None:
        progress, share = self._progress, num_nodes / self.settings.budget
        progress.num_nodes += num_nodes
        progress.num_generated_tokens += num_tokens
        progress.live_shares[self.index] = progress.live_shares.get(self.index, 0) + share
