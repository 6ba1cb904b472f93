"""Turns a job and its connected models into what searches a row."""

from typing import Any

from loomwork.clients.errors import JobError, RowError
from loomwork.clients.log import log
from loomwork.clients.requests import Likelihood
from loomwork.orchestrator.generator import prepare_writer
from loomwork.orchestrator.job import Job
from loomwork.orchestrator.jury import Jury
from loomwork.orchestrator.models import Models
from loomwork.orchestrator.next_tokens import NextTokens
from loomwork.orchestrator.own_strategy import load_strategy
from loomwork.orchestrator.progress import EventSink, Progress
from loomwork.orchestrator.prompts import PromptBuilder
from loomwork.orchestrator.scene import Writer
from loomwork.orchestrator.scheduler import Scheduler
from loomwork.orchestrator.scorers.creation import create_scorer
from loomwork.orchestrator.search import Searcher
from loomwork.orchestrator.source import read_source
from loomwork.orchestrator.strategies import STRATEGIES, Strategy


def choose_strategy(job: Job) -> tuple[Job, Strategy]:
    """Before any model starts. The job comes back with the hash of a user's own."""
    if not job.search.is_own:
        return job, STRATEGIES[job.search.strategy]
    source = read_source(job.search.strategy, job.search.source_hash)
    search = job.search.model_copy(update={"source_hash": source.hash})
    return job.model_copy(update={"search": search}), load_strategy(source)


async def prepare(
    job: Job,
    strategy: Strategy,
    models: Models,
    scheduler: Scheduler,
    progress: Progress,
    on_event: EventSink | None,
) -> Searcher:
    """Check that the models can do the job, and settle the settings that depend on them."""
    try:
        first, generator, resolved = await _prepare_writers(job, models)
        next_tokens = NextTokens(first.settings, first.model) if first.model else None
        if next_tokens and job.search.strategy == "enumerate":
            await next_tokens.prepare()
        ticket = await scheduler.admit()
        created = [await create_scorer(i, s, models, ticket) for i, s in enumerate(job.scorer)]
    except RowError as error:  # there is no row yet, so it would be every row's
        raise JobError(f"a server cannot do this job: {error}") from error
    scheduler.retire(ticket)
    job = job.model_copy(update=resolved | {"scorer": [settings for _, settings in created]})
    log.info("search", strategy=job.search.strategy, budget=job.search.budget)
    jury = Jury([scorer for scorer, _ in created])
    return Searcher(job, first, generator, jury, strategy, next_tokens, progress, on_event)


async def _prepare_writers(job: Job, models: Models) -> tuple[Writer, Writer, dict[str, Any]]:
    """The root's writer, the generator, and the sections that they have settled."""
    model, resolved = models.by_role.get("generator"), dict[str, Any]()
    if job.search.strategy == "score":
        reader = Writer(job.generator, None, PromptBuilder(job.input, None, bool(job.input.chat)))
        if model:
            resolved["generator"] = models.as_served("generator", job.generator)
        return reader, reader, resolved
    assert model
    first = generator = await prepare_writer("generator", job.generator, job.input, job, model)
    resolved["generator"] = models.as_served("generator", generator.settings)
    resolved["input"] = job.input.model_copy(update={"chat": generator.prompts.chat})
    if job.search.strategy == "propose" and model.abilities.dialect == "vllm":
        await model.check(Likelihood())  # for the candidates' perplexity
    if job.prompter:
        model = models.by_role["prompter"]
        first = await prepare_writer("prompter", job.prompter, job.prompter, job, model)
        settings = models.as_served("prompter", first.settings)
        resolved["prompter"] = settings.model_copy(update={"chat": first.prompts.chat})
    return first, generator, resolved
