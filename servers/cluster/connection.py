"""This process's connection to Ray, kept clear of its signals and its stdout."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import ray

from loomwork.clients.errors import JobError

_REACH_SECONDS = 10.0
_CONNECT_SECONDS = 60.0
_DISCONNECT_SECONDS = 10.0
_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")

# Held while a run owns the connection, of which a process has only one.
_owned = threading.Lock()


def is_the_programs_own() -> bool:
    return ray.is_initialized() and not _owned.locked()


@asynccontextmanager
async def connected(address: str, log_file: Path) -> AsyncIterator[None]:
    host = None if address == "auto" else await _reachable_host(address)
    if not _owned.acquire(blocking=False):
        raise JobError("another run in this program is using Ray; call ray.init first to share it")

    def write_notice(notice: dict[str, Any], **_: object) -> None:
        with log_file.open("a") as log:
            print(*notice["lines"], sep="\n", file=log)

    def connect() -> None:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)

    with ExitStack() as changes:
        changes.callback(_owned.release)
        # Ray prints notices, such as of a worker's death, on stdout, whatever `log_to_driver` is.
        changes.enter_context(patch("ray._private.worker.print_to_stdstream", write_notice))
        # Its crash handler takes SIGTERM too, and gives the process three seconds to live.
        constants = "ray._private.ray_constants"
        changes.enter_context(patch(f"{constants}.RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True))
        # Under `uv run` it would upload the working directory, with its inputs and run folders.
        changes.enter_context(patch(f"{constants}.RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
        if host in _LOOPBACK_NAMES:  # else it swaps in the address that has a route to 8.8.8.8
            changes.enter_context(patch(f"{constants}.ENABLE_RAY_CLUSTER", False))
        connecting = _in_thread(connect)
        try:
            try:
                await asyncio.wait_for(asyncio.wrap_future(connecting), _CONNECT_SECONDS)
            except Exception as error:
                reason = str(error) or "it does not answer"
                raise JobError(f"cannot join the Ray cluster at {address}: {reason}") from None
            yield
        finally:

            def disconnect() -> None:
                if connecting.exception() is None:  # waits, if it was given up on
                    ray.shutdown()

            with suppress(TimeoutError):
                leaving = asyncio.wrap_future(_in_thread(disconnect))
                await asyncio.wait_for(leaving, _DISCONNECT_SECONDS)


async def _reachable_host(address: str) -> str:
    """Ray itself would go on trying a mistyped address for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port or "/" in address:
        raise JobError(
            f"--ray takes local, auto or the head's HOST:PORT, not {address!r}. "
            "Run Loomwork on a node of the cluster"
        )
    try:
        async with asyncio.timeout(_REACH_SECONDS):
            _, writer = await asyncio.open_connection(host, port)
    except (OSError, UnicodeError) as error:
        reason = str(error) or "it does not answer"
        raise JobError(f"there is no Ray cluster at {address}: {reason}") from None
    writer.close()
    return host


def _in_thread(work: Callable[[], None]) -> Future[None]:
    """Off the main thread Ray sets no signal handler, and a daemon cannot hold up an exit."""
    done: Future[None] = Future()
    done.set_running_or_notify_cancel()

    def run() -> None:
        try:
            work()
        except Exception as error:
            done.set_exception(error)
        else:
            done.set_result(None)

    threading.Thread(target=run, daemon=True).start()
    return done
