"""How many sequences one server is sent at once: enough to fill it, and little more.

A server that reports its queue is steered by that, and any other by its throughput. Once a server
has refused work as too much, the limit is cut at each refusal and creeps back up between them.
"""

from collections import deque

from loomwork.clients.climb import STEP, Climb

_FIRST_LIMIT = 32
_FIRST_REPORTED_LIMIT = 256
_MIN_REPORTED_LIMIT = 64  # a queue that other clients made must not starve us
_MIN_REQUESTS = 3  # with room for fewer, a step up would let nothing more in, and prove nothing
_MAX_LIMIT = 4096
_CUT = 0.7
_CREEP = 1.05
# Windows that are answered without a refusal, after which the last one is forgotten.
_WINDOWS_TO_FORGET = 30
# A queue must stand for this many reports, since one reply's requests come in a burst.
_REPORTS_TO_SHRINK = 5


class Window:
    def __init__(self, fixed_limit: int | None) -> None:
        self.limit: float = fixed_limit or _FIRST_LIMIT
        self.num_in_flight = 0
        self.num_cuts = 0  # so that requests which were sent together cut the limit once
        self._fixed_limit = fixed_limit
        self._was_reached = False  # work has been held back since the limit was last looked at
        self._queues: deque[float] = deque(maxlen=_REPORTS_TO_SHRINK)
        self._climb = Climb()
        self._num_wary_windows = 0
        self._num_answered = 0
        self._limit_before_cuts: float | None = None  # until the next reply
        self._was_out = False

    @property
    def wants_report(self) -> bool:
        return self._was_reached and not self._fixed_limit

    def has_room(self, num_sequences: int) -> bool:
        if not self.num_in_flight or self.num_in_flight + num_sequences <= self.limit:
            return True
        self._was_reached = True
        if not (self._fixed_limit or self._num_wary_windows):
            self.limit = max(self.limit, min(_MIN_REQUESTS * num_sequences, _MAX_LIMIT))
        return False

    def on_report(self, num_running: float, num_waiting: float) -> None:
        is_first = not self._queues
        self._queues.append(num_waiting)
        if self._fixed_limit or self._num_wary_windows:
            return
        if is_first:
            self._set(max(self.limit, _FIRST_REPORTED_LIMIT))
        elif len(self._queues) == _REPORTS_TO_SHRINK and min(self._queues) > num_running / 2:
            self._set(max(self.limit / _CREEP, min(self.limit, _MIN_REPORTED_LIMIT)))
        else:
            self._set(self.limit * (STEP if self._was_reached and not num_waiting else 1))

    def forget_reports(self) -> None:
        self._queues.clear()

    def on_overload(self, num_cuts_when_sent: int) -> None:
        if num_cuts_when_sent == self.num_cuts:
            self.num_cuts += 1
            self._was_out |= self.limit == 1
            self._limit_before_cuts = self._limit_before_cuts or self.limit
            self._num_wary_windows, self._num_answered = _WINDOWS_TO_FORGET, 0
            self._climb = Climb()
            self._set(min(self.limit, self.num_in_flight or self.limit) * _CUT)

    def on_outage(self) -> None:
        """The server refuses even the least work, so its refusals have said nothing of the load."""
        self._was_out = True

    def on_reply(self, num_sequences: int, num_tokens: int, now: float) -> None:
        if self._was_out and self._limit_before_cuts:
            self._num_wary_windows = 0
            self._set(self._limit_before_cuts)
        self._was_out, self._limit_before_cuts = False, None
        if self._num_wary_windows or self._fixed_limit:
            self._creep(num_sequences)
        elif not self._queues and self._climb.add(self.limit, num_sequences, num_tokens, now):
            self._set(self._climb.next_limit(self.limit, self._was_reached))

    def _creep(self, num_sequences: int) -> None:
        self._num_answered += num_sequences
        if self._num_answered >= self.limit:
            self._num_answered = 0
            self._num_wary_windows = max(0, self._num_wary_windows - 1)
            self._set(self.limit * _CREEP + 1 if self._was_reached else self.limit)

    def _set(self, limit: float) -> None:
        self.limit = max(1, min(limit, self._fixed_limit or _MAX_LIMIT))
        self._was_reached = False
