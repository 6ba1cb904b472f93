"""Keeps a process running, whatever it is and wherever it is."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from loomwork.clients.errors import JobError, RunStopped
from loomwork.clients.log import log
from loomwork.clients.tasks import task_group
from loomwork.servers.fleet.process import Ended, Process
from loomwork.servers.fleet.server import Server, ServerProgram
from loomwork.servers.fleet.site import Door, Factory, Site, Slot

# Runs for good, and sets the event when its process is first ready.
type Keeper = Callable[[asyncio.Event], Coroutine[Any, Any, None]]

# A process that has worked for this long is forgiven its earlier crashes.
_STEADY_SECONDS = 600.0
_RESTART_DELAY_SECONDS = 1.0
# One that keeps failing is tried this seldom, while the rest of its team does the work.
_FAILING_DELAY_SECONDS = 300.0


@asynccontextmanager
async def running(keepers: Iterable[Keeper]) -> AsyncIterator[None]:
    """Start them together, enter once all are ready, and stop them together."""
    async with task_group() as group:
        events = {asyncio.Event(): keeper for keeper in keepers}
        tasks = [group.create_task(keeper(ready)) for ready, keeper in events.items()]
        for ready in events:
            await ready.wait()
        yield
        for task in tasks:
            task.cancel()


async def keep[P: Process](
    site: Site,
    slot: Slot,
    factory: Factory[P],
    use: Callable[[P], Awaitable[None]],
    ready: asyncio.Event,
) -> None:
    """`use` raises `Ended` for a crash, and returns to have its process replaced without blame."""
    crashes = 0
    while True:
        ready_at = None
        try:
            # The pool gives up by itself if all of a model's servers stay away.
            async with site.place(slot, factory, slot.is_server and ready.is_set()) as process:
                await process.start()
                if crashes:
                    log.info("restarted", process=slot.name)
                ready.set()
                slot.team.failing.discard(slot.name)
                ready_at = time.monotonic()
                await use(process)
                crashes = 0
        except (JobError, Ended) as error:
            if not ready.is_set():
                raise _first_failure(slot, error) from None
            was_steady = ready_at is not None and time.monotonic() - ready_at > _STEADY_SECONDS
            crashes = 1 if was_steady else crashes + 1
            cause = str(error) if isinstance(error, Ended) else f"cannot be restarted: {error}"
            delay = _RESTART_DELAY_SECONDS * (crashes - 1)
            if crashes > slot.max_restarts or isinstance(error, JobError):
                slot.team.failing.add(slot.name)
                delay = _FAILING_DELAY_SECONDS
            if len(slot.team.failing) == slot.team.size:
                again = f" ({crashes} failures in a row)" if crashes > 1 else ""
                message = f"{slot.name} {cause}{again}; its log is {slot.log_file}"
                raise RunStopped(message) from None
            log.warning("restarting", process=slot.name, reason=cause, in_seconds=delay)
            await asyncio.sleep(delay)


def _first_failure(slot: Slot, error: JobError | Ended) -> Exception:
    if isinstance(error, JobError):
        return error
    tail = f", which ends:\n{error.tail}\n" if error.tail else ""
    message = f"{slot.name} {error} at its start; its log is {slot.log_file}{tail}"
    return (JobError if error.is_own_fault else RunStopped)(message)


def server_keeper(site: Site, slot: Slot, program: ServerProgram, door: Door) -> Keeper:
    async def serve(server: Server) -> None:
        door.lead_to(server)
        await server.watch()

    return partial(keep, site, slot, partial(Server, program, door.port), serve)
