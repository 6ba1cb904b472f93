"""The settings of scorers whose model reads the prompt and the response, and is asked nothing."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator

from loomwork.orchestrator.settings.criterion import CASE_FIELDS
from loomwork.orchestrator.settings.role import ModelScorerSettings
from loomwork.orchestrator.settings.section import Text
from loomwork.orchestrator.templates import Template


class ExchangeSettings(ModelScorerSettings):
    template: Text | None = None

    @property
    def columns(self) -> frozenset[str]:
        return Template(self.template or "").names - CASE_FIELDS

    @model_validator(mode="after")
    def _check_template(self) -> Self:
        if self.template and "response" not in Template(self.template).names:
            raise ValueError("the template needs {response}")
        if self.template and self.chat is True:
            raise ValueError("a template is the whole text, so leave out it or chat = true")
        return self


class PerplexitySettings(ExchangeSettings):
    kind: Literal["perplexity"]
    reads: Literal["answer", "all"] = "all"  # an answer is likely because of its thought


def _check_label(label: Any) -> Any:
    if not (label is None or isinstance(label, str) or (type(label) is int and label >= 0)):
        raise ValueError("must be a label's name, or its index from 0")
    return label


class HeadSettings(ExchangeSettings):
    label: Annotated[str | int | None, BeforeValidator(_check_label)] = None

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        if self.model is None and not self.servers:
            raise ValueError("a reward scorer needs a model or servers of its own")
        return self


class RewardSettings(HeadSettings):
    kind: Literal["reward"]
