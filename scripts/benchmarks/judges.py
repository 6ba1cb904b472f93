"""How well a model, with the default judge template, tells yes from no on plain cases."""

import argparse
import asyncio
import logging
import tomllib
from statistics import fmean

from common import HERE, local_process

from loomwork.clients.http import Transport, open_session
from loomwork.clients.model import connect
from loomwork.clients.pool import Patience
from loomwork.clients.tasks import background
from loomwork.orchestrator.job import QuestionsSettings
from loomwork.orchestrator.scheduler import Scheduler
from loomwork.orchestrator.scorers import Case
from loomwork.orchestrator.scorers.questions import QuestionScorer

CASES = tomllib.loads((HERE / "judge_cases.toml").read_text())
MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")]


async def measure(url: str) -> list[float]:
    """The AUC for each question, then the mean coverage."""
    scheduler, aucs, coverages = Scheduler(max_idle=1), [], []
    async with open_session() as session, background(scheduler.run()):
        model = await connect(None, [Transport(session, url)], Patience())
        ticket = await scheduler.admit()
        for case in CASES["case"]:
            settings = QuestionsSettings(questions=[case["question"]], min_coverage=0)
            scorer = await QuestionScorer.create(settings, model, ticket)
            row = Case(CASES["prompt"], {}, ticket)
            yes, no = [await scorer.score(row, case[answer]) for answer in ("yes", "no")]
            aucs.append(fmean(a.value > b.value for a in yes for b in no))
            coverages += [score.coverage[case["question"]] for score in yes + no]
    return [*aucs, fmean(coverages)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    logging.disable(logging.WARNING)
    lines = []
    for model in parser.parse_args().models:
        with local_process(model) as url:
            lines.append([model, *(f"{value:.2f}" for value in asyncio.run(measure(url)))])
    head = ["Judge", *(case["question"] for case in CASES["case"]), "Coverage"]
    for cells in (head, ["---"] * len(head), *lines):
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
