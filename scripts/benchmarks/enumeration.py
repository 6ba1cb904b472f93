"""Completions per second of enumerate, beside one-at-a-time best-first search with a KV cache.

The two take turns on the same prompts, which are new in every round, and their lists are compared.
"""

import argparse
import logging
import random
from collections.abc import Callable
from functools import partial
from statistics import mean

from common import (
    describe_machine,
    local_process,
    per_second,
    print_table,
    ratios,
    spread,
    take_turns,
)
from sequential import Sequential

import loomwork

MODEL = "HuggingFaceTB/SmolLM2-135M"
DTYPES = "bfloat16", "float32"
STOPS, MAX_TOKENS = [",", ".", "\n"], 8
LISTS = [
    "Good names for a cat: Luna, Oliver,",
    "Animals that live in the sea: whales, crabs,",
    "Things you might find in a magic closet: a wand, an invisibility cloak,",
]
# Rows, results and rounds. Nearly all of the time is the baseline's.
CASES = [(1, 100, 3), (3, 100, 1), (1, 1000, 1)]
# The baseline has no limits, so these must not bind.
LIMITS = {"min_probability": 1e-7, "frontier": 16384}

# Each text's log-probability, the likeliest first, and the number of expansions.
Listing = tuple[dict[str, float], int]
System = Callable[[list[str], int], list[Listing]]


def run_loomwork(url: str, prompts: list[str], num_results: int) -> list[Listing]:
    job = {
        "generator": {"servers": [url], "stop": STOPS, "max_tokens": MAX_TOKENS},
        "search": {"strategy": "enumerate", "results": num_results, **LIMITS},
    }
    records = loomwork.run(job, [{"prompt": prompt} for prompt in prompts])
    for record in records:
        if len(record["results"]) < num_results:
            raise SystemExit(f"a list is short: {record['error'] or record['details']}")
    return [({r["text"]: r["logprob"] for r in each["results"]}, each["nodes"]) for each in records]


def run_baseline(baseline: Sequential, prompts: list[str], num_results: int) -> list[Listing]:
    return [baseline.search(prompt, num_results) for prompt in prompts]


def measure(systems: dict[str, System], num_rows: int, num_results: int, rounds: int) -> list[str]:
    """A line of the table."""
    rates: dict[str, list[float]] = {name: [] for name in systems}
    listings: dict[str, list[Listing]] = {name: [] for name in systems}

    def count_results(name: str, prompts: list[str]) -> int:
        listings[name] += systems[name](prompts, num_results)
        return num_rows * num_results

    for _ in range(rounds):
        prompts = [f"{random.randrange(100, 1000)}. {text}" for text in LISTS[:num_rows]]
        turns = {name: partial(per_second, count_results, name, prompts) for name in systems}
        for name, [rate] in take_turns(turns, 1).items():
            rates[name].append(rate)
    pairs = zip(listings["ours"], listings["baseline"], strict=True)
    overlap = mean(len(ours.keys() & theirs.keys()) for (ours, _), (theirs, _) in pairs)
    return [
        str(num_rows),
        str(num_results),
        *(spread(rates[name]) for name in systems),
        spread(ratios(rates["ours"], rates["baseline"])),
        " / ".join(f"{mean(count for _, count in listings[name]):.0f}" for name in systems),
        f"{overlap / num_results:.1%}",
    ]


def check_float32(baseline: Sequential, num_results: int) -> None:
    with local_process(MODEL, "--dtype", "float32") as url:
        [(ours, _)] = run_loomwork(url, LISTS[:1], num_results)
    theirs, _ = baseline.search(LISTS[0], num_results)
    num_equal = sum(a == b for a, b in zip(ours, theirs, strict=True))
    gap = max(abs(ours[text] - theirs[text]) for text in ours.keys() & theirs.keys())
    print(
        f"In float32, {num_equal} of {num_results} ranks agree, and log-probabilities to {gap:.0e}"
    )
    if num_equal < num_results:
        raise SystemExit("the lists differ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--case", nargs=3, type=int, action="append", metavar=("ROWS", "RESULTS", "ROUNDS")
    )
    cases = parser.parse_args().case or CASES
    if any(num_rows > len(LISTS) for num_rows, _, _ in cases):
        parser.error(f"there are {len(LISTS)} rows")
    logging.disable(logging.WARNING)
    print(describe_machine("torch", "transformers"))
    baselines = {dtype: Sequential(MODEL, dtype, STOPS, MAX_TOKENS) for dtype in DTYPES}
    seconds = {dtype: each.seconds_per_expansion(LISTS[0]) for dtype, each in baselines.items()}
    faster = min(seconds, key=seconds.__getitem__)
    times = ", ".join(f"{1000 * each:.1f} ms in {dtype}" for dtype, each in seconds.items())
    print(f"The baseline's expansion takes {times}, so it runs in {faster}. Loomwork: bfloat16.")
    with local_process(MODEL, "--dtype", "bfloat16") as url:
        systems: dict[str, System] = {
            "baseline": partial(run_baseline, baselines[faster]),
            "ours": partial(run_loomwork, url),
        }
        run_loomwork(url, ["Fruit: apples, pears,"], 100)  # warms the server up
        head = ["Rows", "Results", "Baseline, completions/s", "Loomwork", "Ratio"]
        head += ["Expansions a row, baseline / Loomwork", "Texts in both lists"]
        print_table(head, (measure(systems, *case) for case in cases))
    check_float32(baselines["float32"], 100)


if __name__ == "__main__":
    main()
