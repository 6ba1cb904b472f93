"""Which strategy searches a row, and its sizes."""

import difflib
import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, model_validator

from loomwork.orchestrator.settings.enumeration import (
    NODES_PER_RESULT,
    NODES_PER_TOKEN,
    EnumerateSettings,
)
from loomwork.orchestrator.settings.models import GeneratorSettings
from loomwork.orchestrator.settings.section import Count, Text

STEPWISE = ("shuttle", "weave", "beam", "particle", "mcts")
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
_NO_TARGET = ("enumerate", "propose", "score")
_WIDTH = 8  # responses' worth of nodes for each result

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
    """A size of 0 stands for one that was left unset; `sized` works those out."""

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

    def sized(self, generator: GeneratorSettings, has_scorer: bool) -> Self:
        """With sizes at which a search reaches the end of a response."""
        strategy, results = self.strategy, self.results
        if not has_scorer and (need := self._need_of_scorer()):
            raise ValueError(f"{need} needs a scorer: give a --question{_cure(need)}")
        depth = math.ceil(generator.max_tokens / generator.usual_step_tokens)
        # Where the width is fixed, a budget is only a cap, and a delimited step may be one token.
        max_depth = generator.max_tokens if generator.step_delimiter else depth
        # These follow one line of descent, so only a subtree of its own keeps a result apart.
        has_one_line = strategy in ("shuttle", "particle", "mcts")
        subtrees = self.subtrees or (results if has_one_line and self.diversity else 1)
        each = math.ceil(results / subtrees)
        beam_width = self.beam_width or (
            max(2, each) if strategy == "beam" and subtrees == 1 else each
        )
        round_budget = self.round_budget or 2 * self.n_expand * beam_width
        affordable = max(1, self.budget // (subtrees * depth)) if self.budget else _WIDTH * each
        particles = self.particles or affordable
        candidates = self.candidates or (4 if has_scorer else 1) * results
        budget = self.budget or {
            "weave": round_budget * max_depth,
            "beam": subtrees * beam_width * self.n_expand * max_depth,
            "particle": subtrees * particles * max_depth,
            "mcts": subtrees * round_budget * max_depth,
            "best_of_n": results * (_WIDTH if has_scorer or self.vote else 1),
            "enumerate": results * NODES_PER_RESULT + generator.max_tokens * NODES_PER_TOKEN,
            "propose": candidates * (1 + self.answers),
            "score": 1,
        }.get(strategy, _WIDTH * max(results, subtrees) * depth)
        if strategy == "propose" and results > candidates:
            raise ValueError(f"search.results is above search.candidates ({candidates})")
        if strategy == "propose" and budget < candidates * (1 + self.answers):
            raise ValueError("search.budget is below candidates * (1 + answers); leave it out")
        if max(results, subtrees) > budget and strategy != "enumerate":
            larger = "results" if results > budget else "subtrees"
            raise ValueError(f"search.{larger} is above search.budget ({budget})")
        sizes = {"subtrees": subtrees, "beam_width": beam_width, "round_budget": round_budget}
        sizes |= {"particles": particles, "candidates": candidates, "budget": budget}
        screen = strategy == "shuttle" if self.screen is None else self.screen
        return self.model_copy(update=sizes | {"screen": screen})

    def _need_of_scorer(self) -> str | None:
        if self.strategy in (*STEPWISE, "score"):
            return self.strategy
        if self.vote == "weighted":
            return "a weighted vote"
        return None if self.target is None else "search.target"


def _cure(need: str) -> str:
    return ", or sample with --strategy best_of_n" if need in STEPWISE else ""
