"""Scores a response with a user's function."""

from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, NamedTuple

from loomwork.clients.requests import Prompt
from loomwork.clients.tasks import gather
from loomwork.orchestrator.scorers import Case, Scorer
from loomwork.orchestrator.settings.python import PythonSettings
from loomwork.orchestrator.source import Source, read_source
from loomwork.orchestrator.tree import Score

# Of a prompt, a response and a row. It gives a finite number or raises RowError.
type ScoreFunction = Callable[[str, str, Mapping[str, Any]], Coroutine[Any, Any, float]]


class Function(NamedTuple):
    """What a worker runs."""

    settings: PythonSettings  # with the hash of the source
    source: Source


def read_function(settings: PythonSettings) -> Function:
    source = read_source(settings.function, settings.source_hash)
    return Function(settings.model_copy(update={"source_hash": source.hash}), source)


class PythonScorer:
    def __init__(self, settings: PythonSettings, function: ScoreFunction) -> None:
        self.settings = settings
        self.weight = settings.weight
        self._function = function

    async def score(self, case: Case, responses: Sequence[str]) -> list[Score]:
        values = await gather(self._function(case.prompt, text, case.row) for text in responses)
        return [Score(value, {self.settings.name: value}) for value in values]

    async def prompts_for(self, case: Case, response: str) -> list[Prompt]:
        return []

    def split(self) -> Sequence[Scorer]:
        return [self]
