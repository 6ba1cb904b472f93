"""The settings of a scorer that compares a response's final answer with a known one."""

from typing import Literal, Self

from pydantic import Field, model_validator

from loomwork.orchestrator.settings.gate import BaseScorerSettings
from loomwork.orchestrator.settings.section import Count, Text
from loomwork.orchestrator.templates import Template


class AnswerSettings(BaseScorerSettings):
    usual_min = 1.0

    kind: Literal["answer"]
    required: bool = True
    gold: Text = "{answer}"
    timeout_seconds: float = Field(default=60.0, gt=0)
    workers: Count = 2

    @property
    def columns(self) -> frozenset[str]:
        return Template(self.gold).names

    @model_validator(mode="after")
    def _check_gold(self) -> Self:
        if not Template(self.gold).fields:
            raise ValueError(f'gold must name a column in braces, as in "{{{self.gold}}}"')
        return self
