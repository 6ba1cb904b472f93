"""Jobs that launch the stand-in `vllm`, and a view of the processes that they start."""

import json
import subprocess
import sys
from contextlib import contextmanager

from tests.support.helpers import LOOMWORK, ROOT, read_lines, wait_until, write_rows
from tests.support.toy_server import ToyServer

PROMPTS = [f"row {i}" for i in range(30)]


def launch_settings(notes, *flags, **settings):
    command = [sys.executable, str(ROOT / "tests/support/stand_in_vllm.py")]
    return {"command": command, "flags": ["--notes", str(notes), *flags], "gpus": 0} | settings


def launching(notes, *flags, **settings):
    job = ToyServer().job()
    launch = launch_settings(notes, *flags, **settings)
    job["generator"] |= {"model": "toy", "servers": [], "launch": launch}
    return job


def starts(notes):
    file = notes / "starts.jsonl"
    return read_lines(file) if file.exists() else []


def held_pids(notes):
    return [int(file.name.removeprefix("held-")) for file in notes.glob("held-*")]


def process_table():
    """The parent and command of every live process."""
    listing = subprocess.check_output(["ps", "-eww", "-o", "pid=,ppid=,stat=,args="], text=True)
    rows = (line.split(maxsplit=3) for line in listing.splitlines())
    return {int(row[0]): (int(row[1]), row[-1]) for row in rows if row[2][0] != "Z"}


def descendants(pid):
    table, found = process_table(), [pid]
    for ancestor in found:
        found += [child for child, (parent, _) in table.items() if parent == ancestor]
    return {child: table[child][1] for child in found[1:]}


def wait_until_gone(pids):
    assert pids
    wait_until(lambda: not process_table().keys() & set(pids), 60)


def wait_until_all_stopped(notes):
    wait_until_gone([start[key] for start in starts(notes) for key in ("pid", "engine")])


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value)


def run_command(folder, job, *flags, prompts=PROMPTS):
    (folder / "job.toml").write_text("".join(f"{k} = {_toml(v)}\n" for k, v in job.items()))
    rows = write_rows(folder / "in.jsonl", prompts)
    return [LOOMWORK, "run", rows, "--job", folder / "job.toml", "--out", folder / "out", *flags]


@contextmanager
def held_midway(folder, job, *flags):
    """The command, with a replica holding its requests. Its stdout goes to the file `stdout`."""
    (folder / "hold").touch()
    with (
        (folder / "stdout").open("wb") as stdout,
        subprocess.Popen(run_command(folder, job, *flags), stdout=stdout) as process,
    ):
        try:
            wait_until(lambda: process.poll() is not None or held_pids(folder))
            assert process.poll() is None
            yield process
        finally:
            process.kill()
