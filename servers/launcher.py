"""Starts and stops the local process for a run, and chooses the default model."""

import asyncio
import json
import shutil
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from loomwork.clients.errors import JobError, RunStopped
from loomwork.clients.log import log
from loomwork.clients.tasks import background
from loomwork.orchestrator.job import Job
from loomwork.orchestrator.settings.models import LoadSettings
from loomwork.servers.serve import require_local_extra

# A default model judges as well as writes, and smaller ones cannot tell good from bad.
SMALL_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
LARGE_MODEL = "Qwen/Qwen3-4B-Instruct-2507"
_LARGE_MODEL_GPU_GIB = 12

# -P keeps the working directory, with whatever modules the user has there, off the import path.
_RUN_MODULE = (sys.executable, "-P", "-m")


class LocalProcess:
    """The orchestrator's `LocalProvider`."""

    async def default_model(self) -> str:
        require_local_extra()
        if shutil.which("nvidia-smi") is None:
            return SMALL_MODEL
        # Only torch knows whether it can use the GPU, and this process never imports it.
        probe = await asyncio.create_subprocess_exec(
            *_RUN_MODULE, "loomwork.servers.engine.hardware", stdout=PIPE, stderr=DEVNULL
        )
        free_gib, _ = await probe.communicate()
        return LARGE_MODEL if int(free_gib or 0) >= _LARGE_MODEL_GPU_GIB else SMALL_MODEL

    @asynccontextmanager
    async def serve(
        self, models: Mapping[str, LoadSettings], cache_gib: float | None, log_file: Path
    ) -> AsyncIterator[str]:
        require_local_extra()
        log.info("loading models (the first use downloads them)", models=list(models))
        settings = {name: each.model_dump() for name, each in models.items()}
        with log_file.open("ab") as output:
            process = await asyncio.create_subprocess_exec(
                *_RUN_MODULE,
                "loomwork.servers.child",
                json.dumps([settings, cache_gib]),
                stdin=PIPE,
                stdout=PIPE,
                stderr=output,
                start_new_session=True,  # Ctrl-C goes to the run, which stops things in order
            )
        try:
            url = await _next_report(process, log_file)
            async with background(_next_report(process, log_file)):
                yield url
        finally:
            with suppress(ProcessLookupError):
                process.kill()  # it holds nothing worth saving
            await process.communicate()


def provider_for(job: Job) -> LocalProcess:
    return LocalProcess()


async def _next_report(process: Process, log_file: Path) -> str:
    """The process's URL. Anything else that it reports, or its end, is raised."""
    assert process.stdout
    if line := await process.stdout.readline():
        report = json.loads(line)
        if "error" in report:
            raise JobError(report["error"])
        return str(report["url"])
    status = await process.wait()
    cause = "was killed (out of memory?)" if status == -9 else f"ended with status {status}"
    raise RunStopped(f"the local model process {cause}; its log is {log_file}")
