import asyncio
import json
import os
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

import loomwork

ROOT = Path(__file__).parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOOMWORK = str(Path(sys.executable).with_name("loomwork"))


async def run(job, rows, out=None):
    """`loomwork.run`, while the test's own loop goes on serving."""
    rows = [{"prompt": row} if isinstance(row, str) else row for row in rows]
    return await asyncio.to_thread(loomwork.run, job, rows, out)


@contextmanager
def serving(*arguments, **variables):
    command, env = [LOOMWORK, "serve", *arguments, "--port", "0"], os.environ | variables
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        try:
            url = process.stdout.readline().strip()
            assert url, "loomwork serve did not start"
            yield url
        finally:
            process.terminate()
    assert process.returncode == 0


def write_rows(path, prompts):
    path.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def metric(url, name):
    with urllib.request.urlopen(f"{url}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    [value] = (s.value for f in families for s in f.samples if s.name == f"vllm:{name}")
    return value


def wait_until(condition, seconds=180):
    """The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return found
