"""What a scorer is, and how several make one score."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from loomwork.clients.errors import JobError, RowError
from loomwork.clients.requests import Message, Prompt
from loomwork.orchestrator.scheduler import Ticket
from loomwork.orchestrator.settings.gate import BaseScorerSettings
from loomwork.orchestrator.tree import Score

_TRIAL_PROMPT = "Write about a morning."
_TRIAL_RESPONSES = (
    "Ana opened the shutters and laughed to see the sun.",
    "It rained, the bus never came, and he lost his job.",
)


@dataclass(frozen=True)
class Case:
    """The row whose responses are scored. Its ticket sends requests at the row's priority."""

    prompt: str
    row: Mapping[str, Any]
    ticket: Ticket
    messages: Sequence[Message] = ()  # that a response replies to, unless it continues `prompt`


class Scorer(Protocol):
    weight: float

    @property
    def settings(self) -> BaseScorerSettings: ...

    async def score(self, case: Case, responses: Sequence[str]) -> list[Score]:
        """One score for each response. The context journals them."""

    async def prompts_for(self, case: Case, response: str) -> list[Prompt]:
        """What `score` would send to its model."""

    def split(self) -> Sequence["Scorer"]:
        """Scorers that can be asked apart, and that `combine` to this one's weighted score."""


def combine(weights: Sequence[float], scores: Sequence[Score]) -> Score:
    """The weighted sum. A component whose name is taken gets its scorer's number after it."""
    value = 0.0
    parts: dict[str, float] = {}
    coverage: dict[str, float] = {}
    for number, (weight, score) in enumerate(zip(weights, scores, strict=True)):
        value += weight * score.value
        for name, part in score.parts.items():
            label = f"{name} (scorer {number})" if name in parts else name
            parts[label] = part
            if name in score.coverage:
                coverage[label] = score.coverage[name]
    truncated = any(score.truncated for score in scores)
    num_prompt_tokens = sum(score.num_prompt_tokens for score in scores)
    steps = next((score.steps for score in scores if score.steps), ())
    return Score(value, parts, coverage, truncated, num_prompt_tokens, steps=steps)


async def try_out[T](
    score: Callable[[Case, Sequence[str]], Awaitable[T]],
    columns: Iterable[str],
    ticket: Ticket,
    subject: str,
) -> T:
    """On two trial texts, so that what would fail every row ends the run at its start."""
    case = Case(_TRIAL_PROMPT, dict.fromkeys(columns, "..."), ticket)
    try:
        return await score(case, _TRIAL_RESPONSES)
    except RowError as error:
        raise JobError(f"{subject} cannot be used: {error}") from error
