"""What a strategy sees of a run: one row's tree, and the means to grow and score it."""

import bisect
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

from loomwork.clients.errors import RowError
from loomwork.clients.requests import Usage
from loomwork.orchestrator import hashing, records
from loomwork.orchestrator.journal import Journal
from loomwork.orchestrator.jury import Jury
from loomwork.orchestrator.next_tokens import NextTokens
from loomwork.orchestrator.progress import EventSink, Progress
from loomwork.orchestrator.scene import Scene
from loomwork.orchestrator.scoring import Scoring
from loomwork.orchestrator.settings.search import SearchSettings
from loomwork.orchestrator.thinking import split_thought
from loomwork.orchestrator.tree import Node, Step, texts_of

_ID = attrgetter("id")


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
        scene: Scene,
        open_scene: Callable[[Mapping[str, Any]], Awaitable[Scene]],
        jury: Jury,
        next_tokens: NextTokens | None,
        journal: Journal,
        progress: Progress,
        on_event: EventSink | None,
    ) -> None:
        self.settings = settings
        self.index = index
        self.thinking = scene.tags
        self.row = scene.case.row
        self.root = Node(0, hashing.digest(seed, index), None, scene.first_step, state="committed")
        self.nodes = [self.root]
        self.num_spent = 0  # of the budget
        self.on_target: set[Node] = set()  # whole responses that have been scored `target` or more
        self.usage = Usage()
        self.details: dict[str, Any] = {}  # a strategy's own, for the row's record
        self.keeps_order = False  # of the strategy's results, which are otherwise listed by score
        self._scenes = {0: scene}
        self._open_scene = open_scene
        self._scoring = Scoring(jury, journal, self.usage) if jury.scorers else None
        self._next_tokens = next_tokens
        self._journal = journal
        self._progress = progress
        self._on_event = on_event
        self._num_ids = 1
        self._num_places: Counter[bytes] = Counter()
        self._best_value = -math.inf

    async def generate(self, parent: Node, n: int = 1, *, to_end: bool = False) -> list[Node]:
        """Give `parent` `n` new children of one step each, or running to the response's end."""
        if parent.has_ended or n < 1:
            raise ValueError("a node that has not ended can be given one child or more")
        scene = self._scenes[parent.start]
        stepper = scene.stepper
        sampling = stepper.sampling(parent, n, to_end)
        # Claimed before waiting, so that neither depends on the order of replies.
        place, first_id = self._claim_place(parent.key), self._claim_ids(n)

        async def ask() -> list[Step]:
            steps = await stepper.sample(parent, sampling)
            self._count(len(steps), sum([step.num_tokens for step in steps]))
            return steps

        request_hash = hashing.digest(scene.hash, parent.token_ids, sampling)
        steps = await self._journal.reply(place, request_hash, list[Step], ask)
        children = [
            parent.add_child(first_id + i, hashing.digest(place, i), step)
            for i, step in enumerate(steps)
        ]
        self._register(children)
        self.num_spent += len(children)
        self.usage.generated_tokens += sum([step.num_tokens for step in steps])
        self.usage.prompt_tokens += stepper.prompt.num_tokens + parent.num_tokens
        return children

    async def score(
        self, nodes: Sequence[Node], *, keep: int | None = None, rivals: Sequence[Node] = ()
    ) -> None:
        """Set each node's `score`, of its whole response so far, and stream the node.

        Give `keep` if only so many of the nodes and their scored `rivals` matter. The others may
        then be screened out before all questions are asked. A node that has ended and fails a gate
        gets `rejected_by`, and ranks last.
        """
        if len({node.start for node in nodes}) > 1:
            raise ValueError("nodes that are scored together must answer the same prompt")
        texts = texts_of(nodes)
        if self._scoring and (sound := {n: text for n, text in texts.items() if not n.rejected_by}):
            scene = self._scenes[nodes[0].start]
            place = self._claim_place(hashing.digest([node.key for node in nodes]))
            keep = keep if self.settings.screen else None
            await self._scoring.score(scene, place, sound, keep, rivals)
        target = self.settings.target
        for node, text in texts.items():
            if not node.value < math.inf:
                raise RowError(f"a score is {node.value}")
            if node.has_ended and target is not None and node.value >= target:
                self.on_target.add(node)
            await self._announce(node, text)

    async def expand(
        self, parent: Node, n: int = 1, *, to_end: bool = False, keep: int | None = None
    ) -> list[Node]:
        """`generate`, then `score`."""
        children = await self.generate(parent, n, to_end=to_end)
        await self.score(children, keep=keep)
        return children

    def steps_left(self, node: Node) -> int:
        """How many more would reach `max_tokens`, at the length that its steps have had."""
        stepper = self._scenes[node.start].stepper
        size = node.num_tokens / node.depth if node.num_tokens else stepper.usual_step_tokens
        return 0 if node.has_ended else math.ceil((stepper.max_tokens - node.num_tokens) / size)

    async def max_next_tokens(self) -> int:
        """The highest `count` that the generator's servers allow in `next_tokens`."""
        assert self._next_tokens
        await self._next_tokens.prepare()
        return self._next_tokens.max_count

    async def next_tokens(self, parents: Sequence[Node], count: int = 20) -> list[list[Step]]:
        """Each parent's `count` likeliest next tokens, in that order, as steps to `attach`."""
        scene, reader = self._scenes[0], self._next_tokens
        stepper = scene.stepper
        assert reader
        if any(node.start or node.has_ended for node in parents):
            raise ValueError("only a node under the root that has not ended has next tokens")

        async def ask() -> list[list[Step]]:
            steps = await reader.after(stepper, parents, count)
            self._count(len(parents), len(parents))
            return steps

        place = self._claim_place(hashing.digest("next", [node.key for node in parents]))
        request_hash = hashing.digest(scene.hash, [node.token_ids for node in parents], count)
        steps = await self._journal.reply(place, request_hash, list[list[Step]], ask)
        self.usage.generated_tokens += len(parents)
        self.usage.prompt_tokens += sum([stepper.prompt.num_tokens + p.num_tokens for p in parents])
        self.num_spent += len(parents)
        return steps

    def attach(self, parent: Node, step: Step) -> Node:
        """Give `parent` a child that costs nothing, since its step is known."""
        child = parent.add_child(self._claim_ids(1), self._claim_place(parent.key), step)
        self._register([child])
        return child

    async def begin(self, origin: Node, **columns: str) -> Node:
        """The empty start of the generator's response to the row, with these columns added."""
        key, node_id = self._claim_place(origin.key), self._claim_ids(1)
        scene = self._scenes[node_id] = await self._open_scene({**self.row, **columns})
        node = Node(node_id, key, None, scene.first_step, start=node_id, origin=origin)
        node.columns = columns
        self._register([node])
        for each in (origin, node) if origin.parent and not origin.score else (node,):
            await self.emit("node", **records.describe_node(each))
        return node

    def prompt_of(self, node: Node) -> str:
        """As a judge sees it."""
        return self._scenes[node.start].case.prompt

    def answer_of(self, node: Node) -> str:
        """Its text without the thinking."""
        return split_thought(node.text, self._scenes[node.start].tags)[1]

    def result_of(self, node: Node, searched: float | None = None) -> records.Result:
        return records.to_result(node, self._scenes[node.start].tags, searched)

    def settle(self, node: Node) -> None:
        """Reject it if it is of no use as it stands, since it goes no further."""
        fault = self._scenes[node.start].fault_in(node.text)
        node.rejected_by = node.rejected_by or fault or node.unmet_gate

    def describe(self, results: Sequence[Node] = ()) -> dict[str, Any]:
        """The tree as it stands, in the shape that a run folder keeps."""
        return records.describe_tree(self.prompt_of(self.root), self.nodes, results)

    async def perplexity(self, node: Node, text: str) -> float | None:
        """Of `text` alone, under the model that writes `node`, if its servers can tell."""
        stepper = self._scenes[node.start].stepper
        place = self._claim_place(hashing.digest("perplexity", node.key))
        value, num_tokens = await self._journal.reply(
            place, hashing.digest(text), tuple[float | None, int], lambda: stepper.perplexity(text)
        )
        self.usage.prompt_tokens += num_tokens
        return value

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

    def _register(self, nodes: list[Node]) -> None:
        """Lists are kept in the order of ids, so that they do not show which reply came first."""
        for node in nodes:
            if node.has_ended:
                self.settle(node)
        _insert(self.nodes, nodes)
        if parent := nodes[0].parent:
            del parent.children[-len(nodes) :]
            _insert(parent.children, nodes)

    def _claim_place(self, subject: bytes) -> bytes:
        self._num_places[subject] += 1
        return hashing.digest(subject, self._num_places[subject])

    def _claim_ids(self, count: int) -> int:
        self._num_ids += count
        return self._num_ids - count

    def _count(self, num_nodes: int, num_tokens: int) -> None:
        progress, share = self._progress, num_nodes / self.settings.budget
        progress.num_nodes += num_nodes
        progress.num_generated_tokens += num_tokens
        progress.live_shares[self.index] = progress.live_shares.get(self.index, 0) + share


def _insert(ordered: list[Node], siblings: list[Node]) -> None:
    place = bisect.bisect(ordered, siblings[0].id, key=_ID)
    ordered[place:place] = siblings
