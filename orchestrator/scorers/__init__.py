"""What a scorer is, and how several make one score."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from loomwork.orchestrator.scheduler import Ticket
from loomwork.orchestrator.tree import Score


@dataclass(frozen=True)
class Case:
    """The row whose responses are scored. Its ticket sends requests at the row's priority."""

    prompt: str
    row: Mapping[str, Any]
    ticket: Ticket


class Scorer(Protocol):
    weight: float

    async def score(self, case: Case, responses: Sequence[str]) -> list[Score]:
        """One score for each response. The context journals them."""


def combine(scorers: Sequence[Scorer], scores: Sequence[Score]) -> Score:
    """The weighted sum. A component whose name is taken gets its scorer's number after it."""
    value = 0.0
    parts: dict[str, float] = {}
    coverage: dict[str, float] = {}
    for number, (scorer, score) in enumerate(zip(scorers, scores, strict=True)):
        value += scorer.weight * score.value
        for name, part in score.parts.items():
            label = f"{name} (scorer {number})" if name in parts else name
            parts[label] = part
            if name in score.coverage:
                coverage[label] = score.coverage[name]
    truncated = any(score.truncated for score in scores)
    return Score(value, parts, coverage, truncated, sum(s.num_prompt_tokens for s in scores))
