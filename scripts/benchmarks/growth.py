"""CPU time, peak memory and disk for each node, as trees and prompts grow tenfold.

The server answers at once. Each figure is given at the usual size, and then as a multiple of that
at the others, so 1.0 is growth in step with the nodes. Every request carries its whole prefix, so
a deeper node or a longer prompt cannot be quite as cheap.
"""

import argparse
import logging
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import uvloop
from common import HERE, print_table, server_process
from workload import JOB_FILE, draw_words, fresh_prompts

import loomwork
from loomwork.api import execute
from loomwork.orchestrator.progress import Progress
from loomwork.orchestrator.settings.search import BUILT_IN, STEERING
from tests.support.simulation.words import NAME

STEP_TOKENS, MAX_TOKENS, PROMPT_WORDS = 32, 256, 170
FORMATS = ("rows", "sft", "dpo", "kto", "prm", "trees", "dot")
VARIANTS: dict[str, tuple[dict[str, Any], tuple[str, ...]]] = {
    "plain": ({}, BUILT_IN),
    "target": ({"search.target": 99.0}, (*STEERING, "best_of_n")),  # it is never reached
    "screen": ({"search.screen": True}, ("shuttle", "beam", "best_of_n")),
    "stream": ({}, BUILT_IN),
}


class Size(NamedTuple):
    width: int = 1
    depth: int = 1
    prompt: int = 1


class Cost(NamedTuple):
    microseconds: float
    memory_bytes: float
    disk_bytes: float


def job_for(url: str, strategy: str, size: Size, changes: dict[str, Any]) -> loomwork.Job:
    length, width = MAX_TOKENS * size.depth, size.width
    budget = 64 * width * size.depth
    search = {
        "shuttle": {"budget": budget},
        "weave": {"beam_width": width},
        "beam": {"beam_width": 2 * width},
        "particle": {"particles": 8 * width},
        "mcts": {"round_budget": 8 * width},
        "rollouts": {"subtrees": 4 * width},
        "best_of_n": {"budget": 16 * width},
        "enumerate": {"results": 10 * width, "min_probability": 0.0},
        "propose": {"candidates": 4 * width},
        "score": {},
    }[strategy]
    settings = {
        "search": {"strategy": strategy, "screen": False, **search},
        "generator": {"model": NAME, "servers": [url], "max_tokens": length},
    }
    if strategy == "rollouts":  # only a response that ends by itself counts
        settings |= {"generator.min_tokens": length - STEP_TOKENS, "generator.stop": [" sto"]}
        settings |= {"scorer.required": True}
    elif strategy == "enumerate":
        settings |= {"generator.stop": [" sto"]}
    elif strategy == "propose":
        settings |= {"prompter": {"chat": False, "max_tokens": length}}
    return loomwork.load_job(JOB_FILE, [*(settings | changes).items()])


def sizes_for(strategy: str, factor: int) -> dict[str, Size]:
    sizes = {"usual": Size(), "wider": Size(width=factor), "deeper": Size(depth=factor)}
    if strategy == "score":  # it has one node
        del sizes["wider"]
    if strategy == "enumerate":  # a completion is as long as the model makes it
        del sizes["deeper"]
    return sizes | {"longer prompt": Size(prompt=factor)}


def rows_for(size: Size, count: int) -> list[dict[str, str]]:
    prompts = fresh_prompts(draw_words(count, PROMPT_WORDS * size.prompt))
    responses = draw_words(count, MAX_TOKENS * size.depth)
    return [{"prompt": p, "response": " ".join(r)} for p, r in zip(prompts, responses, strict=True)]


def search(job: loomwork.Job, rows: list[dict[str, str]], streams: bool, out: Path) -> None:
    async def encode(event: object) -> None:
        msgspec.json.encode(event)

    uvloop.run(execute(job, rows, out, Progress(), encode if streams else None))


def export(format: Any, folder: Path, out: Path) -> None:
    out.mkdir()
    to = out / ("trees.dot" if format == "dot" else "data.jsonl")
    loomwork.export(folder, format, to, keep=["cut-off"] if format in FORMATS[:5] else [])


