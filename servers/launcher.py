"""Starts what a run orders, here or on Ray, and chooses the default model."""

import asyncio
import shutil
from asyncio.subprocess import DEVNULL, PIPE
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from loomwork.clients.extras import require_extra
from loomwork.clients.log import log
from loomwork.orchestrator.job import Job
from loomwork.orchestrator.provider import Order, Started
from loomwork.orchestrator.store.layout import process_log
from loomwork.servers.fleet.gpus import deal_gpus
from loomwork.servers.fleet.process import python_module
from loomwork.servers.fleet.programs import local_processes, vllm_replicas
from loomwork.servers.fleet.scorer_pool import ScorerPool
from loomwork.servers.fleet.site import Site, Slot, Team, ThisMachine
from loomwork.servers.fleet.supervisor import running, server_keeper
from loomwork.servers.passed_scorer import calling
from loomwork.servers.serve import require_local_extra

# A default model judges as well as writes, and smaller ones cannot tell good from bad.
SMALL_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
LARGE_MODEL = "Qwen/Qwen3-4B-Instruct-2507"
_LARGE_MODEL_GPU_GIB = 12


class Launcher:
    """The orchestrator's `LocalProvider`."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._is_here = job.cluster.ray in (None, "local")

    async def default_model(self) -> str:
        if not self._is_here:
            return SMALL_MODEL
        require_local_extra()
        if shutil.which("nvidia-smi") is None:
            return SMALL_MODEL
        # Only torch knows whether it can use the GPU, and this process never imports it.
        probe = await asyncio.create_subprocess_exec(
            *python_module("loomwork.servers.engine.hardware"), stdout=PIPE, stderr=DEVNULL
        )
        free_gib, _ = await probe.communicate()
        return LARGE_MODEL if int(free_gib or 0) >= _LARGE_MODEL_GPU_GIB else SMALL_MODEL

    @asynccontextmanager
    async def start(self, order: Order, log_file: Path) -> AsyncIterator[Started]:
        started = Started()
        servers = [
            (started.launches.setdefault(name, []), *replica)
            for name, role in order.launches.items()
            for replica in vllm_replicas(name, role, log_file)
        ]
        if order.local.models:
            if self._is_here:
                require_local_extra()
            processes = local_processes(order.local, self._job, log_file)
            servers += [(started.local_urls, *process) for process in processes]
        workers = []
        for number, function in order.functions.items():
            log.info("loading a scorer", function=function.settings.function)
            pool = ScorerPool(function)
            started.functions[number] = pool.score
            team, gpus = Team(function.settings.workers), function.settings.gpus
            for i in range(function.settings.workers):
                name, file = f"worker {i} of scorer.{number}", f"scorer.{number} {i}"
                slot = Slot(name, process_log(log_file, file), gpus, is_server=False, team=team)
                workers.append((pool, slot))

        async with AsyncExitStack() as stack:
            for number, settings in order.passed.items():
                started.functions[number] = await stack.enter_async_context(calling(settings))
            slots = [slot for _, slot, _ in servers] + [slot for _, slot in workers]
            site = await self._open_site(slots, log_file, stack)
            # Scorers first: a mistake in one shows in a moment, and a model loads for a while.
            await stack.enter_async_context(running(p.keeper(site, slot) for p, slot in workers))
            keepers = []
            for urls, slot, program in servers:
                door = await stack.enter_async_context(site.door())
                urls.append(door.url)
                keepers.append(server_keeper(site, slot, program, door))
            if models := [*(role.model for role in order.launches.values()), *order.local.models]:
                log.info("loading models (the first use downloads them)", models=models)
            async with running(keepers):
                yield started

    async def _open_site(
        self, slots: Sequence[Slot], log_file: Path, stack: AsyncExitStack
    ) -> Site:
        cluster = self._job.cluster
        if cluster.ray:
            require_extra("ray", "--ray", "ray")
        if cluster.ray and slots:
            from loomwork.servers.cluster.site import open_cluster

            ray_log = process_log(log_file, "ray")
            return await stack.enter_async_context(open_cluster(cluster, slots, ray_log))
        if cluster.ray:
            log.warning("Ray is not used: this job starts no model and has no Python scorer")
        return ThisMachine(await deal_gpus(slots))
