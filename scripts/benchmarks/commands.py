"""The wall time of each command and Python call, start-up included, on few rows and on many."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from common import HERE, LOOMWORK, describe_machine, print_table, server_process

JOB = """
input.chat = false
generator = {{ servers = ["{url}"], max_tokens = 64 }}
scorer = [{{ questions = ["Is it clear?", "Is it kind?"], chat = false }}]
search = {{ strategy = "best_of_n", budget = 4 }}
"""
STREAM = """
import asyncio, loomwork
async def main():
    async for _ in loomwork.stream("job.toml", "in.csv"): pass
asyncio.run(main())
"""
SYLLABLES = ("ka", "lo", "mi", "ren", "tho", "su", "va", "del")


def call(folder: Path, *command: str) -> None:
    subprocess.run(command, cwd=folder, check=True, capture_output=True)


def view(folder: Path) -> None:
    with server_process(*LOOMWORK, "view", str(folder / "run"), "--port", "0") as url:
        urllib.request.urlopen(url).close()


def tasks(folder: Path) -> dict[str, Callable[[], None]]:
    """In an order in which each finds what it needs. Those that search do so once."""
    command, python = (partial(partial, call, folder, *c) for c in (LOOMWORK, (sys.executable,)))
    run = "run", "in.csv", "--job", "job.toml"
    export = "export", "run", "--keep", "cut-off", "--format"
    return {
        "`--help`": command("--help"),
        "`run --dry-run`": command(*run, "--dry-run"),
        "`run`": command(*run, "--out", "run"),
        "`run`, when all is done": command(*run, "--out", "run"),
        "`status`": command("status", "run"),
        "`export` sft": command(*export, "sft", "--to", "out.jsonl"),
        "`export` dpo, as Parquet": command(*export, "dpo", "--to", "out.parquet"),
        "`view`, to its page": partial(view, folder),
        "`loomwork.run`": python("-c", "import loomwork; loomwork.run('job.toml', 'in.csv')"),
        "`loomwork.stream`": python("-c", STREAM),
        "`loomwork.read_results`": python("-c", "import loomwork; [*loomwork.read_results('run')]"),
    }


def measure(url: str, num_rows: int, folder: Path) -> dict[str, float]:
    (folder / "job.toml").write_text(JOB.format(url=url))
    with (folder / "in.csv").open("w") as file:
        print("id,prompt", file=file)
        for i in range(num_rows):
            words = ("".join(random.choices(SYLLABLES, k=2)) for _ in range(random.randint(5, 300)))
            print(f"{i},{json.dumps(' '.join(words))}", file=file)
    figures = {}
    for name, task in tasks(folder).items():
        seconds = []
        for _ in range(1 if name in ("`run`", "`loomwork.run`", "`loomwork.stream`") else 3):
            start = time.perf_counter()
            task()
            seconds.append(time.perf_counter() - start)
        figures[name] = median(seconds)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[5, 20_000])
    options = parser.parse_args()
    print(describe_machine("aiohttp", "pydantic"))
    columns = []
    with server_process(sys.executable, str(HERE / "instant_server.py")) as url:
        for num_rows in options.rows:
            with tempfile.TemporaryDirectory() as folder:
                columns.append(measure(url, num_rows, Path(folder)))
    head = ["Seconds", *(f"{each:,} rows" for each in options.rows)]
    print_table(head, ([name, *(f"{each[name]:.2f}" for each in columns)] for name in columns[0]))


if __name__ == "__main__":
    main()
