"""The types of the dictionaries that the Python interface gives. `docs/runs.md` describes them."""

from typing import Any, Literal, NotRequired, TypedDict


class Result(TypedDict):
    text: str
    score: float | None
    scores: dict[str, float]
    logprob: float | None
    finish: Literal["eos", "stop", "length", "budget"]
    truncated: NotRequired[bool]
    details: NotRequired[dict[str, Any]]
    collaboration: NotRequired[dict[str, int]]
    columns: NotRequired[dict[str, str]]
    step_scores: NotRequired[list[list[float]]]
    thinking: NotRequired[str]
    answer: NotRequired[str]
    rejected_by: NotRequired[str]
    searched: NotRequired[float]


class Record(TypedDict):
    row: int
    input: Any
    status: Literal["ok", "rejected", "failed"]
    error: str | None
    nodes: int
    results: list[Result]
    usage: dict[str, int]
    details: NotRequired[dict[str, Any]]
    collaboration: NotRequired[dict[str, int]]
    source_row: NotRequired[int]
    repeat: NotRequired[int]


class NodeEvent(TypedDict):
    event: Literal["node"]
    row: int
    node: int
    parent: int | None
    keep: int
    text: str
    tokens: int
    logprob: float | None
    finish: Literal["eos", "stop", "length"] | None
    score: float | None
    scores: dict[str, float]
    coverage: dict[str, float]
    truncated: bool
    details: dict[str, Any] | None
    routing: NotRequired[str]
    pieces: NotRequired[list[str]]
    rejected_by: NotRequired[str]
    step_scores: NotRequired[list[list[float]]]
    columns: NotRequired[dict[str, str]]


class BestEvent(TypedDict):
    event: Literal["best"]
    row: int
    node: int
    score: float
    text: str


class CompletionEvent(TypedDict):
    event: Literal["completion"]
    row: int
    node: int
    text: str
    logprob: float
    finish: Literal["eos", "stop", "length"]
    paths: int


class ResultEvent(Record):
    event: Literal["result"]


Event = NodeEvent | BestEvent | CompletionEvent | ResultEvent
