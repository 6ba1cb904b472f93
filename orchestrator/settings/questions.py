"""The settings of a scorer that asks a judge yes/no questions."""

from typing import Literal, Self

from pydantic import Field, model_validator

from loomwork.clients.abilities import Judging
from loomwork.orchestrator.settings.role import ModelScorerSettings
from loomwork.orchestrator.settings.section import Count, Text, Words
from loomwork.orchestrator.templates import Template

JUDGE_FIELDS = frozenset({"prompt", "response", "question"})
DEFAULT_JUDGE_TEMPLATE = '''\
Read the response and answer the question about it.

Prompt: {prompt}

Response:
"""
{response}
"""

Question: {question} Answer only Yes or No.'''


class QuestionsSettings(ModelScorerSettings):
    kind: Literal["questions"] = "questions"
    questions: Words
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
    def columns(self) -> frozenset[str]:
        return Template(self.template).names - JUDGE_FIELDS

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in ("response", "question"):
            if name not in Template(self.template).names:
                raise ValueError(f"the template needs {{{name}}}")
        if len(set(self.questions)) < len(self.questions):
            raise ValueError("a question is there twice")
        return self
