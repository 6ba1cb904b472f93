"""Nodes per second on the standard workload: Loomwork beside its_hub and TreeQuest.

The systems take turns, one at a time, each with prompts that no cache has seen.
"""

import argparse
import json
import logging
import re
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from common import (
    LOOMWORK,
    describe_machine,
    local_process,
    per_second,
    print_table,
    ratios,
    spread,
    take_turns,
)
from counters import read_prefill
from limit import flops_per_node, matmul_flops
from peers import run_peer, search_with_its_hub, search_with_treequest
from workload import JOB_FILE, count_nodes, draw_words, fresh_prompts, run_loomwork, standard_job

import loomwork

PEERS = {"its_hub on vLLM": search_with_its_hub, "TreeQuest on vLLM": search_with_treequest}
COMMAND = "`loomwork run`, from its first row to its last"
WHOLE_COMMAND = "The same, with start-up and model loading"
WARM = "Loomwork on a `loomwork serve` that is running"


def run_command(prompts: list[str]) -> tuple[float, float]:
    """The nodes per second that the command reports, and those over its whole time."""
    with tempfile.TemporaryDirectory() as folder:
        rows, out = Path(folder, "rows.jsonl"), Path(folder, "run")
        rows.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
        command = [*LOOMWORK, "run", rows, "--out", out, "--job", JOB_FILE]
        start = time.perf_counter()
        done = subprocess.run(command, check=True, capture_output=True, text=True)
        seconds = time.perf_counter() - start
        reported = re.findall(r"([\d.]+) nodes/s", done.stderr)[-1]
        return float(reported), count_nodes(list(loomwork.read_results(out))) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", required=True, help="vLLM, serving the workload's model")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    job, vllm = standard_job(), options.server
    rates, prefills, flops = defaultdict(list), defaultdict(list), []

    def on_a_server(name: str, url: str, run: Callable[[list[str]], int]) -> float:
        def counted() -> int:
            num_nodes = run(fresh_prompts(word_lists))
            prefills[name].append(read_prefill(url).since(before).num_computed / num_nodes)
            return num_nodes

        before = read_prefill(url)
        return per_second(counted)

    def as_a_command() -> float:
        reported, whole = run_command(fresh_prompts(word_lists))
        rates[WHOLE_COMMAND].append(whole)
        flops.append(matmul_flops(job.generator.model))
        return reported

    with local_process(job.generator.model, "--dtype", "bfloat16") as local:
        runs = {name: (vllm, partial(run_peer, peer, vllm, job)) for name, peer in PEERS.items()}
        like_for_like = partial(run_peer, search_with_treequest, vllm, job, logprobs=True)
        runs["TreeQuest, asking for log-probabilities too"] = vllm, like_for_like
        runs["Loomwork on vLLM"] = vllm, partial(run_loomwork, vllm)
        runs[WARM] = local, partial(run_loomwork, local)
        systems = {name: partial(on_a_server, name, *run) for name, run in runs.items()}
        for url in (vllm, local):
            run_loomwork(url, fresh_prompts(draw_words(8, 170)))  # warms each server up
        for _ in range(options.rounds):
            word_lists = draw_words(8, 170)
            for name, [rate] in take_turns(systems | {COMMAND: as_a_command}, 1).items():
                rates[name].append(rate)

    best_peer = max((rates[name] for name in PEERS), key=median)
    print(describe_machine("its-hub", "treequest", "torch", "transformers"))
    print_table(
        ["System", "Nodes/s", "Ratio to the best peer", "Prefill tokens per node"],
        [
            [
                name,
                spread(rates[name]),
                spread(ratios(rates[name], best_peer), 2),
                f"{median(prefills[name]):.0f}" if prefills[name] else "",
            ]
            for name in (*systems, COMMAND, WHOLE_COMMAND)
        ],
    )
    per_node = flops_per_node(job, median(prefills[WARM]))
    shares = ratios(rates[COMMAND], [rate / per_node for rate in flops])
    print(f"Matmul: {spread([rate / 1e9 for rate in flops], 0)} GFLOP/s")
    print(f"A node: {per_node / 1e9:.1f} GFLOP. `loomwork run`'s share: {spread(shares, 2)}")


if __name__ == "__main__":
    main()
