"""One priority heap for the requests of every search, sent to the servers in batches.

A search's priority is its order of admission, so a started search always goes before a later one.
Every request ends in a result, an error or a cancellation.
"""

from __future__ import annotations

import asyncio
import heapq
import itertools
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from loomwork.clients.errors import RequestRejected
from loomwork.clients.model import Model
from loomwork.clients.requests import Prompt, Reading, Readout, Sample, Sampling
from loomwork.clients.tasks import gather, task_group
from loomwork.orchestrator.hashing import digest

# A reply comes only when its whole batch is done, so larger batches would leave gaps.
_MAX_BATCH_SEQUENCES = 64
# Lets the searches that a reply wakes ask again before the room that it freed is given away.
_BATCH_WINDOW_SECONDS = 0.002
_MAX_REMEMBERED_READINGS = 2**16

_Lane: TypeAlias = tuple[Model, int]  # a model and one of its replicas
_ReadingKey: TypeAlias = tuple[Model, Readout, bytes]


@dataclass(eq=False, slots=True)
class Ticket:
    """A search's place in the scheduler, and its way to the models."""

    scheduler: Scheduler
    priority: int
    num_in_flight: int = 0
    is_retired: bool = False

    async def sample(self, model: Model, prompt: Prompt, sampling: Sampling) -> list[Sample]:
        samples: list[Sample] = await self.scheduler.submit(self, model, prompt, sampling)
        return samples

    async def read(
        self, model: Model, prompts: Sequence[Prompt], readout: Readout
    ) -> list[Reading]:
        replies = [self.scheduler.submit(self, model, prompt, readout) for prompt in prompts]
        try:
            return list(await asyncio.gather(*replies))
        except RequestRejected:
            for reply in replies:
                reply.cancel()
            raise


@dataclass(eq=False, slots=True)
class _Request:
    ticket: Ticket
    lane: _Lane
    prompt: Prompt
    kind: Sampling | Readout
    key: _ReadingKey | None  # sampled requests are never merged, and have none
    waiters: list[asyncio.Future[Any]]

    @property
    def num_sequences(self) -> int:
        return self.kind.n if isinstance(self.kind, Sampling) else 1


class Scheduler:
    """Rows are admitted while fewer than `max_idle` searches have nothing at a server.

    So live searches are those that fill the servers, plus a few that are ready to take over.
    """

    def __init__(self, max_idle: int) -> None:
        self._max_idle = max_idle
        self._num_idle = 0
        self._has_room = asyncio.Event()
        self._has_news = asyncio.Event()
        self._heap: list[tuple[int, int, _Request]] = []
        self._priorities = itertools.count()
        self._arrivals = itertools.count()
        self._in_flight: Counter[_Lane] = Counter()
        self._unread: dict[_ReadingKey, _Request] = {}
        self._readings: OrderedDict[_ReadingKey, Reading] = OrderedDict()

    async def admit(self) -> Ticket:
        while self._num_idle >= self._max_idle:
            self._has_room.clear()
            await self._has_room.wait()
        self._count_idle(+1)
        return Ticket(self, next(self._priorities))

    def retire(self, ticket: Ticket) -> None:
        ticket.is_retired = True
        if not ticket.num_in_flight:
            self._count_idle(-1)

    def submit(
        self, ticket: Ticket, model: Model, prompt: Prompt, kind: Sampling | Readout
    ) -> asyncio.Future[Any]:
        reply = asyncio.get_running_loop().create_future()
        key = (model, kind, digest(prompt)) if isinstance(kind, Readout) else None
        if key and key in self._readings:
            reply.set_result(self._readings[key])
        elif key in self._unread:
            self._unread[key].waiters.append(reply)
        else:
            # A search stays on one replica, which holds its prefixes.
            lane = model, ticket.priority % model.num_replicas
            request = _Request(ticket, lane, prompt, kind, key, [reply])
            if key:
                self._unread[key] = request
            heapq.heappush(self._heap, (ticket.priority, next(self._arrivals), request))
            self._has_news.set()
        return reply

    async def run(self) -> None:
        """Send batches until cancelled. An error that is not one request's is raised from here."""
        async with task_group() as senders:
            while True:
                await self._has_news.wait()
                await asyncio.sleep(_BATCH_WINDOW_SECONDS)
                self._has_news.clear()
                for batch in self._take_batches():
                    senders.create_task(self._send(batch))

    def _take_batches(self) -> list[list[_Request]]:
        """Take from the top of the heap all that the servers have room for."""
        batches: list[list[_Request]] = []
        open_batches: dict[object, list[_Request]] = {}
        full_lanes = set()
        left = []
        while self._heap:
            entry = heapq.heappop(self._heap)
            request = entry[2]
            load = self._in_flight[request.lane]
            if all(waiter.cancelled() for waiter in request.waiters):
                self._forget(request)
                continue
            if load and load + request.num_sequences > request.lane[0].max_in_flight:
                full_lanes.add(request.lane)  # so nothing of lower priority slips past
            if request.lane in full_lanes:
                left.append(entry)
                continue
            self._count_in_flight(request, +1)
            shape = request.lane, request.kind, type(request.prompt)
            batch = open_batches.get(shape)
            if batch is None or (len(batch) + 1) * request.num_sequences > _MAX_BATCH_SEQUENCES:
                batch = open_batches[shape] = []
                batches.append(batch)
            batch.append(request)
        self._heap = left  # sorted, so a heap
        return batches

    async def _send(self, batch: list[_Request]) -> None:
        (model, replica), kind = batch[0].lane, batch[0].kind
        prompts = [request.prompt for request in batch]
        outcomes: Sequence[object]
        try:
            if isinstance(kind, Sampling):
                outcomes = await model.sample(prompts, kind, replica)
            else:
                outcomes = await model.read(prompts, kind, replica)
        except RequestRejected as error:
            if half := len(batch) // 2:  # a server refuses a whole list for one member's fault
                await gather([self._send(batch[:half]), self._send(batch[half:])])
                return
            outcomes = [error]
        for request, outcome in zip(batch, outcomes, strict=True):
            self._settle(request, outcome)
        self._has_news.set()

    def _settle(self, request: _Request, outcome: object) -> None:
        self._count_in_flight(request, -1)
        self._forget(request)
        if request.key and isinstance(outcome, Reading):
            self._readings[request.key] = outcome
            if len(self._readings) > _MAX_REMEMBERED_READINGS:
                self._readings.popitem(last=False)
        for waiter in request.waiters:
            if waiter.cancelled():
                continue
            if isinstance(outcome, Exception):
                waiter.set_exception(outcome)
            else:
                waiter.set_result(outcome)

    def _forget(self, request: _Request) -> None:
        if request.key:
            del self._unread[request.key]

    def _count_in_flight(self, request: _Request, change: int) -> None:
        self._in_flight[request.lane] += change * request.num_sequences
        ticket = request.ticket
        was_idle = not ticket.num_in_flight
        ticket.num_in_flight += change
        if not ticket.is_retired:
            self._count_idle((not ticket.num_in_flight) - was_idle)

    def _count_idle(self, change: int) -> None:
        self._num_idle += change
        if self._num_idle < self._max_idle:
            self._has_room.set()
