"""Time, memory and disk of the command on many rows, against a server that answers at once."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import HERE, LOOMWORK, describe_machine, print_table, server_process

import loomwork

WORDS = "the a cat owl boat went sang ate green quiet over under morning river stone and".split()  # noqa: SIM905
SETTINGS = ["input.chat=false", "scorer.chat=false", "generator.max_tokens=32", "search.budget=2"]
KILLED_AT = 0.9
_LOOK_SECONDS = 0.01


class Watched:
    """A run, seen from outside by its results file."""

    def __init__(self, command: list[str], results: Path) -> None:
        self._results = results
        self._num_bytes = self.num_rows = 0
        self._count()
        self._start = time.perf_counter()
        self.process = subprocess.Popen(command, stderr=subprocess.DEVNULL)

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._start

    @property
    def peak_mib(self) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024

    def until(self, num_rows: float) -> None:
        while self.num_rows < num_rows:
            if self.process.poll() is not None:
                raise SystemExit(f"the run ended with status {self.process.returncode}")
            time.sleep(_LOOK_SECONDS)
            self._count()

    def _count(self) -> None:
        if self._results.exists():
            with self._results.open("rb") as file:
                file.seek(self._num_bytes)
                while added := file.read(2**20):
                    self._num_bytes += len(added)
                    self.num_rows += added.count(b"\n")


def timed(*arguments: object) -> str:
    start = time.perf_counter()
    subprocess.run([*LOOMWORK, *map(str, arguments)], check=True, capture_output=True)
    return f"{time.perf_counter() - start:.1f}"


def measure(url: str, num_rows: int, folder: Path) -> dict[str, str]:
    rows, out = folder / "in.jsonl", folder / "run"
    with rows.open("w") as file:
        for i in range(num_rows):
            prompt = " ".join(random.choices(WORDS, k=25))
            print(json.dumps({"id": i, "prompt": prompt}), file=file)
    time.sleep(2)  # a file that has only just been written is compared at every resume
    arguments = ["run", str(rows), "--out", str(out), "--server", url, "--strategy", "best_of_n"]
    arguments += ["--question", "Is it good?", *(f"--set={each}" for each in SETTINGS)]
    figures, command, results = {}, [*LOOMWORK, *arguments], out / "results.jsonl"

    run = Watched(command, results)
    run.until(1)
    figures["First result, s"] = f"{run.seconds:.1f}"
    run.until(KILLED_AT * num_rows / 3)
    figures["Peak memory at 30%, MiB"] = f"{run.peak_mib:.0f}"
    run.until(KILLED_AT * num_rows)
    figures["Peak memory at 90%, MiB"] = f"{run.peak_mib:.0f}"
    figures["Rows a second"] = f"{run.num_rows / run.seconds:,.0f}"
    for name in ("after `kill -9` at 90%", "of a file that has been touched"):
        run.process.kill()
        run.process.wait()
        if "touched" in name:
            os.utime(rows)
        num_done = loomwork.read_status(out)["rows"]["done"]
        run = Watched(command, results)
        run.until(num_done + 1)
        figures[f"First result of a resume {name}, s"] = f"{run.seconds:.1f}"
    if run.process.wait():
        raise SystemExit("the resume failed")
    with results.open("rb") as file:
        if sorted(json.loads(line)["row"] for line in file) != list(range(num_rows)):
            raise SystemExit("not every row is there once")
    size = sum(path.stat().st_size for path in out.iterdir())
    figures["Disk, bytes a row"] = f"{size / num_rows:,.0f}"
    figures["`status`, s"] = timed("status", out)
    to = folder / "out.jsonl"
    figures["`export --format sft`, s"] = timed(
        "export", out, "--format", "sft", "--keep", "cut-off", "--to", to
    )
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    options = parser.parse_args()
    print(describe_machine("aiohttp", "msgspec"))
    columns = []
    with server_process(sys.executable, str(HERE / "instant_server.py")) as url:
        for num_rows in options.rows:
            with tempfile.TemporaryDirectory() as folder:
                columns.append(measure(url, num_rows, Path(folder)))
    head = ["", *(f"{each:,} rows" for each in options.rows)]
    print_table(head, ([name, *(each[name] for each in columns)] for name in columns[0]))


if __name__ == "__main__":
    main()
