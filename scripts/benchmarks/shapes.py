"""The local process beside TreeQuest on vLLM, on other shapes of work than the standard one."""

import argparse
import json
import logging
import urllib.request
from dataclasses import dataclass, field
from typing import Any

from common import (
    describe_machine,
    local_process,
    per_second,
    print_table,
    ratios,
    spread,
    take_turns,
)
from peers import run_peer, sample_once, search_with_treequest
from workload import draw_words, fresh_prompts, run_loomwork, standard_job


@dataclass(frozen=True)
class Shape:
    num_words: list[int]  # of each prompt
    overrides: dict[str, Any] = field(default_factory=dict)


def narrow(budget: int) -> dict[str, int]:
    return {"search.budget": budget, "search.round_budget": budget, "search.n_expand": budget // 2}


def flat(num_tokens: int) -> dict[str, Any]:
    lengths = {f"generator.{name}_tokens": num_tokens for name in ("step", "min", "max")}
    return lengths | {"scorer": [], "search.strategy": "best_of_n", "search.budget": 1}


SHAPES = {
    "standard": Shape([170] * 8),
    "two-searches": Shape([170] * 2),
    "20-token-prompts": Shape([8] * 8),
    "3000-token-prompts": Shape([2800] * 2),
    "ragged": Shape([8, 30, 60, 120, 250, 400, 700, 1200], narrow(16)),
    "one-search": Shape([170]),
    "200-searches": Shape([30] * 200, narrow(2)),
    "flat-sampling": Shape([60] * 128, flat(64)),
    "one-sample": Shape([60], flat(128)),
}


def compare(shape: Shape, model: str, vllm: str, local: str, rounds: int) -> list[str]:
    # Only speed counts here, and larger models seldom answer the workload's bare template.
    overrides = {"generator.model": model, "scorer.min_coverage": 0} | shape.overrides
    job = standard_job(overrides)
    peer = search_with_treequest if job.scorer else sample_once
    word_lists = [draw_words(1, count)[0] for count in shape.num_words]
    systems = {
        "peer": lambda: per_second(run_peer, peer, vllm, job, fresh_prompts(word_lists)),
        "ours": lambda: per_second(run_loomwork, local, fresh_prompts(word_lists), overrides),
    }
    theirs, ours = take_turns(systems, rounds).values()
    return [spread(theirs, 2), spread(ours, 2), spread(ratios(ours, theirs), 2)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", help=f"of {', '.join(SHAPES)}; the default is all")
    parser.add_argument("--server", required=True, help="vLLM; the local process loads its model")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    shapes = {name: SHAPES[name] for name in options.shapes or SHAPES}
    logging.disable(logging.WARNING)
    with urllib.request.urlopen(f"{options.server}/v1/models") as response:
        model = json.load(response)["data"][0]["id"]
    print(f"{model}; {describe_machine('treequest', 'torch', 'transformers')}")
    with local_process(model, "--dtype", "bfloat16") as local:
        setting = model, options.server, local
        compare(Shape([170] * 2, narrow(8)), *setting, 1)  # warms each server up
        print_table(
            ["Shape", "Peer on vLLM, nodes/s", "Local process, nodes/s", "Ratio"],
            ([name, *compare(shape, *setting, options.rounds)] for name, shape in shapes.items()),
        )


if __name__ == "__main__":
    main()
