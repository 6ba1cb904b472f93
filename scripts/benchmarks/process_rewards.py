"""What the trie saves a process reward model in a step-wise search, against whole passes."""

import argparse
import json
import random
import tempfile
import urllib.request
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from common import (
    describe_machine,
    local_process,
    per_second,
    print_table,
    ratios,
    spread,
    take_turns,
)
from transformers import AutoModelForTokenClassification, AutoTokenizer

SEPARATOR_ID = 3
PROMPT_TOKENS, STEP_TOKENS, NUM_SIBLINGS = 128, 32, 4

type Rate = Callable[[list[list[int]]], object]


def search(rate: Rate, depth: int) -> int:
    """One beam, of tokens that no earlier search has cached. Returns the number of its nodes."""
    draw = partial(random.choices, range(100, 30000))
    parent = draw(k=PROMPT_TOKENS)
    for _ in range(depth):
        siblings = [[*parent, *draw(k=STEP_TOKENS - 1), SEPARATOR_ID] for _ in range(NUM_SIBLINGS)]
        rate(siblings)
        parent = siblings[0]
    return depth * NUM_SIBLINGS


def pooled(url: str, prompts: list[list[int]]) -> object:
    body = json.dumps({"input": prompts, "at_token_id": SEPARATOR_ID}).encode()
    request = urllib.request.Request(f"{url}/pooling", body, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as response:
        return response.read()


@torch.inference_mode()
def whole(network: Any, prompts: list[list[int]]) -> object:
    return network(torch.tensor(prompts), use_cache=False).logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--depths", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    network = AutoModelForTokenClassification.from_pretrained(options.model, dtype=torch.float32)
    print(f"{options.model} with a random head; {describe_machine('torch', 'transformers')}")
    with tempfile.TemporaryDirectory() as folder:
        network.save_pretrained(folder)
        AutoTokenizer.from_pretrained(options.model).save_pretrained(folder)
        with local_process(folder, "--dtype", "float32") as url:
            rates = {"local": partial(pooled, url), "whole": partial(whole, network)}

            def measure(depth: int) -> list[str]:
                runs = {n: partial(per_second, search, rate, depth) for n, rate in rates.items()}
                ours, plain = take_turns(runs, options.rounds).values()
                return [str(depth), *map(spread, (ours, plain, ratios(ours, plain)))]

            measure(1)  # to warm up
            head = ["Steps", "Local process, nodes/s", "transformers, nodes/s", "Ratio"]
            print_table(head, map(measure, options.depths))


if __name__ == "__main__":
    main()
