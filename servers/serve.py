"""Loads models and serves them on loopback: the body of `loomwork serve` and of a run's process."""

import asyncio
import importlib.util
import os
import signal
import socket
from collections.abc import Callable, Mapping

import uvloop
from aiohttp import web

from loomwork.clients.errors import JobError
from loomwork.clients.log import log

_HOST = "127.0.0.1"


def require_local_extra() -> None:
    for package in ("torch", "transformers", "prometheus_client"):
        if importlib.util.find_spec(package) is None:
            raise JobError(
                f"running a model locally needs {package}: install Loomwork with its `local` "
                'extra (pip install ".[local]" in a clone), or name a server with --server'
            )


def serve(
    dtypes: Mapping[str, str], port: int, cache_gib: float | None, on_ready: Callable[[str], None]
) -> None:
    """Serve each model in its dtype until SIGINT or SIGTERM. Port 0 takes a free one."""
    require_local_extra()
    # The tokenizers' thread pool would take cores from the engine.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    with socket.socket() as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind((_HOST, port))  # before the slow part, so that a taken port fails at once
        except OSError as error:
            raise JobError(f"cannot listen on port {port}: {error.strerror}") from error

        from loomwork.servers.app import create_app
        from loomwork.servers.engine.core import load_engines
        from loomwork.servers.engine.loop import EngineLoop

        engines = load_engines(dtypes, cache_gib)
        for name, engine in engines.items():
            log.info("loaded", model=name, on=engine.description, context=engine.context_tokens)
        loop = EngineLoop(engines.values())

        async def listen() -> None:
            for signum in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(signum, loop.stop)
            runner = web.AppRunner(
                create_app(engines, loop),
                access_log=None,
                handler_cancellation=True,
                shutdown_timeout=0.1,
            )
            await runner.setup()
            try:
                url = f"http://{_HOST}:{listener.getsockname()[1]}"
                await web.SockSite(runner, listener, backlog=1024).start()
                on_ready(url)
                await asyncio.to_thread(loop.run)
            finally:
                loop.stop()
                await runner.cleanup()

        uvloop.run(listen())
