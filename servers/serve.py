"""Loads models and serves them on loopback: the body of `loomwork serve` and of a run's process."""

import asyncio
import importlib.util
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager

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
    # Huge pages for torch's large tensors, which spares the cache most of its page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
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
        for signum in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signum, lambda *_: loop.stop())
        # The engines stay on the thread that loaded them. A second one that used torch would get
        # its own OpenMP team, and with more threads than cores OpenMP sleeps between operations.
        with _listening(create_app(engines, loop), listener):
            on_ready(f"http://{_HOST}:{listener.getsockname()[1]}")
            loop.run()


@contextmanager
def _listening(app: web.Application, listener: socket.socket) -> Iterator[None]:
    """Answer HTTP requests on a thread of their own."""

    async def start() -> web.AppRunner:
        runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1
        )
        await runner.setup()
        await web.SockSite(runner, listener, backlog=1024).start()
        return runner

    with closing(uvloop.new_event_loop()) as events:
        runner = events.run_until_complete(start())
        thread = threading.Thread(target=events.run_forever)
        thread.start()
        try:
            yield
        finally:
            asyncio.run_coroutine_threadsafe(runner.cleanup(), events).result()
            events.call_soon_threadsafe(events.stop)
            thread.join()
