"""What the settings of every scorer have, and what makes a scorer or a question a gate."""

from typing import ClassVar, Literal, Self

from pydantic import model_validator

from loomwork.orchestrator.settings.section import Section


class GateSettings(Section):
    usual_min: ClassVar[float | None] = None  # where the units of a score give it one

    required: bool = False
    min: float | None = None

    @property
    def least(self) -> float | None:
        """The score that a response must reach, if this is a gate."""
        if not self.required:
            return None
        return self.usual_min if self.min is None else self.min

    @model_validator(mode="after")
    def _check_gate(self) -> Self:
        if self.min is not None and not self.required:
            raise ValueError("min needs required = true")
        if self.required and self.least is None:
            raise ValueError("required needs min, the least score that passes")
        return self


class BaseScorerSettings(GateSettings):
    weight: float = 1.0
    reads: Literal["answer", "all"] = "answer"

    @property
    def vetoes(self) -> dict[int, tuple[str, float]]:
        """The components that are gates by themselves, by position: a name, and its least score."""
        return {}

    @property
    def has_gate(self) -> bool:
        return self.required or bool(self.vetoes)
