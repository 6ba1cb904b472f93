"""How fast rows are read, beside `datasets`, and the time and memory that an export takes."""

import argparse
import asyncio
import csv
import gzip
import json
import os
import random
import shutil
import string
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

from common import LOOMWORK, describe_machine, per_second, print_table, ratios, spread, take_turns

from loomwork import load_job, read_results, read_tree
from loomwork.orchestrator.inputs import open_input
from loomwork.orchestrator.records import Result, RowRecord, Searched
from loomwork.orchestrator.store.writer import open_store
from tests.support.helpers import run
from tests.support.toy_server import EOS, ToyServer

os.environ |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}

_BUILDERS = {
    "jsonl": "json",
    "jsonl.gz": "json",
    "json": "json",
    "csv": "csv",
    "parquet": "parquet",
}
_EXPORTS = ["rows.jsonl", "rows.parquet", "sft.jsonl", "dpo.jsonl", "prm.jsonl", "trees.parquet"]
_NUM_REAL_ROWS = 20
_rng = random.Random(0)
_WORDS = ["".join(_rng.choices(string.ascii_lowercase, k=_rng.randint(2, 8))) for _ in range(9999)]


def write_inputs(folder: Path, num_rows: int) -> None:
    from pyarrow import Table, parquet

    rows = [
        {"id": f"r{i}", "prompt": " ".join(_rng.choices(_WORDS, k=40)), "topic": _WORDS[i % 99]}
        for i in range(num_rows)
    ]
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    (folder / "in.jsonl").write_text(lines)
    (folder / "in.jsonl.gz").write_bytes(gzip.compress(lines.encode(), 1))
    (folder / "in.json").write_text(json.dumps(rows, indent=1))
    with (folder / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    parquet.write_table(Table.from_pylist(rows), folder / "in.parquet")


def read_here(path: Path) -> int:
    """Both passes: the check, and the one that feeds the searches."""

    async def read() -> int:
        async with open_input(path, load_job({"search": {"strategy": "best_of_n"}}), None) as input:
            return sum([1 async for _ in input.read()])

    return asyncio.run(read())


def read_by_datasets(path: Path, streaming: bool) -> int:
    from datasets import load_dataset

    builder, cache = _BUILDERS[path.name.removeprefix("in.")], path.with_name("cache")
    rows = load_dataset(builder, data_files=str(path), streaming=streaming, cache_dir=cache)
    count = sum(1 for _ in rows["train"])
    shutil.rmtree(cache, ignore_errors=True)
    return count


def compare_reading(folder: Path, rounds: int):
    import datasets  # noqa: F401  (so that its import is not timed)

    for suffix in _BUILDERS:
        path = folder / f"in.{suffix}"
        systems = {"here": partial(per_second, read_here, path)}
        systems |= {s: partial(per_second, read_by_datasets, path, s) for s in (False, True)}
        figures = take_turns(systems, rounds)
        best = list(map(max, figures[False], figures[True]))
        thousands = ([each / 1000 for each in found] for found in (figures["here"], best))
        yield (
            suffix,
            *(spread(each, 0) for each in thousands),
            spread(ratios(figures["here"], best)),
        )


async def make_run(folder: Path, num_rows: int) -> None:
    """A few real searches, with 64 nodes of 128 characters. The other rows are copies of them."""
    async with ToyServer().running() as toy:

        def write(prefix, sample):
            text = " ".join(random.Random(f"{prefix}{sample}").choices(_WORDS, k=40)).encode()
            return iter([*text[:100], EOS] if len(prefix) > 7 * 128 else text)

        toy.write, toy.log_odds = write, lambda text: text.count("a") - text.count("b")
        job = toy.job(generator={"step_tokens": 128, "max_tokens": 1024})
        job["search"] = {"strategy": "beam", "budget": 64}
        await run(job, _WORDS[:_NUM_REAL_ROWS], folder)
    real = [(record, read_tree(folder, record["row"])) for record in read_results(folder)]
    async with open_store(folder) as store:
        for row in range(_NUM_REAL_ROWS, num_rows):
            record, tree = real[row % _NUM_REAL_ROWS]
            results = [Result(**result) for result in record["results"]]
            store.save(Searched(RowRecord(row, record["input"], "ok", results=results), tree))
            if row % 2000 == 0:
                await store.committed()


def time_export(folder: Path, name: str) -> str:
    to = folder.with_name(name)
    command = [*LOOMWORK, "export", folder, "--format", to.stem, "--to", to]
    start = time.perf_counter()
    # A child's own figure would start from this process's, so the peak is read while it runs.
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        kibibytes = 0
        while process.poll() is None:
            _, _, rest = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")
            kibibytes = int(rest.split()[0]) if rest else kibibytes
            time.sleep(0.01)
    if process.returncode:
        raise SystemExit(f"the export of {name} failed")
    seconds = time.perf_counter() - start
    to.unlink()
    return f"{seconds:.1f} s, {kibibytes / 1024:.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(describe_machine("datasets", "pyarrow"), "\n")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_inputs(folder, options.rows)
        head = ["Input", "Thousand rows a second", "`datasets`", "Ratio"]
        print_table(head, compare_reading(folder, options.rounds))
        runs = {size: folder / str(size) for size in (options.rows // 10, options.rows)}
        for size, place in runs.items():
            asyncio.run(make_run(place, size))
        print()
        lines = ([name, *(time_export(each, name) for each in runs.values())] for name in _EXPORTS)
        print_table(["Export", *(f"{size:,} rows" for size in runs)], lines)


if __name__ == "__main__":
    main()
