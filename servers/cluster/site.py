"""A Ray cluster as the place for a run's processes: one actor for each."""

import asyncio
import os
import pickle
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

import ray

from loomwork.clients.errors import JobError, RunStopped
from loomwork.clients.log import log
from loomwork.clients.tasks import background
from loomwork.orchestrator.settings.operation import ClusterSettings
from loomwork.servers.cluster.actor import RemoteProcess, actor_class, ask, own_source
from loomwork.servers.cluster.connection import connected, is_the_programs_own
from loomwork.servers.cluster.head import Head
from loomwork.servers.cluster.relay import open_relay
from loomwork.servers.fleet.gpus import count_gpus, visible_gpus
from loomwork.servers.fleet.process import Ended, Process
from loomwork.servers.fleet.site import Door, Factory, Slot

_MAX_CALLS = 2**16  # at once in an actor; the scheduler is what bounds them
_LOG_SECONDS = 1.0
_NOTICE_SECONDS = 15.0
_CLOSE_SECONDS = 15.0


@asynccontextmanager
async def open_cluster(
    settings: ClusterSettings, slots: Sequence[Slot], log_file: Path
) -> AsyncIterator["Cluster"]:
    assert settings.ray
    address, cpus, gpus = settings.ray, settings.server_cpus or 1, None
    async with AsyncExitStack() as stack:
        if is_the_programs_own():
            log.info("using the Ray connection that this program has made")
        else:
            if address == "local":
                # The machine is shared as it is without Ray, so CPUs hold nothing back.
                cpus = settings.server_cpus or _own_cpus()
                num_cpus = sum(cpus if slot.is_server else 1 for slot in slots)
                num_gpus = len(await visible_gpus())
                gpus = count_gpus(slots, num_gpus)
                address = await stack.enter_async_context(local_ray(num_cpus, num_gpus, log_file))
            await stack.enter_async_context(connected(address, log_file))
        if gpus is None:
            usual = int("GPU" in await asyncio.to_thread(ray.cluster_resources))
            gpus = {slot.name: usual if slot.gpus is None else slot.gpus for slot in slots}
        yield Cluster(cpus, gpus, settings.wait_seconds)


@asynccontextmanager
async def local_ray(num_cpus: int, num_gpus: int, log_file: Path) -> AsyncIterator[str]:
    head = Head(num_cpus, num_gpus, log_file)
    try:
        await head.start()
        async with background(head.watch()):
            yield head.address
    except Ended as end:
        raise RunStopped(f"the local Ray {end}; its log is {log_file}") from None
    finally:
        await head.stop()


class Cluster:
    def __init__(self, server_cpus: int, gpus: Mapping[str, int], wait_seconds: float) -> None:
        self._server_cpus = server_cpus
        self._gpus = gpus
        self._placed = {name: asyncio.Event() for name in gpus}
        self._wait_seconds = wait_seconds
        self._actor_class = actor_class()

    @asynccontextmanager
    async def place[P: Process](
        self, slot: Slot, factory: Factory[P], can_wait: bool = False
    ) -> AsyncIterator[P]:
        cpus, gpus = self._server_cpus if slot.is_server else 1, self._gpus[slot.name]
        env = {**slot.env, "CUDA_VISIBLE_DEVICES": ""} if not gpus else dict(slot.env)
        if slot.is_server and gpus:
            env.setdefault("OMP_NUM_THREADS", None)  # Ray's value would override vLLM's choice
            # The largest first, or small ones could spread out and leave no node free enough.
            for name, placed in self._placed.items():
                if self._gpus[name] > gpus:
                    await placed.wait()
        actor = self._actor_class.options(
            num_cpus=cpus, num_gpus=gpus, max_concurrency=_MAX_CALLS
        ).remote(own_source())
        try:
            await self._wait_for_place(actor, f"{slot.name} ({cpus} CPU, {gpus} GPU)", can_wait)
            self._placed[slot.name].set()
            await ask(actor.open, pickle.dumps(partial(factory, env, None)))
            process = RemoteProcess(actor)
            try:
                async with background(_follow_log(process, slot.log_file)):
                    yield cast(P, process)
            finally:
                with suppress(Ended, TimeoutError):
                    async with asyncio.timeout(_CLOSE_SECONDS):
                        await _copy_log(process, slot.log_file)
                        await ask(actor.close)
        finally:
            ray.kill(actor)

    def door(self) -> AbstractAsyncContextManager[Door]:
        return open_relay()

    async def _wait_for_place(self, actor: Any, wanted: str, can_wait: bool) -> None:
        """A cluster may be growing, so a lack of room is no error until it has lasted."""

        async def give_notice() -> None:
            await asyncio.sleep(_NOTICE_SECONDS)
            log.warning(f"waiting for Ray to place {wanted}: {await _describe_room()}")

        try:
            async with asyncio.timeout(None if can_wait else self._wait_seconds):
                async with background(give_notice()):
                    await ask(actor.is_placed)
        except TimeoutError:
            raise JobError(
                f"Ray found no node for {wanted} within cluster.wait_seconds "
                f"({self._wait_seconds:g}): {await _describe_room()}"
            ) from None


def _own_cpus() -> int:
    return len(os.sched_getaffinity(0))


async def _describe_room() -> str:
    total = await asyncio.to_thread(ray.cluster_resources)
    free = await asyncio.to_thread(ray.available_resources)
    amounts = (f"{free.get(kind, 0):g} of {total.get(kind, 0):g} {kind}" for kind in ("CPU", "GPU"))
    return f"the cluster has {' and '.join(amounts)} free, and a process must fit on one node"


async def _follow_log(process: RemoteProcess, file: Path) -> None:
    with suppress(Ended):  # the supervisor hears of that from the process
        while True:
            await asyncio.sleep(_LOG_SECONDS)
            await _copy_log(process, file)


async def _copy_log(process: RemoteProcess, file: Path) -> None:
    output = await process.new_output()
    with suppress(OSError), file.open("ab") as copy:  # a full disk is the store's to report
        copy.write(output)
