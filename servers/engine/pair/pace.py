"""How far a round drafts before the large model is consulted. It changes speed and never text.

A pass costs something whatever its size, and something for each token. Drafting on spreads the
first over more tokens, but a draft after a rejected one is wasted. So a lone sequence drafts far
ahead, and a batch that already fills the device hardly at all.
"""

import math
from collections import Counter
from typing import NamedTuple

from loomwork.clients.requests import Route
from loomwork.servers.engine.pair.line import Draft, Line
from loomwork.servers.engine.sequence import Pick

_NUM_BANDS = 8  # of the small model's confidence in a draft


class Cost(NamedTuple):
    """Seconds."""

    per_pass: float
    per_token: float


class Pace:
    def __init__(self, drafting: Cost, checking: Cost) -> None:
        self._per_pass = drafting.per_pass
        self._per_token = drafting.per_token + checking.per_token
        self._per_round = checking.per_pass
        self._num_seen: Counter[tuple[bool, int]] = Counter()
        self._num_accepted: Counter[tuple[bool, int]] = Counter()
        self.begin_round()

    def begin_round(self) -> None:
        self._seconds, self._num_tokens = self._per_round, 0.0  # both as expected at its end
        self._chances: dict[Line, float] = {}  # that all of a line's drafts stand

    def note_pass(self, drafts: dict[Line, Draft]) -> None:
        self._seconds += self._per_pass + len(drafts) * self._per_token
        for line, draft in drafts.items():
            chance = self._chances.get(line, 1.0)
            self._num_tokens += chance  # a rejected draft gives a token too
            if draft.is_routed and not draft.outcome:
                band = _band(draft)
                chance *= (self._num_accepted[band] + 2) / (self._num_seen[band] + 3)
            self._chances[line] = chance

    def worth_drafting(self, lines: list[Line]) -> list[Line]:
        """Those whose next draft is expected to lower the round's cost for each token."""
        if not lines:
            return []
        price = self._seconds / self._num_tokens
        gains = {line: self._chances[line] * price - self._per_token for line in lines}
        worthwhile = [line for line, gain in gains.items() if gain >= 0]
        return worthwhile if sum(map(gains.__getitem__, worthwhile)) >= self._per_pass else []

    def learn(self, draft: Draft) -> None:
        if draft.is_routed and isinstance(draft.outcome, Pick):
            self._num_seen[_band(draft)] += 1
            self._num_accepted[_band(draft)] += draft.outcome.route == Route.AGREED


def _band(draft: Draft) -> tuple[bool, int]:
    return draft.distribution.is_greedy, int(math.exp(draft.pick.logprob) * _NUM_BANDS)
