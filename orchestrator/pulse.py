"""What a running job shows of itself to the viewer: its pace, and a few trees as they grow."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from loomwork.orchestrator.context import Context
from loomwork.orchestrator.progress import Progress

_BEAT_SECONDS = 2.0
_RECENT_BEATS = 15
_MAX_HISTORY = 256
_MAX_TREES = 8
_MAX_NODES = 5000  # of those together, so that a beat takes the run little time


class _Counts(NamedTuple):
    seconds: float
    rows: int
    nodes: int
    tokens: int


class Pulse:
    def __init__(
        self, progress: Progress, live: Mapping[int, Context], record: Callable[[object], None]
    ) -> None:
        self._progress = progress
        self._live = live
        self._record = record
        self._history = [_Counts(0.0, 0, 0, 0)]
        self._recent = deque(self._history, _RECENT_BEATS)

    async def run(self) -> None:
        """The history covers the whole run, by losing every other beat whenever it is full."""
        stride = 1
        try:
            for number in itertools.count(1):
                await asyncio.sleep(_BEAT_SECONDS)
                self._beat(self._trees())
                if number % stride == 0:
                    self._history.append(self._recent[-1])
                if len(self._history) == _MAX_HISTORY:
                    self._history, stride = self._history[::2], stride * 2
        finally:
            self._beat([])

    def _beat(self, trees: list[dict[str, Any]]) -> None:
        progress, before = self._progress, self._recent[0]
        counts = progress.num_new_rows, progress.num_nodes, progress.num_generated_tokens
        self._recent.append(now := _Counts(progress.seconds, *counts))
        seconds, *gains = (new - old for new, old in zip(now, before, strict=True))
        rates = (gain / seconds if seconds else 0.0 for gain in gains)
        self._record(
            {
                "time": time.time(),
                "seconds_left": progress.seconds_left,
                "rates": dict(zip(_Counts._fields[1:], rates, strict=True)),
                "pace": [*self._history, now],
                "live": trees,
            }
        )

    def _trees(self) -> list[dict[str, Any]]:
        trees, room = [], _MAX_NODES
        for context in itertools.islice(self._live.values(), _MAX_TREES):
            if len(context.nodes) <= room:
                room -= len(context.nodes)
                tree = context.describe()
                trees.append({"row": context.index, "input": context.row, "tree": tree})
        return trees
