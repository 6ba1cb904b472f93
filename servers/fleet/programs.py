"""The command and environment of each kind of server."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from pydantic import TypeAdapter

from loomwork.orchestrator.hosting import Hosting
from loomwork.orchestrator.job import Job
from loomwork.orchestrator.settings.models import API_KEY_VARIABLE, ModelSettings
from loomwork.orchestrator.store.layout import process_log
from loomwork.servers.fleet.process import python_module
from loomwork.servers.fleet.server import LOOPBACK, ServerProgram
from loomwork.servers.fleet.site import Slot, Team

_VLLM_GRACE_SECONDS = 10  # in which it frees its shared memory
_VLLM_ENV = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # A replica is on one machine, so its own processes meet on loopback too.
    "VLLM_HOST_IP": LOOPBACK,
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "PYTHONUNBUFFERED": "1",
    # Replicas given the same one would compete for the ports from there on.
    "VLLM_PORT": None,
}
_NO_KEYS = dict.fromkeys([API_KEY_VARIABLE, "VLLM_API_KEY"])


def vllm_replicas(
    name: str, role: ModelSettings, log_file: Path
) -> Iterator[tuple[Slot, ServerProgram]]:
    launch = role.launch
    assert launch
    assert role.model
    command = [*launch.command, "serve", role.model, "--disable-uvicorn-access-log"]
    command += ["--tensor-parallel-size", str(launch.tensor_size)]
    command += ["--pipeline-parallel-size", str(launch.pipeline_parallel)]
    command += ["--dtype", role.dtype] if role.dtype != "auto" else []
    command += ["--trust-remote-code"] if role.trust_remote_code else []
    # The last value of a flag counts, so nothing in `flags` can move a replica off loopback.
    command += [*launch.flags, "--host", LOOPBACK, "--port"]
    program = ServerProgram(
        partial(list, command), launch.start_seconds, _VLLM_GRACE_SECONDS, launch.stall_seconds
    )
    env, team = {**_VLLM_ENV, **launch.env, **_NO_KEYS}, Team(launch.replicas)
    for i in range(launch.replicas):
        log = process_log(log_file, f"{name} {i}")
        title = f"vLLM replica {i} of {name}"
        slot = Slot(title, log, launch.num_gpus, env, max_restarts=launch.max_restarts, team=team)
        yield slot, program


def local_processes(
    hosting: Hosting, job: Job, log_file: Path
) -> Iterator[tuple[Slot, ServerProgram]]:
    command = partial(python_module, "loomwork.servers.child")
    program = ServerProgram(command, input=TypeAdapter(Hosting).dump_json(hosting))
    team = Team(job.local.replicas)
    for i in range(job.local.replicas):
        log = process_log(log_file, f"local {i}") if i else log_file
        title = f"local model process {i}" if job.local.replicas > 1 else "the local model process"
        yield Slot(title, log, job.local.gpus, team=team), program
