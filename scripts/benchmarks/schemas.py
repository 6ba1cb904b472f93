"""What keeping to a JSON schema costs for each token, in the sampler and in a whole engine."""

import argparse
import statistics
import time

import msgspec
import torch

from loomwork.clients.wire import CompletionRequest
from loomwork.orchestrator.hosting import Hosting
from loomwork.orchestrator.settings.models import LoadSettings
from loomwork.servers.engine.assembly import load_engines
from loomwork.servers.engine.sampler import pick_tokens
from loomwork.servers.routes import completions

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
SCHEMA = {"type": "array", "items": PERSON, "minItems": 20}  # so that no sequence ends early
NUM_TOKENS = 48


def begin(engine, n, is_guided):
    body = {"prompt": "People, in JSON:\n", "n": n, "max_tokens": NUM_TOKENS, "top_k": 50}
    body |= {"structured_outputs": {"json": SCHEMA}} if is_guided else {"min_tokens": NUM_TOKENS}
    request = msgspec.convert(body | {"seed": 0}, CompletionRequest)
    return completions.begin(request, engine).sequences


def write(engine, sequences):
    start = time.perf_counter()
    for sequence in sequences:
        engine.backend.add(sequence)
    while engine.has_work:
        engine.step()
    return time.perf_counter() - start


def replay(engine, sequences, written):
    """The sampler's part alone, along the texts that the model wrote."""
    backend, size = engine.backend, (len(sequences), engine.vocab_size)
    logits, seconds = torch.randn(size, device=backend.device).bfloat16(), 0.0
    for picks in zip(*(each.picks for each in written), strict=True):
        own, start = logits.clone(), time.perf_counter()
        pick_tokens(own, list(range(len(own))), sequences, [engine.tokenizer.eos_token_id])
        for sequence, pick in zip(sequences, picks, strict=True):
            sequence.take(pick)
        seconds += time.perf_counter() - start
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--sequences", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    engine = load_engines(Hosting({args.model: LoadSettings()}, cache_gib=0.5))[args.model]
    start = time.perf_counter()
    begin(engine, 1, True)[0].guide.grammar.result()
    print(f"{engine.description}; the first schema: {time.perf_counter() - start:.2f} s")
    print("sequences  schema  engine us/token  sampler us/token")
    for n in args.sequences:
        write(engine, written := begin(engine, n, True))
        times = {False: [], True: []}
        for is_guided in [False, True] * args.repeats:
            whole = write(engine, begin(engine, n, is_guided))
            times[is_guided].append((whole, replay(engine, begin(engine, n, is_guided), written)))
        for is_guided, pairs in times.items():
            whole, part = (
                statistics.median(each) * 1e6 / n / NUM_TOKENS for each in zip(*pairs, strict=True)
            )
            print(f"{n:9}  {is_guided!s:6}  {whole:15.0f}  {part:16.0f}")


if __name__ == "__main__":
    main()
