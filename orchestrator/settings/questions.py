"""The settings of scorers that ask a judge yes/no questions."""

from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from loomwork.clients.abilities import Judging
from loomwork.orchestrator.settings.criterion import Criterion, check_weights
from loomwork.orchestrator.settings.framing import FramingSettings
from loomwork.orchestrator.settings.gate import GateSettings
from loomwork.orchestrator.settings.role import ModelScorerSettings
from loomwork.orchestrator.settings.rubric import parse_rubric, read_rubric
from loomwork.orchestrator.settings.section import Count, Text, Words
from loomwork.orchestrator.templates import Template

DEFAULT_JUDGE_TEMPLATE = '''\
Read the response and answer the question about it.

Prompt: {prompt}

Response:
"""
{response}
"""

Question: {question} Answer only Yes or No.'''


class Question(GateSettings):
    usual_min = 0.0

    text: Text
    weight: float = Field(default=1.0, ge=0)
    answer: Literal["yes", "no"] = "yes"


_Listed = Annotated[
    Annotated[Text, Tag("text")] | Annotated[Question, Tag("table")],
    Discriminator(lambda question: "table" if isinstance(question, dict | Question) else "text"),
]


class JudgeSettings(ModelScorerSettings, FramingSettings):
    usual_min = 0.0

    questions: list[_Listed] = []
    rubric: Text | None = None
    rubric_text: str | None = None  # read once, so that a stored job needs no file
    template: Text = DEFAULT_JUDGE_TEMPLATE
    answer_suffix: str = ""
    yes: Words = ["yes"]
    no: Words = ["no"]
    alpha: float | None = Field(default=None, le=0)
    method: Literal["auto", Judging] = "auto"
    votes: Count = 8
    vote_tokens: Count = 16
    vote_smoothing: float = Field(default=1.0, gt=0)
    min_coverage: float = Field(default=0.05, ge=0, le=1)

    @property
    def criteria(self) -> list[Criterion]:
        """As written, in the list or in the rubric."""
        if self.rubric_text is not None:
            return parse_rubric(self.rubric_text)
        return list(map(self._criterion, self.questions))

    @property
    def asked(self) -> list[Criterion]:
        """The judge gets a prompt for each."""
        return self.criteria

    @property
    def vetoes(self) -> dict[int, tuple[str, float]]:
        numbered = enumerate(self.criteria)
        return {i: (each.name, each.least) for i, each in numbered if each.least is not None}

    @property
    def columns(self) -> frozenset[str]:
        return frozenset().union(*(each.template.names - each.reserved for each in self.asked))

    def _criterion(self, listed: str | Question) -> Criterion:
        question = Question(text=listed) if isinstance(listed, str) else listed
        values, wants_yes = {"question": question.text, "parent_q": ""}, question.answer == "yes"
        template = Template(self.template)
        return Criterion(
            question.text, template, values, question.weight, wants_yes, question.least
        )

    @model_validator(mode="before")
    @classmethod
    def _read_rubric(cls, data: Any) -> Any:
        is_unread = isinstance(data, dict) and data.get("rubric_text") is None
        if is_unread and (path := data.get("rubric")) and isinstance(path, str):
            return data | {"rubric_text": read_rubric(path)}
        return data

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.questions and self.rubric_text is not None:
            raise ValueError("set questions or rubric, not both")
        if not (criteria := self.criteria):
            raise ValueError(
                'needs questions or a rubric, or else a kind such as "reward" or "perplexity"'
            )
        for name in ("response", "question"):
            if name not in Template(self.template).names:
                raise ValueError(f"the template needs {{{name}}}")
        if len({criterion.name for criterion in criteria}) < len(criteria):
            raise ValueError("a question is there twice")
        if not any(criterion.weight for criterion in criteria):
            raise ValueError("every question has a weight of 0")
        check_weights(criteria)
        return self


class QuestionsSettings(JudgeSettings):
    kind: Literal["questions"] = "questions"
    combine: Literal["mean", "soft_min"] = "mean"

    @model_validator(mode="after")
    def _check_template(self) -> Self:
        if self.rubric_text and self.template != DEFAULT_JUDGE_TEMPLATE:
            raise ValueError("a rubric holds its own templates, so leave out template")
        return self
