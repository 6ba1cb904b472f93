"""Scores a response 1 if its final answer is the row's gold one, and 0 if not."""

from collections.abc import Sequence
from pathlib import Path

from loomwork.clients.errors import RowError
from loomwork.clients.extras import require_extra
from loomwork.clients.requests import Prompt
from loomwork.clients.tasks import gather
from loomwork.orchestrator.prompts import column_texts
from loomwork.orchestrator.scorers import Case, Scorer
from loomwork.orchestrator.scorers.python import Function, ScoreFunction, read_function
from loomwork.orchestrator.settings.answer import AnswerSettings
from loomwork.orchestrator.settings.python import PythonSettings
from loomwork.orchestrator.templates import Template
from loomwork.orchestrator.tree import Score


def matching_function(settings: AnswerSettings) -> Function:
    """It runs as a user's would: Math-Verify needs a main thread, and can hang."""
    require_extra("math", 'kind = "answer"', "math_verify")
    function = f"{Path(__file__).with_name('answer_match.py')}:answer"
    how = settings.model_dump(include={"timeout_seconds", "workers"})
    return read_function(PythonSettings(kind="python", function=function, **how))


class AnswerScorer:
    def __init__(self, settings: AnswerSettings, function: ScoreFunction) -> None:
        self.settings = settings
        self.weight = settings.weight
        self._gold = Template(settings.gold)
        self._function = function

    async def score(self, case: Case, responses: Sequence[str]) -> list[Score]:
        row = {"gold": self._gold_of(case)}
        values = await gather(self._function("", text, row) for text in responses)
        return [Score(value, {"answer": value}) for value in values]

    async def prompts_for(self, case: Case, response: str) -> list[Prompt]:
        self._gold_of(case)
        return []

    def split(self) -> Sequence[Scorer]:
        return [self]

    def _gold_of(self, case: Case) -> str:
        if not (gold := self._gold.fill(column_texts(self._gold, case.row))).strip():
            raise RowError(f"the gold answer, {self.settings.gold}, is empty")
        return gold
