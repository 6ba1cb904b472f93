"""A model server on its node's loopback."""

import asyncio
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from loomwork.clients.http import open_session
from loomwork.clients.report import parse_report
from loomwork.clients.tasks import background
from loomwork.servers.fleet.process import Ended, Process

LOOPBACK = "127.0.0.1"
_POLL_SECONDS = 0.1
_LOOKS_PER_STALL = 10
_HEALTH_TIMEOUT = aiohttp.ClientTimeout(total=10)


@dataclass(frozen=True)
class ServerProgram:
    command: Callable[[], Sequence[str]]  # worked out on the node; the port is its last word
    start_seconds: float | None = None
    grace_seconds: int = 0
    stall_seconds: float | None = None
    input: bytes = b""


@dataclass(frozen=True)
class Reply:
    status: int
    content_type: str
    body: bytes


@contextmanager
def reserved_port() -> Iterator[int]:
    """A port that a server can bind, and that Linux gives to nobody else in between."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((LOOPBACK, 0))
        yield holder.getsockname()[1]


class Server(Process):
    def __init__(
        self,
        program: ServerProgram,
        port: int | None,
        env: Mapping[str, str | None],
        log_file: Path | None,
    ) -> None:
        super().__init__(env, log_file)
        self._program = program
        self._port = port or self._held.enter_context(reserved_port())
        self._url = f"http://{LOOPBACK}:{self._port}"
        self._session = open_session()

    async def start(self) -> None:
        program = self._program
        command = [*program.command(), str(self._port)]
        await self._spawn(command, program.grace_seconds, input=program.input)
        try:
            async with asyncio.timeout(program.start_seconds), background(super().watch()):
                while not await self._is_healthy():  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_SECONDS)
        except TimeoutError:
            cause = f"was not ready within launch.start_seconds ({program.start_seconds:g})"
            raise Ended(cause, self._tail()) from None

    async def watch(self) -> None:
        """A wedged engine stays alive, and goes on saying that it is healthy."""
        if (seconds := self._program.stall_seconds) is None:
            return await super().watch()
        num_generated: float | None = None
        num_still = 0
        async with background(super().watch()):
            while num_still < _LOOKS_PER_STALL:
                await asyncio.sleep(seconds / _LOOKS_PER_STALL)
                num_still += 1
                with suppress(Ended, TimeoutError):
                    async with asyncio.timeout(seconds / _LOOKS_PER_STALL):
                        report = parse_report(
                            (await self.exchange("GET", "/metrics", b"")).body, ""
                        )
                    is_busy = report and (report.num_running or report.num_waiting)
                    if not (report and is_busy and report.num_generated_tokens == num_generated):
                        num_still = 0
                    num_generated = report.num_generated_tokens if report else None
        raise Ended(f"did nothing for launch.stall_seconds ({seconds:g})", self._tail())

    async def exchange(self, method: str, path: str, body: bytes) -> Reply:
        headers = {"Content-Type": "application/json"}
        try:
            async with self._session.request(
                method, self._url + path, data=body or None, headers=headers, allow_redirects=False
            ) as response:
                return Reply(response.status, response.content_type, await response.read())
        except aiohttp.ClientError as error:
            raise Ended(f"does not answer: {error}") from None

    async def stop(self) -> None:
        try:
            await super().stop()
        finally:
            await self._session.close()

    async def _is_healthy(self) -> bool:
        with suppress(aiohttp.ClientError, TimeoutError):
            async with self._session.get(f"{self._url}/health", timeout=_HEALTH_TIMEOUT) as reply:
                return reply.status == 200
        return False
