"""What keeping to a JSON schema adds to the sampler's time for each token."""

import argparse
import json
import time
from functools import partial

import torch
from common import describe_machine, print_table, spread, take_turns
from transformers import AutoTokenizer

from loomwork.servers.engine.grammar import Guide, compile_schema
from loomwork.servers.engine.hardware import detect
from loomwork.servers.engine.sampler import pick_tokens
from loomwork.servers.engine.sequence import Distribution, Sequence

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "mood": {"enum": ["happy", "sad"]},
    },
    "required": ["name", "age", "mood"],
    "additionalProperties": False,
}
NAMES = ["Ada Lovelace", "Grace Brewster Hopper", "Alan Turing"]
TEXT = json.dumps([{"name": name, "age": 31, "mood": "happy"} for name in NAMES])
TOKENIZERS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM3-3B"]


def microseconds(tokenizer, logits, grammar):
    """Every sequence goes along `TEXT`. On a CPU, other programs' time is left out."""
    clock = time.thread_time if logits.is_cpu else time.perf_counter
    token_ids, rows = tokenizer.encode(TEXT, add_special_tokens=False), list(range(len(logits)))
    guides = [grammar and Guide(grammar) for _ in rows]
    sequences = [Sequence([1], 99, None, Distribution(top_k=50), guide=each) for each in guides]
    seconds = 0.0
    for token_id in token_ids:
        own, start = logits.clone(), clock()
        pick_tokens(own, rows, sequences, [tokenizer.eos_token_id])
        assert not any(guide.advance(token_id, False) for guide in guides if guide)
        seconds += clock() - start
    return 1e6 * seconds / len(rows) / len(token_ids)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizers", nargs="+", default=TOKENIZERS)
    parser.add_argument("--sequences", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--rounds", type=int, default=5)
    options, hardware, lines = parser.parse_args(), detect(), []
    torch.set_num_threads(1)
    for tokenizer in map(AutoTokenizer.from_pretrained, options.tokenizers):
        grammar = compile_schema({"type": "array", "items": PERSON}, tokenizer)
        grammar.result()
        for count in options.sequences:
            logits = torch.randn(count, len(tokenizer)).to(hardware.device, hardware.fast_dtype)
            run = partial(microseconds, tokenizer, logits)
            run(grammar)  # warms it up
            systems = {"without": partial(run, None), "with": partial(run, grammar)}
            figures = take_turns(systems, options.rounds).values()
            lines.append([f"{len(tokenizer):,}", str(count), *(spread(x, 0) for x in figures)])
    print(f"{hardware.device}, {hardware.fast_dtype}, {describe_machine('torch', 'llguidance')}")
    print_table(["Vocabulary", "Sequences", "No schema, µs a token", "Schema"], lines)


if __name__ == "__main__":
    main()
