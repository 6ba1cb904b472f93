"""Nodes per second when the live trees do not fit vLLM's cache: Loomwork beside hand-set caps."""

import argparse
import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import median

from common import print_table, ratios, spread, take_turns
from counters import read_prefill
from peers import Server, run_peer, search_greedily
from workload import PRESSURE, count_nodes, draw_words, fresh_prompts, run_loomwork, standard_job

import loomwork

LOOMWORK = "Loomwork, default settings"
GATHER = "`asyncio.gather` over all prompts"

# Runs the prompts, and calls back with the nodes of each search as it ends.
System = Callable[[list[str], Callable[[int], None]], None]


def with_loomwork(url: str, prompts: list[str], on_result: Callable[[int], None]) -> None:
    async def main() -> None:
        job = standard_job(PRESSURE | {"generator.servers": [url]})
        async for event in loomwork.stream(job, [{"prompt": prompt} for prompt in prompts]):
            if event["event"] == "result":
                on_result(count_nodes([event]))

    asyncio.run(main())


def with_cap(url: str, cap: int, prompts: list[str], on_result: Callable[[int], None]) -> None:
    room = asyncio.Semaphore(cap)

    async def search(server: Server, prompt: str) -> None:
        async with room:
            await search_greedily(server, prompt)
        on_result(server.job.search.budget)

    run_peer(search, url, standard_job(PRESSURE), prompts, logprobs=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", required=True, help="vLLM, serving the workload's model")
    parser.add_argument("--caps", type=int, nargs="+", required=True, help="searches at once")
    parser.add_argument("--prompts", type=int, default=48, help="a cap of this many is no cap")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    url = options.server
    firsts, prefills, rates = defaultdict(list), defaultdict(list), defaultdict(list)

    def measure(name: str, system: System) -> float:
        results: list[tuple[float, int]] = []
        before, start = read_prefill(url), time.perf_counter()
        system(fresh_prompts(word_lists), lambda n: results.append((time.perf_counter(), n)))
        seconds, num_nodes = time.perf_counter() - start, sum(n for _, n in results)
        firsts[name].append(100 * (results[0][0] - start) / seconds)
        prefills[name].append(read_prefill(url).since(before).num_computed / num_nodes)
        print(f"{name}: {num_nodes / seconds:.2f} nodes/s", flush=True)
        return num_nodes / seconds

    systems: dict[str, System] = {LOOMWORK: partial(with_loomwork, url)}
    for cap in options.caps:
        name = f"Capped at {cap} searches" if cap < options.prompts else GATHER
        systems[name] = partial(with_cap, url, cap)
    run_loomwork(url, fresh_prompts(draw_words(2, 720)), PRESSURE)  # warms the server up
    for _ in range(options.rounds):
        word_lists = draw_words(options.prompts, 720)
        turns = {name: partial(measure, name, system) for name, system in systems.items()}
        for name, [rate] in take_turns(turns, 1).items():
            rates[name].append(rate)
    print_table(
        [
            "Client",
            "Nodes/s",
            "Loomwork's ratio to it",
            "Prefill tokens per node",
            "First result, %",
        ],
        [
            [
                name,
                spread(rates[name], 2),
                spread(ratios(rates[LOOMWORK], rates[name]), 2) if name != LOOMWORK else "",
                f"{median(prefills[name]):.0f}",
                spread(firsts[name], 0),
            ]
            for name in systems
        ],
    )


if __name__ == "__main__":
    main()
