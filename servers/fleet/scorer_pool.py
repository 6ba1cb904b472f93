"""Deals a Python scorer's calls to its processes, and decides whose fault a failure is."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from loomwork.clients.log import log
from loomwork.clients.tasks import task_group
from loomwork.orchestrator.scorers.python import Function
from loomwork.servers.fleet.process import Ended
from loomwork.servers.fleet.scorer import ScorerProcess
from loomwork.servers.fleet.site import Site, Slot
from loomwork.servers.fleet.supervisor import Keeper, keep
from loomwork.servers.score_calls import failure, overrun

# A call is blamed once this many processes have ended while it alone was in them.
_MAX_STRIKES = 3


@dataclass(eq=False)
class _Call:
    arguments: bytes
    reply: asyncio.Future[float]
    is_alone: bool = False  # it gets a process to itself, so that a failure there is its own
    strikes: int = 0


class ScorerPool:
    def __init__(self, function: Function) -> None:
        self._function = function
        self._settings = function.settings
        self._calls: asyncio.Queue[_Call] = asyncio.Queue()

    def keeper(self, site: Site, slot: Slot) -> Keeper:
        return partial(keep, site, slot, partial(ScorerProcess, self._function), self._work)

    async def score(self, prompt: str, response: str, row: Mapping[str, Any]) -> float:
        call = _Call(msgspec.json.encode([prompt, response, dict(row)]), asyncio.Future())
        self._calls.put_nowait(call)
        return await call.reply

    async def _work(self, process: ScorerProcess) -> None:
        """Feed one process until it ends or a call in it overruns."""
        taken: set[_Call] = set()
        try:
            async with task_group() as tasks:
                tasks.create_task(process.watch())
                await self._feed(process, taken, tasks)
        except TimeoutError:
            pass
        except Ended as end:
            if not taken:
                raise
            log.warning("restarting a scorer", function=self._settings.name, reason=str(end))
            if len(taken) == 1:
                [call] = taken
                call.strikes += 1
                if call.strikes == _MAX_STRIKES:
                    self._fail(call, f"was tried {_MAX_STRIKES} times, and its process {end}")
        for call in taken:
            call.is_alone = True
            self._calls.put_nowait(call)

    async def _feed(
        self, process: ScorerProcess, taken: set[_Call], tasks: asyncio.TaskGroup
    ) -> None:
        width = self._settings.concurrency if await process.is_async() else 1
        finished = asyncio.Event()

        async def fewer_than(count: int) -> None:
            while len(taken) >= count:
                finished.clear()
                await finished.wait()

        async def send(call: _Call) -> None:
            await self._send(process, call)
            taken.remove(call)
            finished.set()

        while True:
            await fewer_than(width)
            call = await self._calls.get()
            if call.reply.done():
                continue
            call.is_alone |= width == 1
            if call.is_alone and taken:
                try:
                    await fewer_than(1)
                except asyncio.CancelledError:
                    self._calls.put_nowait(call)
                    raise
            taken.add(call)
            if call.is_alone:
                await send(call)
            else:
                tasks.create_task(send(call))

    async def _send(self, process: ScorerProcess, call: _Call) -> None:
        outcome = await process.call(call.arguments)
        if outcome is None:
            if call.is_alone:
                self._fail(call, overrun(self._settings.timeout_seconds))
            raise TimeoutError
        if isinstance(outcome, str):
            self._fail(call, outcome)
        elif not call.reply.done():
            call.reply.set_result(outcome)

    def _fail(self, call: _Call, reason: str) -> None:
        if not call.reply.done():
            call.reply.set_exception(failure(self._settings.name, reason))
