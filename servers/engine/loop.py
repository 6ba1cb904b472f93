"""The one thread that steps every engine in turn, so that the models share the device."""

import asyncio
import queue
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Iterable
from functools import partial

from loomwork.clients.errors import RequestRejected
from loomwork.servers.engine.core import Engine
from loomwork.servers.engine.sequence import Sequence, Snapshot

# A signal that comes just before a wait does not interrupt it, and is handled only after it.
_MAX_WAIT_SECONDS = 0.5


async def wait_for_grammars(sequences: list[Sequence]) -> None:
    """An engine must never wait for a schema to compile, or meet one that has failed to."""
    for grammar in {sequence.guide.grammar for sequence in sequences if sequence.guide}:
        # Other requests share the compilation, so it outlives this one's cancellation.
        if isinstance(result := await asyncio.shield(asyncio.wrap_future(grammar)), str):
            raise RequestRejected(result)


class _Watcher:
    """Keeps only the latest news of each sequence, so a slow reader costs no memory."""

    def __init__(self, engine: Engine, streams: bool) -> None:
        self.engine = engine
        self.streams = streams
        self.loop = asyncio.get_running_loop()
        self.news: dict[Sequence, Snapshot] = {}
        self.has_news = asyncio.Event()

    def post(self, news: dict[Sequence, Snapshot]) -> None:
        self.news |= news
        self.has_news.set()


class EngineLoop:
    """Only `run`'s thread changes an engine. Other threads send it commands."""

    def __init__(self, engines: Iterable[Engine]) -> None:
        self._engines = list(engines)
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._watchers: dict[Sequence, _Watcher] = {}

    async def complete(self, engine: Engine, sequences: list[Sequence]) -> None:
        """Return when all the sequences have finished. Cancelling frees their work."""
        async for _ in self.follow(engine, sequences, streams=False):
            pass

    async def follow(
        self, engine: Engine, sequences: list[Sequence], streams: bool = True
    ) -> AsyncGenerator[dict[Sequence, Snapshot]]:
        """Run the sequences, and yield those that have moved on. Closing it frees their work."""
        await wait_for_grammars(sequences)
        watcher = _Watcher(engine, streams)
        self._commands.put(partial(self._add, watcher, sequences))
        num_unfinished = len(sequences)
        try:
            while num_unfinished:
                await watcher.has_news.wait()
                watcher.has_news.clear()
                news, watcher.news = watcher.news, {}
                for sequence, snapshot in news.items():
                    if sequence.error:
                        raise RequestRejected(sequence.error)
                    num_unfinished -= snapshot.finish_reason is not None
                yield news
        finally:
            if num_unfinished:
                self._commands.put(partial(self._abort, sequences))

    def stop(self) -> None:
        self._commands.put(None)

    def run(self) -> None:
        """Block until `stop`. A step that raises ends the loop: the cache may be half written."""
        while True:
            while not self._commands.empty() or not any(e.has_work for e in self._engines):
                try:
                    command = self._commands.get(timeout=_MAX_WAIT_SECONDS)
                except queue.Empty:
                    continue
                if command is None:
                    return
                command()
            for engine in self._engines:
                if engine.has_work:
                    self._report(engine.step())

    def _add(self, watcher: _Watcher, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self._watchers[sequence] = watcher
            watcher.engine.backend.add(sequence)

    def _abort(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            if watcher := self._watchers.pop(sequence, None):
                watcher.engine.backend.remove(sequence)

    def _report(self, advanced: list[Sequence]) -> None:
        news: dict[_Watcher, dict[Sequence, Snapshot]] = defaultdict(dict)
        for sequence in advanced:
            if sequence not in self._watchers:  # a pair's read, or one that took several tokens
                continue
            if sequence.is_over:
                news[self._watchers.pop(sequence)][sequence] = sequence.snapshot()
            elif (watcher := self._watchers[sequence]).streams:
                news[watcher][sequence] = sequence.snapshot()
        for watcher, own in news.items():
            watcher.loop.call_soon_threadsafe(watcher.post, own)
