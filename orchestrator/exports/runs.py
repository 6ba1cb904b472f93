"""Reads a run folder as responses, each with the prompt that its model was given."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from pydantic import ValidationError

from loomwork.clients.errors import JobError
from loomwork.clients.requests import Message
from loomwork.orchestrator.job import Job, PromptSettings
from loomwork.orchestrator.prompts import PromptBuilder
from loomwork.orchestrator.store.reader import EVERY_ROW, read_status, read_stored, unpack
from loomwork.orchestrator.thinking import split_thought

_MAX_GROUP_ROWS = 1024


class TreeNode(msgspec.Struct, gc=False):
    """What makes a response of a stored node. To skip the rest is most of an export's speed."""

    node: int
    parent: int | None
    keep: int
    text: str
    finish: str | None
    score: float | None
    truncated: bool
    details: dict[str, Any] | None
    columns: dict[str, str] | None = None
    rejected_by: str | None = None
    step_scores: Sequence[tuple[int, float]] = ()

    @property
    def whole_step_scores(self) -> Sequence[tuple[int, float]]:
        """Those of a text that was cut lack its first steps."""
        return () if self.truncated else self.step_scores

    @property
    def is_start(self) -> bool:
        return self.parent is None or self.columns is not None


class _Tree(msgspec.Struct):
    nodes: list[TreeNode]


class Run:
    def __init__(self, folder: Path, drops_thinking: bool) -> None:
        self.drops_thinking = drops_thinking
        self.folder = folder
        self.name = folder.resolve().name
        self.status = read_status(folder)
        if not self.status["job"]:
            raise JobError(f"the run in {folder} has not begun to search")
        try:
            self.job = job = Job.model_validate(self.status["job"])
        except ValidationError:
            raise JobError(f"{folder} has settings that are unknown; upgrade Loomwork") from None
        self.is_vote = bool(job.search.vote) and not job.search.is_own
        self.prompts = self.root_prompts = _builder(job.input)
        if job.prompter:
            self.root_prompts = _builder(job.prompter)

    def rows(self, with_trees: bool, only: Sequence[int]) -> Iterator["Row"]:
        for span in [range(row, row + 1) for row in sorted(set(only))] or [EVERY_ROW]:
            for line, tree in read_stored(self.folder, with_trees, span):
                yield Row(self, msgspec.json.decode(line), tree)


def open_runs(folders: Sequence[Path], drops_thinking: bool) -> list[Run]:
    return [Run(folder, drops_thinking) for folder in distinct(folders)]


def distinct(folders: Sequence[Path]) -> list[Path]:
    return list({each.resolve(): each for each in folders}.values())


def _builder(settings: PromptSettings) -> PromptBuilder:
    return PromptBuilder(settings, None, bool(settings.chat))


@dataclass(slots=True)
class Response:
    row: "Row"
    columns: dict[str, str] | None  # that its prompt adds to the row. None under the tree's root.
    text: str
    score: float | None
    finish: str
    is_judged_whole: bool
    is_outvoted: bool
    is_rejected: bool
    result: dict[str, Any] = field(default_factory=dict)  # if it was read from the row's record
    path: Sequence[TreeNode] = ()  # from its start, if it was read from the tree
    thinking: str | None = field(init=False)
    answer: str = field(init=False)
    num_dropped: int = 0  # characters of a thought, from the start of `text`

    def __post_init__(self) -> None:
        run = self.row.run
        self.thinking, self.answer = split_thought(self.text, run.job.generator.thinking)
        if run.drops_thinking:
            self.num_dropped = len(self.text) - len(self.answer)
            self.thinking, self.text = None, self.answer

    @property
    def value(self) -> float:
        return -math.inf if self.score is None else self.score

    def is_good(self, threshold: float) -> bool:
        return self.value >= threshold and not (self.is_outvoted or self.is_rejected)

    @property
    def has_ended(self) -> bool:
        return self.finish != "budget"

    @property
    def prompt(self) -> tuple[str, list[Message]]:
        """As `PromptBuilder.read` gives it."""
        builder, row = self._source
        return builder.read(row)

    @property
    def framing(self) -> dict[str, Any]:
        builder, row = self._source
        return builder.framing(row)

    @property
    def _source(self) -> tuple[PromptBuilder, Any]:
        run, input = self.row.run, self.row.record["input"]
        return (
            (run.root_prompts, input)
            if self.columns is None
            else (run.prompts, input | self.columns)
        )


