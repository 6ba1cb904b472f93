"""One thing that a judge is asked, whether a job lists it or a rubric holds it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self

from loomwork.orchestrator.templates import Template

CASE_FIELDS = frozenset({"prompt", "response"})


@dataclass(frozen=True)
class Criterion:
    name: str
    template: Template
    values: Mapping[str, str]  # of the fields that are the same for every row
    weight: float = 1.0
    wants_yes: bool = True
    least: float | None = None  # the log-odds of the wanted answer that a veto asks for

    @property
    def reserved(self) -> frozenset[str]:
        """The fields that are not a row's columns."""
        return CASE_FIELDS.union(self.values)

    def after(self, statement: str) -> Self:
        """With `statement` in `{parent_q}`, or else just before the question."""
        if "parent_q" in self.template.names:
            values = {"parent_q": f"\n\n{statement}"}
        else:
            values = {"question": f"{statement}\n\n{self.values['question']}"}
        return replace(self, name=f"{statement} {self.name}", values={**self.values, **values})


def check_weights(criteria: Iterable[Criterion]) -> None:
    if math.isinf(sum(criterion.weight for criterion in criteria)):
        raise ValueError("the weights are too large to add up")
