"""Reads a run folder as responses, each with the prompt that its model was given."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import msgspec

from loomwork.clients.errors import JobError
from loomwork.clients.requests import Message
from loomwork.orchestrator.job import Job, PromptSettings
from loomwork.orchestrator.prompts import PromptBuilder
from loomwork.orchestrator.store import database, layout
from loomwork.orchestrator.store.reader import EVERY_ROW, read_stored, unpack

TreeNode: TypeAlias = dict[str, Any]


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.is_running = layout.is_running(folder) if folder.is_dir() else False
        with database.connect(folder) as db:
            if not (settings := database.read_meta(db, "job")):
                raise JobError(f"the run in {folder} has not begun to search")
        self.job = job = Job.model_validate(settings)
        self.prompts = self.root_prompts = _builder(job.input)
        if job.prompter:
            self.root_prompts = _builder(job.prompter)

    def rows(self, with_trees: bool, only: Sequence[int]) -> Iterator["Row"]:
        for span in [range(row, row + 1) for row in sorted(set(only))] or [EVERY_ROW]:
            for line, tree in read_stored(self.folder, with_trees, span):
                yield Row(self, msgspec.json.decode(line), tree)


def open_runs(folders: Sequence[Path]) -> list[Run]:
    return list(map(Run, distinct(folders)))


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
    scores: dict[str, float]
    logprob: float | None
    finish: str
    is_judged_whole: bool
    path: Sequence[TreeNode] = ()  # from its start, if it was read from the tree

    @property
    def value(self) -> float:
        return -math.inf if self.score is None else self.score

    @property
    def is_whole(self) -> bool:
        """Whether it is no fragment, and no question was left unasked."""
        return self.finish != "budget" and self.score is not None

    @property
    def prompt(self) -> tuple[str, list[Message]]:
        """As `PromptBuilder.read` gives it."""
        run, input = self.row.run, self.row.record["input"]
        if self.columns is None:
            return run.root_prompts.read(input)
        return run.prompts.read(input | self.columns)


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

    @cached_property
    def tree(self) -> dict[str, Any]:
        assert self._packed_tree
        tree: dict[str, Any] = unpack(self._packed_tree)
        return tree

    def results(self) -> list[Response]:
        """A proposed prompt stands for its best answer."""
        strategy, responses = self.run.job.search.strategy, []
        for result in self.record["results"]:
            columns, text = result.get("columns"), result["text"]
            if strategy == "propose":
                candidate, columns = result, {"candidate": text.strip()}
                result = candidate["details"]["answers"][0]
                text = result["text"]
                if candidate["finish"] == "length":
                    result["finish"] = "length"
            responses.append(self._response(result, columns, text, result["finish"]))
        return responses

    def leaves(self) -> list[Response]:
        """Every branch of the tree. One that has not ended has the finish `budget`."""
        nodes = {node["node"]: node for node in self.tree["nodes"]}
        parents = {node["parent"] for node in nodes.values() if "columns" not in node}
        is_proposal, responses = self.run.job.search.strategy == "propose", []
        for number, leaf in nodes.items():
            if number in parents or not number or "columns" in leaf:
                continue
            path = [leaf]
            while path[-1]["node"] and "columns" not in path[-1]:
                path.append(nodes[path[-1]["parent"]])
            path.reverse()
            if is_proposal and not path[0]["node"]:  # a candidate is a prompt, and no response
                continue
            text, finish = "", leaf["finish"] or "budget"
            for node in path:
                text = text[: node["keep"]] + node["text"]
            if is_proposal and nodes[path[0]["parent"]]["finish"] == "length":
                finish = "length"
            responses.append(self._response(leaf, path[0].get("columns"), text, finish))
            responses[-1].path = path
        return responses

    def _response(
        self, found: dict[str, Any], columns: dict[str, str] | None, text: str, finish: str
    ) -> Response:
        job, score = self.run.job, found["score"]
        if job.search.strategy == "enumerate" and not job.input.chat and found.get("details"):
            text = found["details"]["lead"] + text  # which joins it to a plain prompt
        is_whole = not found.get("truncated") and (score is not None or not job.scorer)
        return Response(
            self, columns, text, score, found["scores"], found["logprob"], finish, is_whole
        )
