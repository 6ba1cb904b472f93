"""Which replica each search uses, and which of the waiting requests go out next.

A search has a seat for each model that it uses, and stays on the replica that holds its prefixes.
A replica takes a new search only when its own have nothing waiting and the new tree fits its
cache. So each takes work as fast as it finishes it, and no queue grows.
"""

from __future__ import annotations

import heapq
import itertools
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from loomwork.clients.model import Model
from loomwork.clients.replica import Replica
from loomwork.clients.requests import Reading
from loomwork.orchestrator.scheduler.footprint import Footprint, Forecast
from loomwork.orchestrator.scheduler.requests import Merger, Request

# A reply comes only when its whole batch is done, so larger batches would leave gaps.
_MIN_BATCH_SEQUENCES = 64
_BATCHES_PER_WINDOW = 4
# The rest is for trees that take longer than others over a step.
_CACHE_SHARE = 0.8
# A move costs a tree its cache, so the other replica must be this much quicker.
_WORTH_A_MOVE = 2.0
# A request that this many working replicas have failed is tried on just one more.
_MAX_AVOIDED_LANES = 3

_REPLIES = (Reading, list)
type _Heap = list[tuple[int, int, Seat]]


@dataclass(eq=False, slots=True)
class Seat:
    """It is in a heap exactly when it has a queue: its lane's, or else the fleet's."""

    priority: int
    on_activity: Callable[[int], None]  # told +1 when it gets work at a replica, and -1 after
    footprint: Footprint | None = None
    lane: Lane | None = None
    queue: deque[Request] = field(default_factory=deque)
    avoided: tuple[Lane, ...] = ()  # they have kept failing one of its requests
    num_open: int = 0  # requests, queued or in flight
    is_active: bool = False
    is_retired: bool = False  # it leaves once its open requests, which others may share, are done

    def update(self) -> None:
        is_active = bool(self.lane and self.num_open)
        if is_active != self.is_active:
            self.is_active = is_active
            self.on_activity(+1 if is_active else -1)


@dataclass(eq=False)
class Lane:
    """A replica, and the searches that are on it."""

    index: int
    replica: Replica[Any]
    heap: _Heap = field(default_factory=list)
    seats: dict[Seat, float] = field(default_factory=dict)  # with the tokens that each holds
    num_held_tokens: float = 0.0

    def hold(self, seat: Seat) -> None:
        tokens = seat.footprint.num_tokens if seat.footprint else 0.0
        self.num_held_tokens += tokens - self.seats.get(seat, 0)
        self.seats[seat] = tokens

    def can_take(self, num_tokens: float) -> bool:
        replica = self.replica
        if self.heap or not replica.is_open:
            return False
        cache_tokens = replica.report and replica.report.cache_tokens
        is_full = cache_tokens and self.num_held_tokens + num_tokens > _CACHE_SHARE * cache_tokens
        # An idle replica takes any tree, or searches on two models could wait for each other.
        return not (is_full and replica.window.num_in_flight) and replica.window.has_room(1)


@dataclass(eq=False, slots=True)
class Batch:
    """Requests of one kind for one replica."""

    lane: Lane
    members: list[tuple[Seat, Request]]
    room: int = 0  # for more of them

    @property
    def num_sequences(self) -> int:
        return len(self.members) * self.members[0][1].num_sequences


