"""Where a run's processes go: the interface, and this machine."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from loomwork.servers.fleet.process import Process
from loomwork.servers.fleet.server import LOOPBACK, Server, reserved_port


class Factory[P: Process](Protocol):
    def __call__(self, env: Mapping[str, str | None], log_file: Path | None) -> P: ...


@dataclass(frozen=True)
class Team:
    """Processes that can do each other's work. A run stops when all of them keep failing."""

    size: int = 1
    failing: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Slot:
    """One process's place in a run, which it keeps through restarts."""

    name: str
    log_file: Path
    gpus: int | None = 0  # None: as many as suit the site
    env: Mapping[str, str | None] = field(default_factory=dict)
    is_server: bool = True
    max_restarts: int = 3
    team: Team = field(default_factory=Team)


@dataclass(frozen=True)
class Door:
    """A server's lasting URL. It needs the server on `port`, if any, and `lead_to` told of it."""

    url: str
    port: int | None
    lead_to: Callable[[Server], None]


class Site(Protocol):
    def place[P: Process](
        self, slot: Slot, factory: Factory[P], can_wait: bool = False
    ) -> AbstractAsyncContextManager[P]:
        """A process that is yet to start, and is stopped with the block.

        With `can_wait`, there is no limit on the wait for a free place.
        """

    def door(self) -> AbstractAsyncContextManager[Door]: ...


class ThisMachine:
    def __init__(self, devices: Mapping[str, Sequence[str]]) -> None:
        self._devices = devices

    @asynccontextmanager
    async def place[P: Process](
        self, slot: Slot, factory: Factory[P], can_wait: bool = False
    ) -> AsyncIterator[P]:
        env = dict(slot.env)
        if slot.name in self._devices:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(self._devices[slot.name])
        process = factory(env, slot.log_file)
        try:
            yield process
        finally:
            await process.stop()

    @asynccontextmanager
    async def door(self) -> AsyncIterator[Door]:
        with reserved_port() as port:
            yield Door(f"http://{LOOPBACK}:{port}", port, lambda server: None)