def by_source(rows: Iterable["Row"]) -> Iterator[list["Row"]]:
    """A row's repeats together. In a run that only scored, the neighbours with one prompt."""
    for _, group in itertools.groupby(rows, _source):
        yield from map(list, itertools.batched(group, _MAX_GROUP_ROWS))


def _source(row: "Row") -> object:
    if row.run.job.search.strategy == "score":
        prompts, input = row.run.prompts, row.record["input"]
        return row.run, prompts.read(input), prompts.framing(input)
    return row.run, row.record.get("source_row", row.record["row"])


def by_prompt(responses: Iterable[Response]) -> dict[object, list[Response]]:
    """Of one row of the input."""
    groups: dict[object, list[Response]] = {}
    for each in responses:
        key = None if each.columns is None else frozenset(each.columns.items())
        groups.setdefault(key, []).append(each)
    return groups


def unlike(responses: Iterable[Response]) -> list[Response]:
    """The first with each text."""
    firsts: dict[str, Response] = {}
    for response in responses:
        firsts.setdefault(response.text, response)
    return list(firsts.values())


class Row:
    def __init__(self, run: Run, record: dict[str, Any], packed_tree: bytes | None) -> None:
        self.run = run
        self.record = record
        self._packed_tree = packed_tree

    def tree(self, kind: Any = Any) -> Any:
        assert self._packed_tree
        return unpack(self._packed_tree, kind)

    def results(self) -> list[Response]:
        """A proposed prompt stands for its best answer."""
        is_proposal, responses = self.run.job.search.strategy == "propose", []
        for result in self.record["results"]:
            columns, finish = result.get("columns"), result["finish"]
            if is_proposal:
                columns, result = (
                    {"candidate": result.get("answer", result["text"]).strip()},
                    result["details"]["answers"][0],
                )
                finish = "length" if finish == "length" else result["finish"]
            details = result.get("details")
            text = self._joined(result["text"], details)
            marks = not result.get("truncated"), self._is_outvoted(details), "rejected_by" in result
            responses.append(Response(self, columns, text, result["score"], finish, *marks, result))
        return responses

    def leaves(self, with_unfinished: bool = False) -> list[Response]:
        """A branch that has not ended has `budget`. One that was screened out has no score."""
        nodes: dict[int | None, TreeNode] = {node.node: node for node in self.tree(_Tree).nodes}
        parents = {node.parent for node in nodes.values() if node.columns is None}
        is_proposal, responses = self.run.job.search.strategy == "propose", []
        for leaf in nodes.values():
            if not (leaf.finish or (with_unfinished and leaf.score is not None)):
                continue
            if leaf.node in parents or leaf.is_start:
                continue
            path = [node := leaf]
            while not node.is_start:
                path.append(node := nodes[node.parent])
            path.reverse()
            text, finish, columns = "", leaf.finish or "budget", node.columns
            if is_proposal:
                if columns is None:  # a candidate is a prompt, and no response
                    continue
                finish = "length" if nodes[node.parent].finish == "length" else finish
            for node in path:
                text = text[: node.keep] + node.text
            text = self._joined(text, leaf.details)
            marks = not leaf.truncated, self._is_outvoted(leaf.details), bool(leaf.rejected_by)
            responses.append(Response(self, columns, text, leaf.score, finish, *marks, path=path))
        return responses

    def _is_outvoted(self, details: Any) -> bool:
        if not self.run.is_vote:
            return False
        return bool(details["answer"] != self.record["results"][0]["details"]["answer"])

    def _joined(self, text: str, details: Any) -> str:
        """With the space that enumerate has stripped, where it goes on from a plain prompt."""
        job = self.run.job
        return (
            details["lead"] + text
            if details and job.search.strategy == "enumerate" and not job.input.chat
            else text
        )
