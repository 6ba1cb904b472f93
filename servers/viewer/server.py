"""Serves the viewer on loopback until it is told to stop."""

import asyncio
import os
import signal
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from pathlib import Path

from aiohttp import web

from loomwork.clients.errors import JobError
from loomwork.clients.tasks import background
from loomwork.servers.viewer.app import Viewer
from loomwork.servers.viewer.folder import UNREADABLE, read_progress
from loomwork.servers.viewer.index import RowIndex
from loomwork.servers.viewer.threads import off_loop

DEFAULT_PORT = 8642
_HOST = "127.0.0.1"


def view(folder: Path, port: int | None, announce: Callable[[str], None]) -> None:
    """Block until Ctrl-C or SIGTERM. With no port, it takes the default or else a free one."""

    async def serve() -> None:
        async with viewing(folder, port) as url:
            stop = asyncio.Event()
            for signum in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(signum, stop.set)
            announce(url)
            await stop.wait()

    asyncio.run(serve())


@asynccontextmanager
async def viewing(folder: Path, port: int | None) -> AsyncIterator[str]:
    try:
        await off_loop(read_progress, folder)
    except JobError:
        raise
    except UNREADABLE as error:
        raise JobError(f"cannot read {folder}: {error}") from error
    with _listen(port) as listener, closing(RowIndex(folder)) as index:
        viewer = Viewer(folder, index)
        runner = web.AppRunner(viewer.application(), access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.SockSite(runner, listener).start()
            async with background(viewer.follow()):
                yield f"http://{_HOST}:{listener.getsockname()[1]}/"
        finally:
            await runner.cleanup()


def _listen(port: int | None) -> socket.socket:
    if port is not None and not 0 <= port < 2**16:
        raise JobError(f"cannot listen on port {port}: it must be from 0 to 65535")
    try:
        return socket.create_server((_HOST, DEFAULT_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return _listen(0)
        raise JobError(f"cannot listen on port {port}: {os.strerror(error.errno or 0)}") from error
