"""What the benchmarks share: a warm local process, turns, and tables."""

import os
import platform
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib.metadata import version
from pathlib import Path
from statistics import median

HERE = Path(__file__).parent
LOOMWORK = (sys.executable, "-m", "loomwork")


def local_process(*arguments: str) -> AbstractContextManager[str]:
    return server_process(*LOOMWORK, "serve", *arguments, "--port", "0")


@contextmanager
def server_process(*command: str) -> Iterator[str]:
    """Yields the URL that it prints."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            if not (url := process.stdout.readline().strip()):
                raise SystemExit("the server did not start")
            yield url
        finally:
            process.terminate()


def describe_machine(*packages: str) -> str:
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    return f"{os.cpu_count()} cores, {platform.machine()}; {versions}"


def per_second(work: Callable[..., int], *arguments: object) -> float:
    start = time.perf_counter()
    return work(*arguments) / (time.perf_counter() - start)


def take_turns(systems: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each system's figure in each round. They run one at a time, in a new order every round."""
    figures: dict[str, list[float]] = {name: [] for name in systems}
    for _ in range(rounds):
        for name in random.sample(list(systems), len(systems)):
            figures[name].append(systems[name]())
    return figures


def ratios(figures: Sequence[float], baseline: Sequence[float]) -> list[float]:
    """Round by round, since a shared machine's speed drifts."""
    return [figure / base for figure, base in zip(figures, baseline, strict=True)]


def spread(figures: Sequence[float], digits: int = 1) -> str:
    middle, low, high = (f"{pick(figures):.{digits}f}" for pick in (median, min, max))
    return f"{middle} ({low} to {high})" if len(figures) > 1 else middle


def print_table(head: Sequence[str], lines: Iterable[Sequence[str]]) -> None:
    print(f"| {' | '.join(head)} |\n{'|---' * len(head)}|", flush=True)
    for cells in lines:
        print(f"| {' | '.join(cells)} |", flush=True)
