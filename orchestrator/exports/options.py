"""What an export can be asked for. This is all that the command imports to show its help."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Literal, get_args

from loomwork.clients.errors import JobError

Format = Literal["rows", "sft", "dpo", "kto", "prm", "trees", "dot", "traces"]
Style = Literal["plain", "conversational"]
Labels = Literal["score", "outcomes"]
Thinking = Literal["keep", "apart", "drop"]

FINISHES = ("eos", "stop", "length", "budget")
FLAWS = ("cut-off", "rejected", "judged-in-part", "empty")

_FOR_TRAINERS = ("sft", "dpo", "kto", "prm")
_OF_RESPONSES = ("rows", *_FOR_TRAINERS)
_OF_ROWS = (*_OF_RESPONSES, "trees", "dot")
_FORMATS_WITH = {
    "style": _FOR_TRAINERS,
    "min_score": _OF_ROWS,
    "finish": _OF_ROWS,
    "keep": _OF_RESPONSES,
    "dedupe": _OF_RESPONSES,
    "row": _OF_ROWS,
    "min_margin": ("dpo",),
    "threshold": ("kto", "prm"),
    "labels": ("prm",),
    "thinking": _OF_RESPONSES,
}


@dataclass(frozen=True)
class Options:
    format: Format
    style: Style | None = None
    min_score: float | None = None
    finish: Sequence[str] = ()
    keep: Sequence[str] = ()
    dedupe: bool = False
    row: Sequence[int] = ()
    min_margin: float | None = None
    threshold: float | None = None
    labels: Labels | None = None
    thinking: Thinking | None = None

    def __post_init__(self) -> None:
        _check_choice("format", [self.format], get_args(Format))
        _check_choice("style", [self.style] if self.style else [], get_args(Style))
        _check_choice("labels", [self.labels] if self.labels else [], get_args(Labels))
        _check_choice("thinking", [self.thinking] if self.thinking else [], get_args(Thinking))
        _check_choice("finish", self.finish, FINISHES)
        _check_choice("keep", self.keep, FLAWS)
        for name, value in self.given.items():
            if self.format not in _FORMATS_WITH[name]:
                raise JobError(f"{flag(name)} is for {', '.join(_FORMATS_WITH[name])}")
            if isinstance(value, float) and not math.isfinite(value):
                raise JobError(f"{flag(name)} must be a finite number")
        if (self.min_margin or 0) < 0:
            raise JobError("--min-margin cannot be below 0")
        if not all(0 <= row < 2**62 for row in self.row):
            raise JobError("--row takes a row's number, from 0")

    @property
    def given(self) -> dict[str, object]:
        """The options that were set, besides the format."""
        values = {each.name: (getattr(self, each.name), each.default) for each in fields(self)[1:]}
        return {name: value for name, (value, unset) in values.items() if value not in (unset, [])}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _check_choice(name: str, values: Sequence[str], choices: Sequence[str]) -> None:
    if isinstance(values, str):
        raise JobError(f"{name} must be a list, as in [{values!r}]")
    for value in values:
        if value not in choices:
            raise JobError(f"{flag(name)} must be one of {', '.join(choices)}, not {value!r}")
