"""A pair's sequence, with the tokens that are drafted for it and not yet decided."""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from loomwork.servers.engine.sampler import Odds
from loomwork.servers.engine.sequence import Distribution, Outcome, Pick, Sequence

_BLOCK_TOKENS = 8


class Draws(NamedTuple):
    """All the randomness of one position, each from [0, 1)."""

    to_draft: float
    to_accept: float
    to_replace: float


@dataclass(eq=False)
class Draft:
    """One position, as the sampler sees it, and what the small model makes of it."""

    tokens: list[int]  # those before it
    distribution: Distribution
    may_stop: bool
    num_top_logprobs: int
    trace_top_k: int
    draws: Draws
    named_token_ids: tuple[int, ...] = ()
    guide: None = None  # a guide cannot go back on a draft
    logits: Tensor = field(init=False)
    odds: Odds = field(init=False)
    pick: Pick = field(init=False)  # the small model's own choice
    is_routed: bool = False
    outcome: Outcome | None = None  # once it is decided


class Line:
    def __init__(self, sequence: Sequence) -> None:
        self.sequence = sequence
        self.drafts: list[Draft] = []
        self._tokens = list(sequence.prompt)  # those that are decided
        # A position keeps its draws when its draft is thrown away, since nothing that is kept has
        # depended on them. So the text is the same however far ahead the drafts went.
        self._draws: list[Draws] = []
        starts = range(0, len(self._tokens), _BLOCK_TOKENS)
        blocks = [hash(tuple(self._tokens[i : i + _BLOCK_TOKENS])) for i in starts]
        self._prefixes = frozenset(accumulate(blocks, lambda *both: hash(both)))

    @property
    def tokens(self) -> list[int]:
        return self._tokens + [draft.pick.token_id for draft in self.drafts]

    def share_prompt(self, known: set[int]) -> int:
        """Add its prefixes to those of other lines. Returns the most tokens that are new."""
        before = len(known)
        known |= self._prefixes
        return min(len(self.sequence.prompt), (len(known) - before) * _BLOCK_TOKENS)

    def may_draft(self, num_ahead: int) -> bool:
        """`num_ahead` is how many drafts may follow one that could yet be rejected."""
        sequence, drafts = self.sequence, self.drafts
        first_routed = next((i for i, each in enumerate(drafts) if each.is_routed), len(drafts))
        return (
            not sequence.is_over
            and len(sequence.picks) + len(drafts) < sequence.max_tokens
            and len(drafts) - first_routed <= num_ahead
            and not (drafts and (drafts[-1].pick.is_eos or isinstance(drafts[-1].outcome, str)))
        )

    def next_draft(self) -> Draft:
        sequence, uniform = self.sequence, self.sequence.uniform
        if len(self._draws) == len(self.drafts):
            self._draws.append(Draws(uniform(), uniform(), uniform()))
        return Draft(
            self.tokens,
            sequence.distribution,
            len(sequence.picks) + len(self.drafts) >= sequence.min_tokens,
            sequence.num_top_logprobs,
            sequence.trace_top_k,
            self._draws[len(self.drafts)],
        )

    def commit(self) -> list[Draft]:
        """Give the sequence the first drafts, as far as they are decided, and return those."""
        taken = []
        while self.drafts and (outcome := self.drafts[0].outcome):
            taken.append(self.drafts.pop(0))
            self._draws.pop(0)
            self.sequence.take(outcome)
            if isinstance(outcome, Pick):
                self._tokens.append(outcome.token_id)
            if self.sequence.is_over or self._tokens[-1] != taken[-1].pick.token_id:
                self.drafts.clear()
        return taken
