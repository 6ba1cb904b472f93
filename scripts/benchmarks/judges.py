"""How well a model, with the default judge template, tells yes from no on plain cases."""

import argparse
import asyncio
import logging
import time
import tomllib
from statistics import fmean

from common import HERE, local_process, print_table

from loomwork.clients.connect import connect
from loomwork.clients.http import Transport, open_session
from loomwork.clients.pool import Patience
from loomwork.clients.tasks import background
from loomwork.orchestrator.scheduler import Scheduler
from loomwork.orchestrator.scorers import Case
from loomwork.orchestrator.scorers.questions import QuestionScorer
from loomwork.orchestrator.settings.questions import QuestionsSettings
from loomwork.orchestrator.tree import Score

CASES = tomllib.loads((HERE / "judge_cases.toml").read_text())
MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")]
MODELS += ["google/flan-t5-small", "google/flan-t5-base"]


async def score_cases(url: str) -> tuple[list[tuple[list[Score], list[Score]]], float]:
    """For each question, the scores of its yes and of its no cases. Then the seconds they took."""
    scores, seconds = [], 0.0
    async with open_session() as session:
        model = await connect(None, [Transport(session, url)], Patience())
        scheduler = Scheduler([model], max_idle=1)
        async with background(scheduler.run()):
            ticket = await scheduler.admit()
            for case in CASES["case"]:
                settings = QuestionsSettings(questions=[case["question"]], min_coverage=0)
                scorer = await QuestionScorer.create(settings, model, ticket)
                row = Case(CASES["prompt"], {}, ticket)
                start = time.perf_counter()
                yes, no = [await scorer.score(row, case[answer]) for answer in ("yes", "no")]
                seconds += time.perf_counter() - start
                scores.append((yes, no))
    return scores, seconds


def auc(yes: list[Score], no: list[Score]) -> float:
    return fmean((a.value > b.value) + (a.value == b.value) / 2 for a in yes for b in no)


def measure(model: str) -> list[str]:
    with local_process(model) as url:
        scores, _ = asyncio.run(score_cases(url))
    coverage = fmean(c for yes, no in scores for score in yes + no for c in score.coverage.values())
    return [model, *(f"{auc(*pair):.2f}" for pair in scores), f"{coverage:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    logging.disable(logging.WARNING)
    head = ["Judge", *(case["question"] for case in CASES["case"]), "Coverage"]
    print_table(head, map(measure, parser.parse_args().models))


if __name__ == "__main__":
    main()
