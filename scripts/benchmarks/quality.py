"""Quality against tokens spent, for Loomwork's strategies and for its peers.

Nothing is timed. All replies and outcomes are kept in the folder, so the same command resumes.
"""

import argparse
import asyncio
import json
import logging
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
from common import local_process, print_table, server_process
from per_token.curves import Curve, quality_interval, saving_with_interval
from per_token.peers import PEERS
from per_token.plot import plot
from per_token.referee import qualities
from per_token.systems import comparison, levers
from per_token.tasks import GENERATOR, JUDGES, REWARD_MODEL, TASKS
from per_token.trials import Trial, read_outcomes, run_trials

RIVALS = (*PEERS, "Best-of-N")


@contextmanager
def recorded_models(folder: Path) -> Iterator[str]:
    scorers = *JUDGES, REWARD_MODEL
    with local_process(GENERATOR) as writing, local_process(*scorers) as judging:
        urls = json.dumps({GENERATOR: writing} | dict.fromkeys(scorers, judging))
        recorder = sys.executable, "-m", "per_token.recorder"
        with server_process(*recorder, str(folder / "replies.jsonl"), urls) as url:
            yield url


def to_curves(trials: list[Trial], outcomes: dict, folder: Path) -> dict[str, dict[str, Curve]]:
    quality = qualities(trials, outcomes, folder / "referee.json")
    lines: dict[str, dict[str, list]] = defaultdict(lambda: defaultdict(list))
    for trial in trials:
        costs = ([each[cost] for each in outcomes[trial.key]] for cost in ("computed", "billed"))
        lines[trial.task][trial.system].append([quality[trial.key], *costs])
    return {
        task: {system: Curve(*np.swapaxes(sizes, 0, 1)) for system, sizes in systems.items()}
        for task, systems in lines.items()
    }


def print_comparison(curves: dict[str, dict[str, Curve]]) -> None:
    def points() -> Iterator[list[str]]:
        for task, systems in curves.items():
            for system, curve in systems.items():
                means = curve.computed.mean(1), curve.quality.mean(1), *quality_interval(curve)
                for tokens, quality, low, high in zip(*means, strict=True):
                    yield [
                        task,
                        system,
                        f"{tokens:.0f}",
                        f"{quality:.2f} ({low:.2f} to {high:.2f})",
                    ]

    def savings(system: str, rivals: tuple[str, ...], cost: str) -> Iterator[str]:
        for each in curves.values():
            # At its smallest, any search is plain sampling.
            others = [each["Plain sampling"].then(each[name]) for name in rivals]
            yield saving_with_interval(each[system], others, cost) if system in each else ""

    print_table(["Task", "System", "Tokens computed", "Quality"], points())
    ours = "Shuttle", "Shuttle with a target", "Weave"
    cases = [(name, "any peer", RIVALS, cost) for cost in ("computed", "billed") for name in ours]
    cases += [("Shuttle", name, (name,), "computed") for name in (*RIVALS, "Weave")]
    lines = ([s, name, cost, *savings(s, rivals, cost)] for s, name, rivals, cost in cases)
    print_table(["System", "Against", "Tokens", *curves], lines)


def print_levers(trials: list[Trial], outcomes: dict, folder: Path) -> None:
    quality = qualities(trials, outcomes, folder / "referee.json")

    def line(trial: Trial) -> list[str]:
        tokens, score = (
            fmean(o[name] for o in outcomes[trial.key]) for name in ("computed", "score")
        )
        each = quality[trial.key]
        with_error = f"{fmean(each):.3f} ± {stdev(each) / len(each) ** 0.5:.3f}"
        return [trial.task, trial.system, f"{tokens:.0f}", f"{score:.2f}", with_error]

    print_table(["Task", "System", "Tokens computed", "Score", "Quality"], map(line, trials))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--levers", action="store_true", help="try settings on the tuning prompts")
    parser.add_argument("--plot", type=Path, help="the default is quality.png in the folder")
    options = parser.parse_args()
    logging.disable(logging.INFO)
    folder, path = options.folder, options.folder / "outcomes.jsonl"
    folder.mkdir(parents=True, exist_ok=True)
    trials = [trial for task in TASKS for trial in (levers if options.levers else comparison)(task)]
    if {trial.key for trial in trials} - read_outcomes(path).keys():
        with recorded_models(folder) as url:
            asyncio.run(run_trials(trials, url, path))
    if options.levers:
        print_levers(trials, read_outcomes(path), folder)
    else:
        curves = to_curves(trials, read_outcomes(path), folder)
        print_comparison(curves)
        plot(curves, options.plot or folder / "quality.png")


if __name__ == "__main__":
    main()