class Fleet:
    """The replicas of one model."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.merger = Merger()
        self.lanes = [Lane(i, replica) for i, replica in enumerate(model.pool.replicas)]
        self.unseated: _Heap = []
        self._forecast = Forecast()
        self._arrivals = itertools.count()
        self._batches: list[Batch] = []
        self._open_batches: dict[object, Batch] = {}

    def submit(self, seat: Seat, requests: list[Request]) -> None:
        if seat.footprint is None:
            seat.footprint = self._forecast.begin(requests[0].prompt)
        elif not (seat.num_open or self.unseated):
            self._move_if_worth_it(seat)
        seat.num_open += len(requests)
        self._enqueue(seat, requests)
        seat.update()

    def retire(self, seat: Seat, is_typical: bool) -> None:
        seat.is_retired = True
        if is_typical and seat.footprint:
            self._forecast.learn(seat.footprint)
        if not seat.num_open:
            self._unseat(seat)

    def take_batches(self) -> list[Batch]:
        """All that the replicas have room for, earlier searches first."""
        for lane in self.lanes:
            if not lane.replica.is_up:
                self._evacuate(lane)
            elif lane.heap and lane.replica.is_open:
                self._drain(lane)
        while self.unseated and (best := self._best_lane(self.unseated[0][2])):
            entry = heapq.heappop(self.unseated)
            self._seat(entry[2], best)
            best.heap.append(entry)
            self._drain(best)
        batches, self._batches, self._open_batches = self._batches, [], {}
        return batches

    def put_back(self, batch: Batch) -> None:
        for seat, request in batch.members:
            self._enqueue(seat, [request])

    def can_move(self, seat: Seat, lane: Lane) -> bool:
        avoided = (*seat.avoided, lane)
        return len(avoided) <= _MAX_AVOIDED_LANES and bool(self._lanes_besides(avoided))

    def move_off(self, seat: Seat, lane: Lane) -> None:
        """The fault may be the replica's, such as a bad GPU, though a trivial request works."""
        if lane not in seat.avoided:
            seat.avoided += (lane,)
        if seat.lane is lane:
            self._unseat(seat)
            for entry in [entry for entry in lane.heap if entry[2] is seat]:
                lane.heap.remove(entry)
                heapq.heappush(self.unseated, entry)
            heapq.heapify(lane.heap)

    def settle(self, seat: Seat, request: Request, outcome: object) -> None:
        self.merger.settle(request, outcome)
        lane, footprint = seat.lane, seat.footprint
        assert footprint
        if footprint.is_measured and lane and lane.replica.report and isinstance(outcome, _REPLIES):
            footprint.add(request.prompt, outcome, lane.replica.report.block_tokens)
        seat.num_open -= 1
        if not seat.num_open:
            footprint.end_wave()
            if seat.is_retired:
                self._unseat(seat)
            elif lane:
                lane.hold(seat)
            seat.update()

    def _enqueue(self, seat: Seat, requests: Iterable[Request]) -> None:
        if not seat.queue:
            heap = seat.lane.heap if seat.lane else self.unseated
            heapq.heappush(heap, (seat.priority, next(self._arrivals), seat))
        seat.queue += requests

    def _drain(self, lane: Lane) -> None:
        replica = lane.replica
        batch = None
        while lane.heap:
            seat = lane.heap[0][2]
            while seat.queue:
                request = seat.queue[0]
                if not request.is_wanted:
                    self.settle(seat, seat.queue.popleft(), None)
                    continue
                if not replica.window.has_room(request.num_sequences):
                    return  # so nothing of lower priority slips past
                replica.count_sent(request.num_sequences)
                if not (batch and batch.room and batch.members[0][1].is_like(request)):
                    batch = self._batch_for(lane, request)
                batch.room -= 1
                batch.members.append((seat, seat.queue.popleft()))
            heapq.heappop(lane.heap)

    def _batch_for(self, lane: Lane, request: Request) -> Batch:
        shape = lane, request.kind, type(request.prompt)
        batch = self._open_batches.get(shape)
        if batch is None or not batch.room:
            size = max(_MIN_BATCH_SEQUENCES, int(lane.replica.window.limit / _BATCHES_PER_WINDOW))
            room = max(1, size // request.num_sequences)
            room = min(room, self.model.abilities.max_batch_prompts)
            batch = self._open_batches[shape] = Batch(lane, [], room)
            self._batches.append(batch)
        return batch

    def _best_lane(self, seat: Seat) -> Lane | None:
        """Of the replicas that can take it, the one on which it would end soonest."""
        assert seat.footprint
        num_tokens = seat.footprint.num_tokens
        wanted = (seat.avoided and self._lanes_besides(seat.avoided)) or self.lanes
        lanes = [lane for lane in wanted if lane.can_take(num_tokens)]
        if len(lanes) < 2:
            return lanes[0] if lanes else None
        usual_rate = sum(lane.replica.rate for lane in lanes) / len(lanes) or 1
        return min(
            lanes, key=lambda lane: (len(lane.seats) + 1) / (lane.replica.rate or usual_rate)
        )

    def _lanes_besides(self, avoided: tuple[Lane, ...]) -> list[Lane]:
        return [lane for lane in self.lanes if lane.replica.is_up and lane not in avoided]

    def _move_if_worth_it(self, seat: Seat) -> None:
        """With no new search to fill it, a replica that has run short takes one from another."""
        own = seat.lane
        if own and len(own.seats) > 1 and (best := self._best_lane(seat)) and best is not own:
            own_rate = own.replica.rate
            rate = best.replica.rate or own_rate
            if len(own.seats) * rate > _WORTH_A_MOVE * (len(best.seats) + 1) * own_rate:
                self._unseat(seat)
                self._seat(seat, best)

    def _evacuate(self, lane: Lane) -> None:
        for seat in list(lane.seats):
            self._unseat(seat)
        while lane.heap:
            heapq.heappush(self.unseated, lane.heap.pop())

    def _seat(self, seat: Seat, lane: Lane) -> None:
        seat.lane = lane
        lane.hold(seat)
        seat.update()

    def _unseat(self, seat: Seat) -> None:
        if seat.lane:
            seat.lane.num_held_tokens -= seat.lane.seats.pop(seat)
            seat.lane = None
            seat.update()
