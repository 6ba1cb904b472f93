"""Turns a job and its connected models into what searches a row."""

from loomwork.clients.log import log
from loomwork.orchestrator.generator import prepare_generator
from loomwork.orchestrator.job import Job, ScorerSettings
from loomwork.orchestrator.models import Models, as_served, shares_generator
from loomwork.orchestrator.progress import EventSink, Progress
from loomwork.orchestrator.scheduler import Scheduler
from loomwork.orchestrator.scorers import Scorer
from loomwork.orchestrator.scorers.questions import QuestionScorer
from loomwork.orchestrator.search import Searcher
from loomwork.orchestrator.strategies import STRATEGIES


async def prepare(
    job: Job, models: Models, scheduler: Scheduler, progress: Progress, on_event: EventSink | None
) -> Searcher:
    """Check that the models can do the job, and settle the settings that depend on them."""
    generator = models.generator
    prompts, generator_settings = await prepare_generator(job, generator)
    ticket = await scheduler.admit()
    scorers: list[Scorer] = []
    scorer_settings: list[ScorerSettings] = []
    for i, settings in enumerate(job.scorer):
        if settings.kind == "python":
            scorers.append(models.python_scorers[i])
            scorer_settings.append(models.python_scorers[i].settings)
            continue
        judge = models.judges[i]
        scorer = await QuestionScorer.create(settings, judge, ticket)
        scorers.append(scorer)
        is_shared = shares_generator(settings)
        scorer_settings.append(scorer.settings if is_shared else as_served(scorer.settings, judge))
    scheduler.retire(ticket)
    resolved = {
        "input": job.input.model_copy(update={"chat": prompts.chat}),
        "generator": as_served(generator_settings, generator),
        "scorer": scorer_settings,
    }
    job = job.model_copy(update=resolved)
    log.info("search", strategy=job.search.strategy, budget=job.search.budget)
    strategy = STRATEGIES[job.search.strategy]
    return Searcher(job, generator, prompts, scorers, strategy, progress, on_event)
