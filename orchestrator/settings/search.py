"""Which strategy searches a row, and its settings."""

import difflib
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, model_validator

from loomwork.orchestrator.settings.enumeration import EnumerateSettings
from loomwork.orchestrator.settings.section import Count, Text

STEERING = ("shuttle", "weave", "beam", "particle", "mcts")  # by the scores of unfinished responses
STEPWISE = (*STEERING, "rollouts")
BUILT_IN = (*STEPWISE, "best_of_n", "enumerate", "propose", "score")

_WEAVES_OWN = {"n_expand", "round_budget", "beam_width", "max_lookahead"}
_WEAVES_OWN |= {"temperature", "backup", "redraw"}
_OWNERS = {
    **dict.fromkeys(EnumerateSettings.model_fields, "enumerate"),
    **dict.fromkeys(["particles", "resample_below"], "particle"),
    **dict.fromkeys(["exploration", "widening"], "mcts"),
    **dict.fromkeys(["candidates", "answers", "aggregate"], "propose"),
    "response": "score",
    "options": "FILE.py:NAME",
}
_NO_TARGET = ("rollouts", "enumerate", "propose", "score")

Share = Annotated[float, Field(ge=0, le=1)]


def _check_strategy(strategy: str) -> str:
    file, _, name = strategy.rpartition(":")
    if strategy not in BUILT_IN and not (file and name.isidentifier()):
        [nearest] = difflib.get_close_matches(strategy, BUILT_IN, n=1, cutoff=0)
        raise ValueError(
            f"must be one of {', '.join(BUILT_IN)}, or a file and a name in it, as in "
            f'"mine.py:search"; did you mean {nearest!r}?'
        )
    return strategy


def _check_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"is not a regular expression: {error}") from None
    return pattern


class SearchSettings(EnumerateSettings):
    """A size of 0 stands for one that was left unset; `sizes.py` works those out."""

    strategy: Annotated[str, AfterValidator(_check_strategy)] = "shuttle"
    results: Count = 1
    budget: Count = 0
    complete: bool = True
    target: float | None = None
    diversity: Share = 0.5
    screen: bool | None = None  # unset: only for shuttle
    # Searches in steps
    subtrees: Count = 0
    n_expand: Count = 4
    beam_width: Count = 0
    round_budget: Count = 0
    max_lookahead: Count = 3
    temperature: float = Field(default=0.25, ge=0)
    backup: Literal["sum", "mean"] = "sum"
    redraw: bool = False
    particles: Count = 0
    resample_below: Share = 0.5
    exploration: float = Field(default=0.25, ge=0)
    widening: Share = 0.5
    # Best-of-N
    vote: Literal["majority", "weighted"] | None = None
    answer_pattern: Annotated[Text, AfterValidator(_check_pattern)] | None = None
    # Propose
    candidates: Count = 0
    answers: Count = 2
    aggregate: Literal["mean", "best"] = "mean"
    # Score
    response: Text = "{response}"
    # A user's own
    options: dict[str, JsonValue] = {}
    source_hash: Text | None = None

    @property
    def is_own(self) -> bool:
        return self.strategy not in BUILT_IN

    @model_validator(mode="before")
    @classmethod
    def _check_unnamed(cls, data: Any) -> Any:
        """With no strategy named, the default one would ignore the settings of others."""
        if not isinstance(data, dict) or "strategy" in data:
            return data
        if name := min(_OWNERS.keys() & data.keys(), default=None):
            raise ValueError(f'{name} needs strategy = "{_OWNERS[name]}"')
        return data | {"strategy": "weave"} if _WEAVES_OWN & data.keys() else data

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.vote and self.strategy != "best_of_n" and not self.is_own:
            raise ValueError('vote needs strategy = "best_of_n"')
        if self.answer_pattern and not self.vote and not self.is_own:
            raise ValueError('answer_pattern needs vote = "majority" or "weighted"')
        if self.target is not None and (self.vote or self.strategy in _NO_TARGET):
            raise ValueError(f"{'a vote' if self.vote else self.strategy} cannot stop at a target")
        if self.strategy == "particle" and not self.temperature:
            raise ValueError('particle needs a temperature above 0; "beam" is the greedy search')
        if self.strategy == "score" and self.results > 1:
            raise ValueError("score gives one result for each row")
        return self
