"""One continuation of one prompt, from the request to its last token."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from loomwork.clients.wire import FinishReason
from loomwork.servers.engine.grammar import Guide
from loomwork.servers.engine.text import TextStream

_GREEDY_BELOW = 1e-5


@dataclass(frozen=True)
class Distribution:
    """How logits become a token. Sequences with equal ones are sampled together."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    allowed_token_ids: tuple[int, ...] = ()  # empty: all

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _GREEDY_BELOW

    def but_for(self, source: object) -> "Distribution":
        """With the values that a request or a generation config sets."""
        given: dict[str, Any] = {name: getattr(source, name, None) for name in vars(self)}
        return replace(self, **{name: value for name, value in given.items() if value is not None})


@dataclass(frozen=True)
class Pick:
    """A token. Log-probabilities are the model's own, before temperature and filters."""

    token_id: int
    logprob: float
    others: dict[int, float]
    is_eos: bool = False
    rank: int = 0  # from 1, and only for a prompt's tokens
    # Of a pair's token: its `Route`, and if it was asked for, its `TracedToken`.
    route: str = ""
    trace: bytes = b""


# What a step gives a sequence: a token, a classifier's logits, or the reason why it failed.
type Outcome = Pick | list[float] | str


class Snapshot(NamedTuple):
    """What of a sequence will not change any more, for another thread to read."""

    text: str
    num_picks: int
    finish_reason: FinishReason | None


@dataclass(eq=False)
class Sequence:
    prompt: list[int]
    max_tokens: int
    text: TextStream
    distribution: Distribution = Distribution()
    min_tokens: int = 0
    num_top_logprobs: int = 0
    named_token_ids: tuple[int, ...] = ()
    uniform: Callable[[], float] = random.random
    guide: Guide | None = None
    # With a number, each prompt token but the first gets a pick, with that many others.
    num_top_prompt_logprobs: int | None = None
    prompt_picks: list[Pick] = field(default_factory=list)
    picks: list[Pick] = field(default_factory=list)
    class_logits: list[float] = field(default_factory=list)  # a classifier's, in place of picks
    # A read gets no token. It keeps the logits at so many of the prompt's last positions instead.
    num_read: int = 0
    logits: dict[int, Any] = field(default_factory=dict)  # by position
    reader: object = None  # for whom a read's tokens stay in the cache, until its next read
    trace_top_k: int = 0
    finish_reason: FinishReason | None = None
    error: str | None = None

    @property
    def scores_prompt(self) -> bool:
        return self.num_top_prompt_logprobs is not None

    @property
    def is_over(self) -> bool:
        return bool(self.finish_reason or self.error)

    @property
    def may_stop(self) -> bool:
        """Whether the next token may end the sequence."""
        return len(self.picks) >= self.min_tokens

    @property
    def output(self) -> list[int]:
        return [pick.token_id for pick in self.picks]

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.output

    def take(self, outcome: Outcome) -> None:
        if isinstance(outcome, str):
            self.error = outcome
            return
        if isinstance(outcome, list):
            self.class_logits, self.finish_reason = outcome, "stop"
            return
        if self.guide and (fault := self.guide.advance(outcome.token_id, outcome.is_eos)):
            self.error = fault
            return
        if outcome.is_eos or self.text.push(outcome.token_id, self.may_stop):
            self.finish_reason = "stop"
        elif len(self.picks) + 1 == self.max_tokens:
            self.finish_reason = "length"
        self.picks.append(outcome)
        if self.guide and self.finish_reason:
            self.guide.close()

    def snapshot(self) -> Snapshot:
        text = self.text.text if self.finish_reason else self.text.settled
        return Snapshot(text, len(self.picks), self.finish_reason)
