"""Turns a job and its connected models into what searches a row."""

from loomwork.clients.log import log
from loomwork.orchestrator.generator import prepare_generator
from loomwork.orchestrator.job import Job
from loomwork.orchestrator.models import Models, as_served
from loomwork.orchestrator.next_tokens import NextTokens
from loomwork.orchestrator.progress import EventSink, Progress
from loomwork.orchestrator.scheduler import Scheduler
from loomwork.orchestrator.scorers.creation import create_scorer
from loomwork.orchestrator.search import Searcher
from loomwork.orchestrator.strategies import STRATEGIES


async def prepare(
    job: Job, models: Models, scheduler: Scheduler, progress: Progress, on_event: EventSink | None
) -> Searcher:
    """Check that the models can do the job, and settle the settings that depend on them."""
    generator = models.generator
    prompts, generator_settings = await prepare_generator(job, generator)
    ticket = await scheduler.admit()
    created = [await create_scorer(i, each, models, ticket) for i, each in enumerate(job.scorer)]
    scorers = [scorer for scorer, _ in created]
    scheduler.retire(ticket)
    resolved = {
        "input": job.input.model_copy(update={"chat": prompts.chat}),
        "generator": as_served(generator_settings, generator),
        "scorer": [settings for _, settings in created],
    }
    job = job.model_copy(update=resolved)
    log.info("search", strategy=job.search.strategy, budget=job.search.budget)
    next_tokens = NextTokens(job.generator, generator)
    if job.search.strategy == "enumerate":
        await next_tokens.prepare()
    strategy = STRATEGIES[job.search.strategy]
    return Searcher(job, generator, prompts, scorers, strategy, progress, on_event, next_tokens)
