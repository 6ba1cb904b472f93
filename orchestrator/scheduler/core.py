"""Admits searches, and sends their requests.

A search's priority is its order of admission, so a started search always goes before a later one.
Every request ends in a result, an error or a cancellation.
"""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from loomwork.clients.errors import RequestRejected
from loomwork.clients.model import Model
from loomwork.clients.monitor import Monitor
from loomwork.clients.pool import Displaced, Pin, Unwelcome
from loomwork.clients.replica import now
from loomwork.clients.requests import Prompt, Query, Reading, Sample, Sampling
from loomwork.clients.tasks import gather, task_group
from loomwork.orchestrator.scheduler.placement import Batch, Fleet, Seat
from loomwork.orchestrator.scheduler.requests import Answer, Kind
from loomwork.orchestrator.spending import Spending

# Lets the searches that a reply wakes ask again before the room that it freed is given away.
_BATCH_WINDOW_SECONDS = 0.002


@dataclass(eq=False, slots=True)
class Ticket:
    """A search's place in the scheduler, and its way to the models."""

    scheduler: Scheduler
    priority: int
    seats: dict[Fleet, Seat] = field(default_factory=dict)
    num_active_seats: int = 0
    is_retired: bool = False

    async def sample(self, model: Model, prompt: Prompt, sampling: Sampling) -> list[Sample]:
        groups: list[list[Sample]] = await self.scheduler.ask(self, model, [prompt], sampling)
        return groups[0]

    async def read(self, model: Model, prompts: Sequence[Prompt], query: Query) -> list[Reading]:
        return await self.scheduler.ask(self, model, prompts, query)

    def count_activity(self, change: int) -> None:
        was_idle = not self.num_active_seats
        self.num_active_seats += change
        if not self.is_retired:
            self.scheduler.count_idle((not self.num_active_seats) - was_idle)


class Scheduler:
    """Rows are admitted while few searches are idle: waiting for a replica, or busy elsewhere.

    So live searches are those that fill the servers, plus a few that are ready to take over, and
    the slowest model, scorer or reader sets the pace for all.
    """

    def __init__(
        self, models: Sequence[Model], max_idle: int, spending: Spending | None = None
    ) -> None:
        self.fleets = {model: Fleet(model) for model in models}
        self._max_idle = max_idle
        self._spending = spending if spending and spending.is_capped else None
        self._num_idle = 0
        self._has_room = asyncio.Event()
        self._has_news = asyncio.Event()
        self._priorities = itertools.count()

    async def admit(self) -> Ticket:
        while self._num_idle >= self._max_idle:
            self._has_room.clear()
            await self._has_room.wait()
        self.count_idle(+1)
        return Ticket(self, next(self._priorities))

    def retire(self, ticket: Ticket, *, is_typical: bool = False) -> None:
        """A typical search is one whose size tells what later ones will need."""
        ticket.is_retired = True
        if not ticket.num_active_seats:
            self.count_idle(-1)
        for fleet, seat in ticket.seats.items():
            fleet.retire(seat, is_typical)
        ticket.seats.clear()
        self._has_news.set()

    def count_idle(self, change: int) -> None:
        self._num_idle += change
        if self._num_idle < self._max_idle:
            self._has_room.set()

    async def ask(
        self, ticket: Ticket, model: Model, prompts: Sequence[Prompt], kind: Kind
    ) -> list[Any]:
        spending, fleet = self._spending, self.fleets[model]
        release = await spending.allowance(model, prompts, kind) if spending else None
        answer = Answer(len(prompts), on_settled=release)
        if requests := fleet.merger.requests_for(prompts, kind, answer):
            if fleet not in ticket.seats:
                ticket.seats[fleet] = Seat(ticket.priority, ticket.count_activity)
            fleet.submit(ticket.seats[fleet], requests)
            self._has_news.set()
        return await answer.future

    async def run(self) -> None:
        """Send batches until cancelled. An error that is not one request's is raised from here."""
        async with task_group() as tasks:
            for model in self.fleets:
                for replica in model.pool.replicas:
                    tasks.create_task(Monitor(model.pool, replica, self._has_news.set).run())
            while True:
                await self._has_news.wait()
                await asyncio.sleep(_BATCH_WINDOW_SECONDS)
                self._has_news.clear()
                if self._spending:
                    self._spending.check()
                for fleet in self.fleets.values():
                    for batch in fleet.take_batches():
                        tasks.create_task(self._send(fleet, batch))

    async def _send(self, fleet: Fleet, batch: Batch) -> None:
        lane, members = batch.lane, batch.members
        seat, half = members[0][0], len(members) // 2
        num_timeouts = max([request.num_timeouts for _, request in members])
        pin = Pin(lane.index, num_timeouts, bool(half) or fleet.can_move(seat, lane))
        pin.num_blames = 0 if half else members[0][1].num_blames
        replies: Sequence[object] = ()
        try:
            replies = await _call(fleet.model, batch, pin)
        except (RequestRejected, Unwelcome, Displaced) as error:
            for _, request in members:
                request.num_timeouts = pin.num_timeouts
            if not half:
                members[0][1].num_blames = pin.num_blames if isinstance(error, Displaced) else 0
            if half and not isinstance(error, Displaced):  # one member's fault fails a whole list
                halves = members[:half], members[half:]
                await gather(self._send(fleet, Batch(lane, each)) for each in halves)
                return
            if isinstance(error, Unwelcome):
                fleet.move_off(seat, lane)
            if isinstance(error, RequestRejected):
                fleet.settle(*members[0], error)
            else:
                fleet.put_back(batch)
        else:
            for (seat, request), reply in zip(members, replies, strict=True):
                fleet.settle(seat, request, reply)
        lane.replica.count_returned(batch.num_sequences, is_delivered=bool(replies))
        self._has_news.set()


async def _call(model: Model, batch: Batch, pin: Pin) -> Sequence[object]:
    kind = batch.members[0][1].kind
    prompts = [request.prompt for _, request in batch.members]
    replies: Sequence[object]
    if isinstance(kind, Sampling):
        replies = groups = await model.sample(prompts, kind, pin)
        num_tokens = sum([sample.size for samples in groups for sample in samples])
    else:
        replies, num_tokens = await model.read(prompts, kind, pin), len(prompts)
    batch.lane.replica.window.on_reply(batch.num_sequences, num_tokens, now())
    return replies
