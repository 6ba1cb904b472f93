"""The tree that a search grows: a node is one step of a response."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

type Finish = Literal["eos", "stop", "length"]
FINISHED = ("eos", "stop")  # and not cut off


class Step(Struct, frozen=True, array_like=True, gc=False):
    """What a node adds to its parent. The response is `parent.text[:keep] + text`.

    `keep` is less than the whole when a stop string began in an earlier step. A server with no
    tokenizer gives no `token_ids`, only their number. `logprob` is None if any part is unknown.
    `routing`, `trace` and `pieces` are those of a `Sample`.
    """

    keep: int
    text: str
    token_ids: list[int]
    logprob: float | None = 0.0
    finish: Finish | None = None
    ends_mid_character: bool = False
    num_text_tokens: int = 0
    routing: str = ""
    trace: tuple[bytes, ...] = ()
    pieces: tuple[str, ...] = ()

    @property
    def num_tokens(self) -> int:
        return len(self.token_ids) or self.num_text_tokens

    def then(self, rest: Step) -> Step:
        """This and the next as one."""
        keep = min(self.keep, rest.keep)
        return replace(
            rest,
            keep=keep,
            text=self.text[: rest.keep - keep] + rest.text,
            token_ids=self.token_ids + rest.token_ids,
            logprob=_sum(self.logprob, rest.logprob),
            routing=self.routing + rest.routing,
            trace=self.trace + rest.trace,
            pieces=self.pieces + rest.pieces,
        )


def _sum(first: float | None, second: float | None) -> float | None:
    return None if first is None or second is None else first + second


class Score(Struct, frozen=True, array_like=True, gc=False):
    """Higher is better. `parts` and `coverage` are keyed by the name of a component."""

    value: float
    parts: dict[str, float] = {}
    coverage: dict[str, float] = {}
    truncated: bool = False
    num_prompt_tokens: int = 0
    is_partial: bool = False  # it fell behind before all was asked; its value is minus infinity
    # Of a process reward model: where in the text each step ends, and its log-odds.
    steps: tuple[tuple[int, float], ...] = ()


@dataclass(eq=False, repr=False, slots=True)
class Node:
    id: int
    key: bytes  # a hash of the seed, the row and the path from the root
    parent: Node | None
    step: Step
    depth: int = 0
    num_tokens: int = 0  # generated, from the root to here
    logprob: float | None = 0.0  # of those tokens
    score: Score | None = None
    state: Literal["open", "committed", "pruned"] = "open"
    children: list[Node] = field(default_factory=list)
    start: int = 0  # the id of the node at which its response begins
    origin: Node | None = None  # of such a node other than the root: the one that gave rise to it
    columns: dict[str, str] | None = None  # of such a node too: what it adds to the row
    details: dict[str, Any] | None = None  # a strategy's own, for the result and the tree
    rejected_by: str | None = None  # the gate or the check that it has failed for good
    unmet_gate: str | None = None  # one that it would fail if it were returned unfinished

    def add_child(self, id: int, key: bytes, step: Step) -> Node:
        num_tokens = self.num_tokens + step.num_tokens
        logprob = _sum(self.logprob, step.logprob)
        child = Node(id, key, self, step, self.depth + 1, num_tokens, logprob, start=self.start)
        self.children.append(child)
        return child

    @property
    def has_ended(self) -> bool:
        return self.step.finish is not None

    @property
    def is_screened_out(self) -> bool:
        return self.score is not None and self.score.is_partial

    @property
    def value(self) -> float:
        """The score as a number, 0 when there is none. A rejected node ranks last."""
        if self.rejected_by:
            return -math.inf
        return self.score.value if self.score else 0.0

    @property
    def text(self) -> str:
        """The whole response so far."""
        pieces, end = [], self.step.keep + len(self.step.text)
        for node in self.lineage():
            if end > node.step.keep:
                pieces.append(node.step.text[: end - node.step.keep])
                end = node.step.keep
        return "".join(reversed(pieces))

    @property
    def token_ids(self) -> list[int]:
        token_ids: list[int] = []
        for step in self.steps:
            token_ids += step.token_ids
        return token_ids

    @property
    def steps(self) -> list[Step]:
        """From the start of the response to here."""
        return [node.step for node in self.lineage()][::-1]

    def lineage(self) -> Iterator[Node]:
        """This node, then its ancestors up to the root."""
        node: Node | None = self
        while node is not None:
            yield node
            node = node.parent


def texts_of(nodes: Iterable[Node]) -> dict[Node, str]:
    """Each one's `text`, with one walk to the root for all the children of a parent."""
    befores: dict[Node | None, str] = {None: ""}
    texts = {}
    for node in nodes:
        if node.parent and node.parent not in befores:
            befores[node.parent] = node.parent.text
        texts[node] = befores[node.parent][: node.step.keep] + node.step.text
    return texts