def read_trees(folder: Path, _: Path) -> None:
    for record in loomwork.read_results(folder):
        loomwork.read_tree(folder, record["row"])


def measure(work: Callable[[Path], None], warm_up: Callable[[Path], None], out: Path) -> Cost:
    """In a new process, whose peak memory is then this work's."""
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        warm_up(Path(folder) / "out")
    peak, start = peak_bytes(), time.process_time()  # of every thread, so the journal's too
    work(out)
    seconds = time.process_time() - start
    disk_bytes = sum(file.stat().st_size for file in out.glob("*"))
    return Cost(1e6 * seconds, peak_bytes() - peak, disk_bytes)


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def count_nodes(folder: Path) -> float:
    """A whole response of ten times the usual length counts as ten."""
    records, job = list(loomwork.read_results(folder)), loomwork.read_status(folder)["job"]
    if failed := [record["error"] for record in records if record["error"]]:
        raise SystemExit(f"a row failed: {failed[0]}")
    is_whole = job["search"]["strategy"] in ("best_of_n", "propose", "score")
    length = job["generator"]["max_tokens"] / MAX_TOKENS if is_whole else 1
    return length * sum(record["nodes"] or 1 for record in records)


def cells(costs: dict[str, Cost]) -> list[str]:
    line, usual = [], costs["usual"]
    for i, unit in enumerate((1, 1024, 1024)):
        others = (costs.get(name) for name in ("wider", "deeper", "longer prompt"))
        factors = (f"{cost[i] / usual[i]:.1f}" if cost and usual[i] else "-" for cost in others)
        line += [f"{usual[i] / unit:.{1 if i else 0}f}", " / ".join(factors)]
    return line


def lines(url: str, options: argparse.Namespace, pool: ProcessPoolExecutor) -> Iterator[list[str]]:
    def per_node(work: Any, warm_up: Any, out: Path, run: Path) -> Cost:
        cost, count = pool.submit(measure, work, warm_up, out).result(), count_nodes(run)
        return Cost(*(figure / count for figure in cost))

    for strategy in options.strategy or BUILT_IN:
        sizes = sizes_for(strategy, options.factor)
        for variant in options.variant or VARIANTS:
            changes, strategies = VARIANTS[variant]
            if strategy not in strategies:
                continue
            with tempfile.TemporaryDirectory() as name:
                root, costs, streams = Path(name), {}, variant == "stream"
                first = job_for(url, strategy, Size(), changes), rows_for(Size(), 1), streams
                for label, size in sizes.items():
                    rows = rows_for(size, options.rows)
                    work = partial(search, job_for(url, strategy, size, changes), rows, streams)
                    costs[label] = per_node(work, partial(search, *first), *[root / label] * 2)
                yield [f"{strategy}, {variant}", *cells(costs)]
                if (strategy, variant) != (options.export, "plain"):
                    continue
                search(*first, root / "small")
                readers = {f"export {each}": partial(export, each) for each in FORMATS}
                for title, read in (readers | {"read_tree": read_trees}).items():
                    for label in sizes:
                        work, warm_up = (partial(read, root / n) for n in (label, "small"))
                        costs[label] = per_node(work, warm_up, root / (title + label), root / label)
                    yield [f"{strategy}, {title}", *cells(costs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategy", action="append", choices=BUILT_IN)
    parser.add_argument("--variant", action="append", choices=VARIANTS)
    parser.add_argument("--export", default="particle", help="whose trees are exported and read")
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--factor", type=int, default=10)
    options = parser.parse_args()
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["__main__"])
    factors = "wider / deeper / longer prompt"
    head = ["For each node", "CPU µs", factors, "Peak KiB", factors, "Disk KiB", factors]
    with (
        server_process(sys.executable, str(HERE / "instant_server.py")) as url,
        ProcessPoolExecutor(1, processes, max_tasks_per_child=1) as pool,
    ):
        print_table(head, lines(url, options, pool))


if __name__ == "__main__":
    main()
