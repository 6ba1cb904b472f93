"""Nodes per second of the client's CPU time, against a server that answers at once."""

import argparse
import logging
import sys
import time
from collections.abc import Callable
from functools import partial

from common import HERE, print_table, ratios, server_process, spread, take_turns
from peers import run_peer, search_with_its_hub, search_with_its_hubs_client, search_with_treequest
from workload import draw_words, fresh_prompts, run_loomwork, standard_job

from tests.support.simulation.words import NAME

PEERS = {
    "TreeQuest": search_with_treequest,
    "its_hub, generating through its own client": search_with_its_hubs_client,
    "its_hub, with its steps batched for it": search_with_its_hub,
}
LOOMWORK = "Loomwork, with its journal"


def per_cpu_second(run: Callable[[list[str]], int], num_prompts: int) -> float:
    prompts = fresh_prompts(draw_words(num_prompts, 170))
    start = time.process_time()  # of every thread, so the journal's too
    return run(prompts) / (time.process_time() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    named = {"generator.model": NAME}
    with server_process(sys.executable, str(HERE / "instant_server.py")) as url:
        runs = {name: partial(run_peer, PEERS[name], url, standard_job(named)) for name in PEERS}
        runs[LOOMWORK] = partial(run_loomwork, url, overrides=named)
        for run in runs.values():
            per_cpu_second(run, 2)  # so that no import is counted
        systems = {
            name: partial(per_cpu_second, run, options.prompts) for name, run in runs.items()
        }
        rates = take_turns(systems, options.rounds)
    lines = [[LOOMWORK, spread(rates[LOOMWORK], 0), ""]]
    lines += [[n, spread(rates[n], 0), spread(ratios(rates[LOOMWORK], rates[n]), 2)] for n in PEERS]
    print_table(["Client", "Nodes per CPU-second", "Loomwork's ratio to it"], lines)


if __name__ == "__main__":
    main()
