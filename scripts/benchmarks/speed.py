"""Nodes per second on the standard workload: Loomwork beside its_hub and TreeQuest.

The systems take turns, one at a time, each with prompts that no cache has seen.
"""

import argparse
import json
import logging
import random
import subprocess
import tempfile
import time
import urllib.request
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from common import HERE, LOOMWORK, describe_machine, local_process
from peers import run_peer, search_with_its_hub, search_with_treequest
from prometheus_client.parser import text_string_to_metric_families

import loomwork

JOB_FILE = HERE / "standard.toml"
VOCABULARY = (
    "the old keeper walked along a quiet harbour while rain fell over boats and gulls called from "
    "broken roofs near her small house where letters waited unopened on a wooden table beside cold "
    "tea"
)
PEERS = {"its_hub on vLLM": search_with_its_hub, "TreeQuest on vLLM": search_with_treequest}


def draw_words(count: int, num_words: int) -> list[list[str]]:
    """The words of each prompt. Their numbers are spread over a cache block."""
    lengths = (max(1, num_words + random.randint(-16, 16)) for _ in range(count))
    return [random.choices(VOCABULARY.split(), k=length) for length in lengths]


def fresh_prompts(word_lists: list[list[str]]) -> list[str]:
    """New texts of the same lengths, since vLLM's work depends on where in a block they end."""
    openings = (" ".join([first, *random.sample(rest, len(rest))]) for first, *rest in word_lists)
    return [f"{text.capitalize()}. Once upon a time, there was a woman who" for text in openings]


def count_nodes(records: list[dict]) -> int:
    if failed := [record["error"] for record in records if record["status"] != "ok"]:
        raise SystemExit(f"a row failed: {failed[0]}")
    return sum(record["nodes"] for record in records)


def run_loomwork(url: str, prompts: list[str]) -> int:
    job = loomwork.load_job(JOB_FILE, [("generator.servers", [url])])
    return count_nodes(loomwork.run(job, [{"prompt": prompt} for prompt in prompts]))


def run_command(prompts: list[str]) -> int:
    """The whole command, which starts its own process and loads the model."""
    with tempfile.TemporaryDirectory() as folder:
        rows, out = Path(folder, "rows.jsonl"), Path(folder, "run")
        rows.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
        command = [*LOOMWORK, "run", rows, "--out", out, "--job", JOB_FILE]
        subprocess.run(command, check=True, capture_output=True)
        return count_nodes(list(loomwork.read_results(out)))


def prefilled_tokens(url: str | None) -> float:
    """By the server's own counters."""
    if url is None:
        return float("nan")
    with urllib.request.urlopen(f"{url}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    totals = {sample.name: sample.value for family in families for sample in family.samples}
    return totals["vllm:prefix_cache_queries_total"] - totals["vllm:prefix_cache_hits_total"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", required=True, help="vLLM, serving the workload's model")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--words", type=int, default=170)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    job, vllm = loomwork.load_job(JOB_FILE), options.server
    rates, prefills = defaultdict(list), defaultdict(list)

    with local_process(job.generator.model) as local:
        systems: dict[str, tuple[str | None, Callable[[list[str]], int]]] = {
            name: (vllm, partial(run_peer, search, vllm, job)) for name, search in PEERS.items()
        }
        like_for_like = partial(run_peer, search_with_treequest, vllm, job, logprobs=True)
        systems["TreeQuest, asking for log-probabilities too"] = vllm, like_for_like
        systems["Loomwork on vLLM"] = vllm, partial(run_loomwork, vllm)
        systems["Loomwork on its local process"] = local, partial(run_loomwork, local)
        systems["The same, with start-up and model loading"] = None, run_command
        for url in (vllm, local):
            run_loomwork(url, fresh_prompts(draw_words(2, options.words)))  # warms each server up
        for _ in range(options.rounds):
            word_lists = draw_words(options.prompts, options.words)
            for name in random.sample(list(systems), len(systems)):
                url, run = systems[name]
                prompts = fresh_prompts(word_lists)
                before, start = prefilled_tokens(url), time.perf_counter()
                num_nodes = run(prompts)
                rates[name].append(num_nodes / (time.perf_counter() - start))
                prefills[name].append((prefilled_tokens(url) - before) / num_nodes)

    best_peer = max(median(rates[name]) for name in PEERS)
    print(describe_machine("its-hub", "treequest", "torch", "transformers"))
    print("| System | nodes/s, median (range) | Ratio to the best peer | prefill tokens per node |")
    print("|---|---|---|---|")
    for name, (url, _) in systems.items():
        rate, low, high = median(rates[name]), min(rates[name]), max(rates[name])
        prefill = f"{median(prefills[name]):.0f}" if url else ""
        speed = f"{rate:.1f} ({low:.1f} to {high:.1f})"
        print(f"| {name} | {speed} | {rate / best_peer:.2f} | {prefill} |")


if __name__ == "__main__":
    main()
