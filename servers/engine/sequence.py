"""One continuation of one prompt, from the request to its last token."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from loomwork.servers.engine.text import TextStream


@dataclass(frozen=True)
class Distribution:
    """How logits become a token. Sequences with equal ones are sampled together."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0


@dataclass(frozen=True)
class Pick:
    """A sampled token. Log-probabilities are the model's own, before temperature and filters."""

    token_id: int
    logprob: float
    others: dict[int, float]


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
    picks: list[Pick] = field(default_factory=list)
    finish_reason: Literal["stop", "length"] | None = None

    @property
    def may_stop(self) -> bool:
        """Whether the next token may end the sequence."""
        return len(self.picks) >= self.min_tokens

    @property
    def output(self) -> list[int]:
        return [pick.token_id for pick in self.picks]

    def append(self, pick: Pick, is_eos: bool) -> None:
        if is_eos or self.text.push(pick.token_id, self.may_stop):
            self.finish_reason = "stop"
        elif len(self.picks) + 1 == self.max_tokens:
            self.finish_reason = "length"
        self.picks.append(pick)
