"""Runs a job over its rows in a run folder: set-up, then one search for each unfinished row."""

import asyncio
import itertools
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from loomwork.clients.errors import JobError
from loomwork.clients.log import log
from loomwork.clients.tasks import background, task_group
from loomwork.orchestrator import resume
from loomwork.orchestrator.announcer import Announcer
from loomwork.orchestrator.job import Job
from loomwork.orchestrator.journal import Diverged
from loomwork.orchestrator.models import (
    LocalProvider,
    Models,
    as_served,
    open_models,
    resolve_chat,
    shares_generator,
    with_default_model,
)
from loomwork.orchestrator.progress import EventSink, Progress
from loomwork.orchestrator.prompts import PromptBuilder
from loomwork.orchestrator.scheduler import Scheduler, Ticket
from loomwork.orchestrator.scorers import Scorer
from loomwork.orchestrator.scorers.questions import QuestionScorer
from loomwork.orchestrator.search import Searcher
from loomwork.orchestrator.steps import sampling_for
from loomwork.orchestrator.store import RunStore, layout, open_store
from loomwork.orchestrator.strategies import STRATEGIES

_MIN_IDLE_SEARCHES = 16
_MAX_UNSAVED_ROWS = 1024


async def run_job(
    job: Job,
    rows: Iterable[Any],
    folder: Path,
    provider: LocalProvider,
    progress: Progress,
    on_event: EventSink | None = None,
    limit: int | None = None,
) -> None:
    """Search every row that the folder lacks. Cancelling it saves every reply received."""
    announcer = Announcer(on_event)
    async with announcer.catching_up(), open_store(folder) as store:
        if store.job:
            job = resume.continued(job, store.job)
        job = await with_default_model(job, provider)
        progress.statuses.update(store.statuses)
        pending = store.unfinished(rows, limit)
        first = next(pending, None)
        if first is None:
            return
        if store.job:
            log.info("resuming", rows_done=progress.statuses.total())
        async with open_models(job, provider, folder / layout.MODEL_LOG) as models:
            capacity = models.generator.max_in_flight * models.generator.num_replicas
            scheduler = Scheduler(max_idle=max(_MIN_IDLE_SEARCHES, capacity // 8))
            async with background(scheduler.run()):
                searcher = await _prepare(job, models, scheduler, progress, on_event)
                if store.job:
                    resume.continued(searcher.job, store.job)  # the servers may have changed
                await store.begin(searcher.job, progress.total_rows)
                progress.started = time.monotonic()
                searches = _Rows(searcher, scheduler, store, announcer)
                await searches.run(itertools.chain([first], pending))
    if progress.statuses.total() < (progress.total_rows or 0):
        raise JobError("the input became shorter during the run; restore it, and resume")


async def _prepare(
    job: Job, models: Models, scheduler: Scheduler, progress: Progress, on_event: EventSink | None
) -> Searcher:
    """Check that the models can do the job, and settle the settings that depend on them."""
    generator = models.generator
    if generator.task != "causal":
        raise JobError(f"{generator.name} cannot be the generator: it does not continue a text")
    await generator.check(sampling_for(job.generator, n=1, max_tokens=1, min_tokens=0))
    chat = await resolve_chat(generator, job.input.chat, "input.chat") is not None
    log.info("generator", model=generator.name, chat_template=chat)
    ticket = await scheduler.admit()
    scorers: list[Scorer] = []
    scorer_settings = []
    for settings, judge in zip(job.scorer, models.judges, strict=True):
        scorer = await QuestionScorer.create(settings, judge, ticket)
        scorers.append(scorer)
        is_shared = shares_generator(settings)
        scorer_settings.append(scorer.settings if is_shared else as_served(scorer.settings, judge))
    scheduler.retire(ticket)
    resolved = {
        "input": job.input.model_copy(update={"chat": chat}),
        "generator": as_served(job.generator, generator),
        "scorer": scorer_settings,
    }
    job = job.model_copy(update=resolved)
    log.info("search", strategy=job.search.strategy, budget=job.search.budget)
    prompts = PromptBuilder(job.input, generator.tokenizer, chat)
    strategy = STRATEGIES[job.search.strategy]
    return Searcher(job, generator, prompts, scorers, strategy, progress, on_event)


class _Rows:
    def __init__(
        self, searcher: Searcher, scheduler: Scheduler, store: RunStore, announcer: Announcer
    ) -> None:
        self._searcher = searcher
        self._scheduler = scheduler
        self._store = store
        self._announcer = announcer
        # Taken before a ticket is given up, so a slow disk or reader holds back admission.
        self._unsaved = asyncio.Semaphore(_MAX_UNSAVED_ROWS)

    async def run(self, pending: Iterator[tuple[int, Any]]) -> None:
        async with task_group() as searches:
            for index, row in pending:
                searches.create_task(self._run_row(index, row, await self._scheduler.admit()))

    async def _run_row(self, index: int, row: Any, ticket: Ticket) -> None:
        search, store, progress = self._searcher.search, self._store, self._searcher.progress
        try:
            record, tree = await search(index, row, ticket, store.journal(index))
        except Diverged:
            log.warning("the journal does not match this row, which starts again", row=index)
            store.drop_journal(index)
            record, tree = await search(index, row, ticket, store.journal(index))
        if record.error:
            log.warning("row failed", row=index, reason=record.error)
        async with self._unsaved:
            self._scheduler.retire(ticket)
            progress.live_shares.pop(index, None)
            progress.statuses[record.status] += 1
            progress.num_new_rows += 1
            await self._announcer.announce(store.save(record, tree), store.committed)
