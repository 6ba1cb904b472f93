"""Finds the limit at which a server delivers most, from the pace of its replies alone."""

import math

STEP = 1.4
# Searches move in waves, so a trial needs many windows to be exact. The first ones are short,
# to get near the right limit quickly.
_FIRST_TRIAL_WINDOWS = 3
_MAX_TRIAL_WINDOWS = 32
_MIN_TRIAL_REPLIES = 8
# A trial that is this far behind ends early, as when the trees no longer fit the cache.
_HOPELESS = 0.8
_MIN_LOST_WINDOWS = 8
# A higher limit is better only if throughput follows by at least this power of the change.
_MIN_ELASTICITY = 0.05
_TRIALS_BETWEEN_PROBES = 4


class Climb:
    """Stays at the best limit known, and now and then tries a step up or down."""

    def __init__(self) -> None:
        self._merits: dict[int, float] = {}  # of the limits that are -1, 0 and +1 steps from here
        self._num_stays = 0
        self._num_windows = _FIRST_TRIAL_WINDOWS
        self._begin_trial()

    def add(self, limit: float, num_sequences: int, num_tokens: int, now: float) -> bool:
        """Count a reply. Returns whether the trial is over."""
        is_settling = self._num_sequences < limit  # these were sent under the limit before
        self._num_sequences += num_sequences
        if is_settling:
            self._start = now
            return False
        self._num_replies += 1
        self._num_tokens += num_tokens
        self._seconds = now - self._start
        num_windows = self._num_sequences / limit - 1
        if self._num_replies < _MIN_TRIAL_REPLIES or not self._seconds:
            return False
        is_lost = self._merit(limit) < _HOPELESS * max(self._merits.values(), default=0)
        return num_windows >= self._num_windows or (is_lost and num_windows >= _MIN_LOST_WINDOWS)

    def next_limit(self, limit: float, was_reached: bool) -> float:
        merit, merits = self._merit(limit), self._merits
        self._begin_trial()
        if not was_reached:  # so the limit was not what set the pace
            return limit
        merits[0] = (merit + merits.get(0, merit)) / 2
        move = max(merits, key=merits.__getitem__)
        if move or +1 in merits:
            self._num_windows = min(2 * self._num_windows, _MAX_TRIAL_WINDOWS)
        if not move:
            self._num_stays += 1
            num_probes, rest = divmod(self._num_stays, _TRIALS_BETWEEN_PROBES)
            move = +1 if +1 not in merits else 0 if rest else (-1, +1)[num_probes % 2]
        self._merits = {way - move: each for way, each in merits.items() if abs(way - move) <= 1}
        if move:  # what was known of that limit is old, and the server or the work may have changed
            self._merits.pop(0, None)
        return limit * STEP**move

    def _merit(self, limit: float) -> float:
        return self._num_tokens / self._seconds / math.pow(limit, _MIN_ELASTICITY)

    def _begin_trial(self) -> None:
        self._num_replies = self._num_sequences = self._num_tokens = 0
        self._start = self._seconds = 0.0
