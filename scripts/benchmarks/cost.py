"""Nodes per second of the client's CPU time, against a server that answers at once."""

import argparse
import logging
import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import median

from common import HERE, print_table, ratios, server_process, spread, take_turns
from peers import run_peer, search_with_its_hub, search_with_treequest
from workload import draw_words, fresh_prompts, run_loomwork, standard_job

from tests.support.simulation.words import NAME

PEERS = {"its_hub": search_with_its_hub, "TreeQuest": search_with_treequest}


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
        runs["Loomwork, with its journal"] = partial(run_loomwork, url, overrides=named)
        for run in runs.values():
            per_cpu_second(run, 2)  # so that no import is counted
        systems = {
            name: partial(per_cpu_second, run, options.prompts) for name, run in runs.items()
        }
        rates = take_turns(systems, options.rounds)
    best_peer = max((rates[name] for name in PEERS), key=median)
    print_table(
        ["Client", "Nodes per CPU-second", "Ratio to the best peer"],
        [
            [name, spread(each, 0), spread(ratios(each, best_peer), 2)]
            for name, each in rates.items()
        ],
    )


if __name__ == "__main__":
    main()
