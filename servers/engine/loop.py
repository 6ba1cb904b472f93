"""The one thread that steps every engine in turn, so that the models share the device."""

import asyncio
import queue
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from loomwork.servers.engine.core import Engine
from loomwork.servers.engine.sequence import Sequence


@dataclass(eq=False)
class _Request:
    engine: Engine
    unfinished: set[Sequence]
    done: asyncio.Future[None]


class EngineLoop:
    """Only `run`'s thread changes an engine. Other threads send it commands."""

    def __init__(self, engines: Iterable[Engine]) -> None:
        self._engines = list(engines)
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._requests: dict[Sequence, _Request] = {}

    async def complete(self, engine: Engine, sequences: list[Sequence]) -> None:
        """Return when all the sequences have finished. Cancelling frees their work."""
        request = _Request(engine, set(sequences), asyncio.get_running_loop().create_future())
        self._commands.put(partial(self._add, request, sequences))
        try:
            await request.done
        except asyncio.CancelledError:
            self._commands.put(partial(self._abort, request))
            raise

    def stop(self) -> None:
        self._commands.put(None)

    def run(self) -> None:
        """Block until `stop`. A step that raises ends the loop: the cache may be half written."""
        while True:
            while not self._commands.empty() or not any(e.has_work for e in self._engines):
                command = self._commands.get()
                if command is None:
                    return
                command()
            for engine in self._engines:
                if engine.has_work:
                    for sequence in engine.step():
                        self._finish(sequence)

    def _add(self, request: _Request, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self._requests[sequence] = request
            request.engine.batcher.add(sequence)

    def _abort(self, request: _Request) -> None:
        for sequence in request.unfinished:
            del self._requests[sequence]
            request.engine.batcher.remove(sequence)

    def _finish(self, sequence: Sequence) -> None:
        request = self._requests.pop(sequence)
        request.unfinished.remove(sequence)
        if not request.unfinished:
            request.done.get_loop().call_soon_threadsafe(_resolve, request.done)


def _resolve(done: asyncio.Future[None]) -> None:
    if not done.cancelled():
        done.set_result(None)
