"""How fast each strategy makes its nodes at its default sizes, alone and beside other rows."""

import argparse
import logging
from functools import partial

from common import describe_machine, local_process, per_second, print_table, spread, take_turns
from workload import count_nodes, draw_words, fresh_prompts, standard_job

import loomwork

STRATEGIES = "shuttle", "weave", "beam", "particle", "mcts", "best_of_n"
LENGTHS = {"generator.step_tokens": 16, "generator.min_tokens": 48, "generator.max_tokens": 48}


def run(url: str, strategy: str, num_rows: int) -> int:
    job = standard_job({"generator.servers": [url], **LENGTHS, "search": {"strategy": strategy}})
    rows = [{"prompt": prompt} for prompt in fresh_prompts(draw_words(num_rows, 30))]
    return count_nodes(loomwork.run(job, rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    print(describe_machine("torch", "transformers"))
    with local_process(standard_job().generator.model, "--dtype", "bfloat16") as url:
        run(url, "beam", 2)  # warms the server up
        columns = [
            take_turns({s: partial(per_second, run, url, s, n) for s in STRATEGIES}, options.rounds)
            for n in options.rows
        ]
    print_table(
        ["Strategy", *(f"Nodes/s with {n} rows" for n in options.rows)],
        ([name, *(spread(rates[name]) for rates in columns)] for name in STRATEGIES),
    )


if __name__ == "__main__":
    main()
