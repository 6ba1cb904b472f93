"""What two real vLLM replicas compute: against an ideal cache, one replica and round-robin.

It ends by killing the second replica in the middle of a run.
"""

import argparse
import asyncio
import logging
import os
import signal

from common import print_table
from counters import Prefill, read_prefill
from proxy import round_robin
from workload import PRESSURE, draw_words, fresh_prompts, run_loomwork, standard_job

import loomwork
from tests.support.simulation.blocks import BlockCache

WORKLOADS = {"standard": (8, 170, {}), "pressure, 16 prompts": (16, 720, PRESSURE)}


def ideal_prefill(choices: list[dict]) -> Prefill:
    """With a cache that evicts nothing, and one sequence at a time."""
    cache = BlockCache(10**12)
    for choice in choices:
        tokens = choice["prompt_token_ids"], choice["token_ids"]
        cache.give_back(*tokens, cache.take(*tokens)[1])
    return Prefill(cache.num_queried, cache.num_hit)


def compare(workload: str, urls: list[str]) -> list[list[str]]:
    count, num_words, overrides = WORKLOADS[workload]
    word_lists, prefills = draw_words(count, num_words), {}

    def run(name: str, servers: list[str]) -> int:
        before, prompts = read_prefill(*urls), fresh_prompts(word_lists)
        num_nodes = run_loomwork(servers[0], prompts, overrides | {"generator.servers": servers})
        prefills[name] = read_prefill(*urls).since(before)
        return num_nodes

    with round_robin(urls[0]) as (url, choices):
        num_nodes = run("One replica", [url])
    prefills["An ideal cache, for the same requests"] = ideal_prefill(choices)
    run("Two replicas", urls)
    with round_robin(*urls) as (url, _):
        run("Two replicas behind round-robin", [url])
    return [
        [workload, name, f"{p.num_computed / num_nodes:.1f}", f"{p.num_cached / p.num_asked:.1%}"]
        for name, p in prefills.items()
    ]


async def run_with_a_kill(urls: list[str], group: int) -> None:
    count, num_words, overrides = WORKLOADS["pressure, 16 prompts"]
    job = standard_job(overrides | {"generator.servers": urls})
    rows = [{"prompt": prompt} for prompt in fresh_prompts(draw_words(count, num_words))]
    num_nodes, done = 0, []
    async for event in loomwork.stream(job, rows):
        if event["event"] == "result" and event["status"] == "ok":
            done.append(event["row"])
        elif event["event"] == "node" and (num_nodes := num_nodes + 1) == 4 * count:
            os.killpg(group, signal.SIGKILL)
    print(f"With a kill: {len(set(done))} of {count} rows, in {len(done)} results")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--servers", nargs=2, required=True, help="vLLM, with --block-size 32")
    parser.add_argument("--kill", type=int, required=True, help="the second one's process group")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    lines = (line for workload in WORKLOADS for line in compare(workload, options.servers))
    print_table(["Workload", "Servers", "Prefill tokens per node", "Cache hits"], lines)
    logging.disable(logging.NOTSET)
    asyncio.run(run_with_a_kill(options.servers, options.kill))


if __name__ == "__main__":
    main()
