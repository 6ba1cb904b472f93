"""One process of a Python scorer. In a process, a function that hangs can be ended."""

import asyncio
import itertools
import json
import socket
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from loomwork.clients.tasks import background
from loomwork.orchestrator.scorers.python import Function
from loomwork.servers.fleet.process import Ended, Process, python_module

_LOAD_SECONDS = 3600  # it may download a model


class ScorerProcess(Process):
    def __init__(
        self, function: Function, env: Mapping[str, str | None], log_file: Path | None
    ) -> None:
        super().__init__({"PYTHONUNBUFFERED": "1", **env}, log_file)
        self._function = function
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[float | str]] = {}
        self._is_async = False

    async def start(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._reader, self._writer = await asyncio.open_unix_connection(sock=ours)
            self._held.callback(self._writer.transport.abort)
            command = python_module("loomwork.servers.fleet.scorer_child")
            await self._spawn(command, stdout=theirs.fileno())
        source = self._function.source
        opening = [str(source.file), source.name, source.texts]
        self._writer.write(json.dumps(opening).encode() + b"\n")
        try:
            async with asyncio.timeout(_LOAD_SECONDS), background(super().watch()):
                self._is_async = json.loads(await self._next_line())
        except TimeoutError:
            raise Ended(f"was not loaded within {_LOAD_SECONDS} s", self._tail()) from None

    async def is_async(self) -> bool:
        return self._is_async

    async def watch(self) -> None:
        """Calls are answered only while this runs."""
        async with background(super().watch()):
            while True:
                number, outcome = json.loads(await self._next_line())
                if (reply := self._waiting.pop(number)).cancelled():
                    continue
                reply.set_result(outcome)

    async def call(self, arguments: bytes) -> float | str | None:
        """Of a JSON list: the score, why there is none, or None if it overruns.

        It is timed here, on its node, so that the loss of a node is not taken for a slow call.
        """
        number = next(self._numbers)
        reply = self._waiting[number] = asyncio.Future[float | str]()
        if not self._writer.is_closing():
            self._writer.write(b"[%d,%b\n" % (number, arguments[1:]))
        with suppress(TimeoutError):
            return await asyncio.wait_for(reply, self._function.settings.timeout_seconds)
        return None

    async def _next_line(self) -> bytes:
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            return await self._reader.readuntil()
        never: asyncio.Future[bytes] = asyncio.Future()
        return await never  # `Process.watch` is about to say how it ended
