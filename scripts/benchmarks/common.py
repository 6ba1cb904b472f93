"""What the benchmarks share: a warm local process, and a line about the machine."""

import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).parent
LOOMWORK = (sys.executable, "-m", "loomwork")


@contextmanager
def local_process(*models: str) -> Iterator[str]:
    command = [*LOOMWORK, "serve", *models, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            if not (url := process.stdout.readline().strip()):
                raise SystemExit("loomwork serve did not start")
            yield url
        finally:
            process.terminate()


def describe_machine(*packages: str) -> str:
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    return f"{os.cpu_count()} cores, {platform.machine()}; {versions}"
