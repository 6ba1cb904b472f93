"""Runs a whole job, with its journal, against simulated servers in virtual time."""

import asyncio
import os
import random
import tempfile
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from unittest import mock
from urllib.parse import urlsplit

import msgspec

import loomwork
from loomwork.api import execute
from loomwork.clients.tasks import task_group
from loomwork.orchestrator.progress import Progress
from tests.support.simulation.clock import VirtualLoop

_MAX_SECONDS = 100_000
# In virtual time, nothing goes on while a commit waits for a disk.
_IN_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None


def url_of(number):
    return f"http://127.0.0.1:{10000 + number}"


@dataclass
class Outcome:
    num_nodes: int = 0
    result_times: list[float] = field(default_factory=list)
    result_rows: list[int] = field(default_factory=list)
    peak_searches: int = 0

    @property
    def seconds(self):
        return self.result_times[-1]

    @property
    def nodes_per_second(self):
        return self.num_nodes / self.seconds


def simulate(job, prompts, servers, script=None):
    """`servers[i]` is at `url_of(i)`, and the async function `script` runs beside the job."""
    outcome, progress = Outcome(), Progress()

    async def on_event(event):
        outcome.peak_searches = max(outcome.peak_searches, len(progress.live_shares))
        if event["event"] == "result":
            assert event["status"] == "ok", event["error"]
            outcome.result_rows.append(event["row"])
            outcome.num_nodes += event["nodes"]
            outcome.result_times.append(asyncio.get_running_loop().time())

    async def main(folder):
        async with asyncio.timeout(_MAX_SECONDS), task_group() as group:
            beside = [server.run() for server in servers] + ([script()] if script else [])
            tasks = [group.create_task(work) for work in beside]
            rows = [{"prompt": prompt} for prompt in prompts]
            await execute(job, rows, folder, progress, on_event)
            for task in tasks:
                task.cancel()

    job = job if isinstance(job, loomwork.Job) else loomwork.load_job(job)
    random.seed(0)  # for the delays between retries
    with (
        tempfile.TemporaryDirectory(dir=_IN_MEMORY) as folder,
        mock.patch("loomwork.orchestrator.models.open_session", return_value=_session(servers)),
        asyncio.Runner(loop_factory=VirtualLoop) as runner,
    ):
        runner.run(main(Path(folder)))
    assert len(outcome.result_times) == len(prompts)
    return outcome


@asynccontextmanager
async def _session(servers):
    """As much of an aiohttp session as the transport uses."""
    by_port = {urlsplit(url_of(i)).port: server for i, server in enumerate(servers)}

    @asynccontextmanager
    async def request(method, url, data=None, **_):
        parts = urlsplit(str(url))
        body = msgspec.json.decode(data) if data else None
        status, content, headers = await by_port[parts.port].answer(parts.path, body)

        async def read():
            return content

        yield SimpleNamespace(status=status, headers=headers, read=read)

    yield SimpleNamespace(request=request)
