"""Collaborative decoding beside transformers: 32 prompts at once, and speculation on one."""

import argparse
import itertools
from collections.abc import Callable, Iterator
from functools import partial

from common import describe_machine, per_second, print_table, ratios, spread, take_turns
from pairs.plain import Plain
from pairs.work import LARGE, PROMPTS, hosting, pair, write

METHODS = ["oracle", "contrastive", "proxy", "speculative"]
ALONE = "the large model alone"
HEAD = ["Loomwork, tokens/s", "transformers, tokens/s", "Ratio"]


def compare(
    ours: Callable[[list[str]], int], theirs: Callable[[list[str]], int], rounds: list[list[str]]
) -> list[str]:
    """`rounds` has the prompts of each."""
    figures: dict[str, list[float]] = {"ours": [], "theirs": []}
    for prompts in rounds:
        systems = {"ours": ours, "theirs": theirs}
        turn = take_turns({k: partial(per_second, v, prompts) for k, v in systems.items()}, 1)
        for name, figure in turn.items():
            figures[name] += figure
    return [*map(spread, figures.values()), spread(ratios(*figures.values()))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", default=LARGE)
    parser.add_argument("--tokens", type=int, default=32, help="of each response")
    parser.add_argument("--rounds", type=int, default=3, help="of 32 prompts")
    parser.add_argument("--sample", type=int, default=2, help="of those, for transformers")
    parser.add_argument("--single", type=int, default=8, help="prompts to run one at a time")
    args = parser.parse_args()
    pairs = {method: pair(large=args.large, method=method) for method in METHODS}
    generators = pairs | {ALONE: {"model": args.large}}
    plain = Plain(args.large)
    print(describe_machine("torch", "transformers"))

    def batches(url: str) -> Iterator[list[str]]:
        for method, generator in generators.items():
            turn = itertools.cycle(PROMPTS)  # its speed does not depend on how many it is given
            yield [
                method,
                *compare(
                    lambda prompts, g=generator: write(g, url, prompts, args.tokens),
                    lambda _, m=method, t=turn: plain.write(
                        m, list(itertools.islice(t, args.sample)), args.tokens
                    ),
                    [PROMPTS] * args.rounds,
                ),
            ]

    def singles(url: str) -> Iterator[list[str]]:
        for method, temperature in [("speculative", 0), ("speculative", 1), (ALONE, 0)]:
            options = {"num_tokens": args.tokens, "temperature": temperature}
            yield [
                f"{method}, temperature {temperature}",
                *compare(
                    partial(write, generators[method], url, **options),
                    partial(plain.write, method, **options),
                    [[prompt] for prompt in PROMPTS[: args.single]],
                ),
            ]

    with hosting(pairs.values()) as url:
        for method in ("proxy", "speculative"):  # to warm up
            write(pairs[method], url, PROMPTS[:2], 8)
            plain.write(method, PROMPTS[:1], 8)
        if args.rounds:
            print_table(["32 prompts", *HEAD], batches(url))
        if args.single:
            print_table(["One prompt", *HEAD], singles(url))


if __name__ == "__main__":
    main()
