"""For each router: the share of tokens routed, agreement with the large model, and speed."""

import argparse
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from statistics import fmean, harmonic_mean
from typing import Any

from common import HERE, LOOMWORK, describe_machine, per_second, print_table, take_turns
from pairs.plot import Point, plot
from pairs.work import LARGE, MIDDLE, PROMPTS, TRAINING_PROMPTS, hosting, pair, write

import loomwork

ENTROPY = HERE.parents[1] / "examples/collaborate/entropy.py"
ALONE = "the large model alone"
_NUM_SINGLE = 4
_EOS = 2


def traced(generator: dict[str, Any]) -> dict[str, Any]:
    return generator | {"collaborate": generator["collaborate"] | {"trace": True}}


def train(folder: Path, num_tokens: int) -> Path:
    """On prompts that are not measured afterwards."""
    generator, svm = traced(pair(method="oracle")), folder / "svm.json"
    with hosting([generator]) as url:
        write(generator, url, TRAINING_PROMPTS, num_tokens, out=folder / "training")
    subprocess.run([*LOOMWORK, "train-router", folder / "training", "--to", svm], check=True)
    return svm


def routers(svm: Path) -> dict[str, dict[str, Any]]:
    oracle = partial(pair, method="oracle")
    levels = {"threshold": (0.2, 0.35, 0.5, 0.8), "margin": (0.05, 0.3, 0.6)}
    return {
        "never": oracle(router="never"),
        **{f"{k} {t}": oracle(router=k, threshold=t) for k, ts in levels.items() for t in ts},
        "svm": oracle(router="svm", svm=str(svm)),
        "python (entropy above 2)": oracle(router="python", function=f"{ENTROPY}:is_unsure"),
        "always": oracle(),
    }


def shares(generator: dict[str, Any], url: str, num_tokens: int) -> tuple[float, float, float]:
    """Of the tokens: those routed, those mismatched, and those that the large model would pick."""
    with tempfile.TemporaryDirectory() as out:
        write(traced(generator), url, PROMPTS, num_tokens, out=Path(out))
        tokens = [token for trace in loomwork.read_traces(out) for token in trace["tokens"]]

    def agrees(token: dict[str, Any]) -> bool:
        """EOS is held back, and in 16 bits two tokens may tie."""
        logprobs = dict(zip(*token["large"].values(), strict=True))
        logprobs.pop(_EOS, None)
        return logprobs.get(token["token_id"]) == max(logprobs.values())

    routed, mismatched = (fmean(t[name] for t in tokens) for name in ("routed", "mismatched"))
    return routed, mismatched, fmean(map(agrees, tokens))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32, help="of each response")
    parser.add_argument("--plot", type=Path, default=HERE.parents[1] / "docs/routers.png")
    args = parser.parse_args()
    print(describe_machine("torch", "transformers"), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        pairs = routers(train(Path(folder), args.tokens))
        middle = pair(MIDDLE, method="oracle")
        with hosting([*pairs.values(), middle]) as url:

            def speeds(prompts: list[str]) -> dict[str, float]:
                systems = {
                    name: partial(per_second, write, generator, url, prompts, args.tokens)
                    for name, generator in (pairs | {ALONE: {"model": LARGE}}).items()
                }
                return {name: figure for name, [figure] in take_turns(systems, 1).items()}

            found = {name: shares(each, url, args.tokens) for name, each in pairs.items()}
            print(f"{MIDDLE}, always: {shares(middle, url, args.tokens)[1]:.1%} mismatched")
            turns, batch = [speeds([p]) for p in PROMPTS[:_NUM_SINGLE]], speeds(PROMPTS)
    single = {name: harmonic_mean([turn[name] for turn in turns]) for name in batch}
    cells = {name: [f"{x:.1%}" for x in found.get(name, ())] or [""] * 3 for name in batch}
    print_table(
        ["Router", "Routed", "Mismatched", "Agreement", "Tokens/s, one prompt", "32 prompts"],
        ([name, *cells[name], f"{single[name]:.1f}", f"{batch[name]:.0f}"] for name in batch),
    )
    points = [Point(name.split()[0], *found[name], single[name], batch[name]) for name in pairs]
    plot(points, {"single": single[ALONE], "batch": batch[ALONE]}, args.plot)


if __name__ == "__main__":
    main()
