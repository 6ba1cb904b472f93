"""A one-node Ray on loopback, in a process of its own so that it ends as any other does."""

import asyncio
import os
import re
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from loomwork.clients.tasks import background
from loomwork.servers.fleet.process import Process, python_module

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 2
_MAX_TMP_CHARS = 24  # Ray's sockets go far below it, and their paths cannot pass 107 bytes
_ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # On any system, this makes 127.0.0.1 the node's address, found without asking for a route.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # it reports SIGTERM as a crash
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Ray would otherwise start an idle worker for each CPU that the node declares.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


class Head(Process):
    def __init__(self, num_cpus: int, num_gpus: int, log_file: Path) -> None:
        super().__init__(_ENV, log_file)
        self.address = ""
        self._resources = [str(num_cpus), str(num_gpus)]

    async def start(self) -> None:
        usual = tempfile.gettempdir()
        parent = os.environ.get("RAY_TMPDIR") or (usual if len(usual) <= _MAX_TMP_CHARS else "/tmp")
        folder = tempfile.TemporaryDirectory(prefix="lw-", dir=parent, ignore_cleanup_errors=True)
        arguments = [*self._resources, self._held.enter_context(folder)]
        await self._spawn([*python_module(__spec__.name), *arguments], _GRACE_SECONDS)
        async with background(self.watch()):
            while not (found := re.search(r"Ray is at (\S+)\n", self._output())):  # noqa: ASYNC110
                await asyncio.sleep(_POLL_SECONDS)
        self.address = found[1]


def main() -> None:
    from unittest.mock import patch

    import ray

    num_cpus, num_gpus, folder = sys.argv[1:]
    # With the dashboard and usage reports off, Ray still starts its API server, which asks the
    # clouds' metadata addresses where it is. No setting stops that, and nothing here needs it.
    with patch("ray._private.node.Node.start_api_server"):
        ray.init(
            "local",
            num_cpus=int(num_cpus),
            num_gpus=int(num_gpus),
            include_dashboard=False,
            log_to_driver=False,
            object_store_memory=2**29,  # it holds only requests and replies under way
            _temp_dir=folder,
        )

    def leave(*_: object) -> None:
        # The whole group is being ended, so Ray's own shutdown would wait on what has gone.
        shutil.rmtree(folder, ignore_errors=True)  # an owner that was killed cannot
        os._exit(0)

    signal.signal(signal.SIGTERM, leave)
    print(f"Ray is at {ray.get_runtime_context().gcs_address}", flush=True)
    while True:
        signal.pause()


if __name__ == "__main__":
    main()
