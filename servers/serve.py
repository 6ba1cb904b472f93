"""Loads models and serves them: the body of `loomwork serve` and of a run's process."""

import asyncio
import atexit
import gc
import ipaddress
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

import uvloop
from aiohttp import web

from loomwork.clients.errors import JobError
from loomwork.clients.extras import require_extra
from loomwork.clients.log import log
from loomwork.orchestrator.hosting import Hosting
from loomwork.orchestrator.settings.models import API_KEY_VARIABLE


def require_local_extra() -> None:
    packages, otherwise = (
        ("torch", "transformers", "llguidance"),
        ", or name a server with --server",
    )
    require_extra("local", "running a model locally", *packages, otherwise=otherwise)


def serve(
    hosting: Hosting,
    on_ready: Callable[[str], None],
    host: str = "127.0.0.1",
    port: int = 0,
    api_key: str = "",
) -> None:
    """Serve the models until SIGINT or SIGTERM. Port 0 takes a free one."""
    require_local_extra()
    # The tokenizers' thread pool would take cores from the engine.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # Huge pages for torch's large tensors, which spares the cache most of its page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if not any(settings.trust_remote_code for settings in hosting.models.values()):
        # transformers and bitsandbytes run kernels from the hub unasked. Only one has a switch.
        os.environ["USE_HUB_KERNELS"] = "0"
        sys.modules.setdefault("kernels", None)  # type: ignore[arg-type]
    # Before the slow part, so that a taken port fails at once.
    with _bind(host, port, is_guarded=bool(api_key)) as listener:
        with _long_lived():
            from loomwork.servers.app import create_app
            from loomwork.servers.engine.assembly import load_engines
            from loomwork.servers.engine.loop import EngineLoop

        engines = load_engines(hosting)
        for name, engine in engines.items():
            facts = {"context": engine.context_tokens, "shares_prefixes": engine.is_on_the_trie}
            log.info("loaded", model=name, on=engine.description, **facts)
        loop = EngineLoop(engines.values())
        for signum in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signum, lambda *_: loop.stop())
        # The engines stay on the thread that loaded them. A second one that used torch would get
        # its own OpenMP team, and with more threads than cores OpenMP sleeps between operations.
        with _listening(create_app(engines, loop, api_key), listener):
            address, port = listener.getsockname()[:2]
            on_ready(f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}")
            loop.run()


@contextmanager
def _long_lived() -> Iterator[None]:
    """Spare the garbage collector, now and later, the million objects that the imports make."""
    gc.disable()
    try:
        yield
        gc.freeze()
        atexit.register(gc.unfreeze)  # or Triton reports its objects as leaks, in thirty lines
    finally:
        gc.enable()


@contextmanager
def _bind(host: str, port: int, is_guarded: bool) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            address = socket.getaddrinfo(host, port, listener.family)[0][4]
            if not (is_guarded or ipaddress.ip_address(address[0]).is_loopback):
                raise JobError(
                    f"other machines could reach {host}, so put a key in {API_KEY_VARIABLE} first"
                )
            listener.bind(address)
            listener.listen()  # until then, another process could bind it too
        except (OSError, UnicodeError) as error:
            raise JobError(f"cannot listen on port {port} of {host}: {error}") from error
        yield listener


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
