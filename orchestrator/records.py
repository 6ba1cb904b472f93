"""The shapes in which rows, results and trees leave a run. `docs/runs.md` describes them."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from msgspec import UNSET, Raw, Struct, UnsetType, field

from loomwork.clients.requests import Route, Usage
from loomwork.orchestrator.thinking import Tags, split_thought
from loomwork.orchestrator.tree import Finish, Node, Step


class Collaboration(Struct):
    """Counts of the tokens that a pair wrote."""

    tokens: int
    routed: int
    mismatched: int


class Result(Struct, omit_defaults=True):
    text: str
    score: float | None
    scores: dict[str, float]
    logprob: float | None
    finish: Finish | Literal["budget"]
    truncated: bool = False
    details: dict[str, Any] | None = None
    collaboration: Collaboration | UnsetType = UNSET
    columns: dict[str, str] | None = None
    step_scores: tuple[tuple[int, float], ...] = ()
    thinking: str | None = None
    answer: str | None = None
    rejected_by: str | None = None
    searched: float | None = None


class RowRecord(Struct):
    """One line of results.jsonl."""

    row: int
    input: Any
    status: Literal["ok", "rejected", "failed"]
    error: str | None = None
    nodes: int = 0
    results: list[Result] = []
    usage: Usage = field(default_factory=Usage)
    details: dict[str, Any] | UnsetType = UNSET
    collaboration: Collaboration | UnsetType = UNSET
    source_row: int | UnsetType = UNSET
    repeat: int | UnsetType = UNSET


class Searched(NamedTuple):
    """All that is kept of a row."""

    record: RowRecord
    tree: dict[str, Any] | None = None
    traces: list[list[Raw]] | None = None  # for each result, a `TracedToken` for each token


def count_routes(steps: Iterable[Step]) -> Collaboration | UnsetType:
    if not (routing := "".join([step.routing for step in steps])):
        return UNSET
    num_routed = len(routing) - routing.count(Route.SMALL)
    return Collaboration(len(routing), num_routed, routing.count(Route.MISMATCHED))


def traces_of(results: Sequence[Node]) -> list[list[Raw]] | None:
    traces = [[Raw(token) for step in node.steps for token in step.trace] for node in results]
    return traces if any(traces) else None


def to_result(node: Node, tags: Tags, searched: float | None = None) -> Result:
    score, text = node.score, node.text
    thinking, answer = split_thought(text, tags)
    return Result(
        text,
        _whole_score(node),
        score.parts if score else {},
        node.logprob,
        node.step.finish or "budget",
        score.truncated if score else False,
        node.details,
        count_routes(node.steps),
        [*node.lineage()][-1].columns if node.start else None,
        score.steps if score else (),
        thinking,
        None if thinking is None else answer,
        node.rejected_by,
        searched,
    )


def _whole_score(node: Node) -> float | None:
    return node.value if node.score and not (node.score.is_partial or node.rejected_by) else None


def describe_node(node: Node) -> dict[str, Any]:
    score, parent = node.score, node.parent or node.origin
    described: dict[str, Any] = {
        "node": node.id,
        "parent": parent.id if parent else None,
        "keep": node.step.keep,
        "text": node.step.text,
        "tokens": node.step.num_tokens,
        "logprob": node.step.logprob,
        "finish": node.step.finish,
        "score": _whole_score(node),
        "scores": score.parts if score else {},
        "coverage": score.coverage if score else {},
        "truncated": score.truncated if score else False,
        "details": node.details,
    }
    if node.step.routing:
        described |= {"routing": node.step.routing, "pieces": list(node.step.pieces)}
    if node.rejected_by:
        described["rejected_by"] = node.rejected_by
    if score and score.steps:
        described["step_scores"] = list(map(list, score.steps))
    if node.columns is not None:
        described["columns"] = node.columns
    return described


def describe_tree(prompt: str, nodes: Sequence[Node], results: Sequence[Node]) -> dict[str, Any]:
    return {
        "prompt": prompt,
        "results": [node.id for node in results],
        "nodes": [describe_node(node) | {"state": node.state} for node in nodes],
    }
