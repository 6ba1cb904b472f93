"""The settings of a scorer that updates the odds of one question by the answers to others."""

from typing import Literal, Self

from pydantic import model_validator

from loomwork.orchestrator.settings.criterion import Criterion
from loomwork.orchestrator.settings.questions import JudgeSettings, Question
from loomwork.orchestrator.settings.section import Text


class BayesianSettings(JudgeSettings):
    kind: Literal["bayesian"]
    parent: Text

    @property
    def asked(self) -> list[Criterion]:
        """The parent, and then each criterion alone, after its yes and after its no."""
        words = [word[0].upper() + word[1:] for word in (self.yes[0], self.no[0])]
        asked = [self._criterion(self.parent)]
        for criterion in self.criteria:
            asked += [criterion, *(criterion.after(f"{self.parent} {word}.") for word in words)]
        return asked

    @model_validator(mode="after")
    def _check_parent(self) -> Self:
        for criterion in self.criteria:
            if criterion.name == self.parent:
                raise ValueError("the parent is among the questions")
            if self.rubric_text and "parent_q" not in criterion.template.names:
                raise ValueError(f"the rubric's principle {criterion.name!r} needs {{parent_q}}")
        if any(isinstance(each, Question) and each.answer == "no" for each in self.questions):
            raise ValueError("leave out `answer`: the judge finds which one speaks for the parent")
        if self.vetoes:
            raise ValueError("a question here is only evidence: require it in a scorer of its own")
        return self
