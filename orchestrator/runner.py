"""Runs a job over its rows in a run folder: set-up, then one search for each unfinished row."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing
from functools import partial
from pathlib import Path
from typing import Any

from loomwork.clients.log import log
from loomwork.clients.tasks import background, task_group
from loomwork.orchestrator import resume
from loomwork.orchestrator.announcer import Announcer
from loomwork.orchestrator.backlog import Backlog
from loomwork.orchestrator.inputs import Input
from loomwork.orchestrator.inputs.faults import BrokenOff
from loomwork.orchestrator.job import Job
from loomwork.orchestrator.journal import Diverged
from loomwork.orchestrator.models import (
    Models,
    open_models,
    with_default_model,
)
from loomwork.orchestrator.preparation import choose_strategy, prepare
from loomwork.orchestrator.progress import EventSink, Progress
from loomwork.orchestrator.provider import LocalProvider
from loomwork.orchestrator.pulse import Pulse
from loomwork.orchestrator.scheduler import Scheduler, Ticket
from loomwork.orchestrator.search import Searcher
from loomwork.orchestrator.spending import Spending, check_limits
from loomwork.orchestrator.store import layout
from loomwork.orchestrator.store.writer import RunStore, open_store

_IDLE_SEARCHES_PER_REPLICA = 32
_MAX_UNSAVED_ROWS = 1024


async def run_job(
    job: Job,
    input: Input,
    folder: Path,
    provider: LocalProvider,
    progress: Progress,
    on_event: EventSink | None = None,
) -> None:
    """Search every row that the folder lacks. Cancelling it saves every reply received."""
    announcer = Announcer(on_event)
    async with announcer.catching_up(), open_store(folder) as store, AsyncExitStack() as stack:
        if store.job:
            job = resume.continued(job, store.job)
        job = await with_default_model(job, provider)
        progress.statuses.update(store.statuses)
        progress.budget_is_a_cap = bool(job.generator.step_delimiter)
        backlog = Backlog(input, job.input, store, progress)
        pending = await stack.enter_async_context(aclosing(backlog.searches()))
        if (first := await anext(pending, None)) is None:
            await backlog.count()
            backlog.check_all_done()
            # A shard may have no rows, and failed ones may have been taken out of the input.
            if not store.job or input.limit is None:
                await store.begin(store.job or job, backlog.total, backlog.stamp)
            return
        if store.job:
            store.write_meta("total_rows", backlog.total)  # so that it is not done, come what may
            log.info("resuming", rows_done=progress.statuses.total())
        check_limits(job.limits, store.spent, any(role.is_priced for role in job.roles.values()))
        job, strategy = choose_strategy(job)
        stack.enter_context(resume.awaiting_servers(job, store.last_job))
        async with open_models(job, provider, folder / layout.MODEL_LOG) as models:
            spending = progress.spending = Spending(job.limits, models.roles, store.spent)
            store.keep_recording(spending.totals)
            scheduler = Scheduler(list(models.roles), _max_idle(job, models), spending)
            progress.scheduler = scheduler
            async with background(scheduler.run()):
                searcher = await prepare(job, strategy, models, scheduler, progress, on_event)
                if store.job:
                    resume.continued(searcher.job, store.job)  # the servers may have changed
                await store.begin(searcher.job, backlog.total, backlog.stamp)
                progress.started = time.monotonic()
                pulse = Pulse(progress, searcher.live, partial(store.write_meta, "pulse"))
                async with background(pulse.run()), task_group() as tasks:
                    tasks.create_task(backlog.count())
                    await _Rows(searcher, scheduler, store, announcer).run(first, pending)
    backlog.check_all_done()


def _max_idle(job: Job, models: Models) -> int:
    """Enough to refill the servers at once, and to keep the Python scorers busy."""
    num_replicas = max((len(model.pool.replicas) for model in models.roles), default=1)
    num_calls = sum(s.workers * s.concurrency for s in job.scorer if s.kind == "python")
    num_calls += sum(s.workers for s in job.scorer if s.kind == "answer")
    return _IDLE_SEARCHES_PER_REPLICA * num_replicas + num_calls // job.search.n_expand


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

    async def run(self, first: tuple[int, Any], rest: AsyncIterator[tuple[int, Any]]) -> None:
        fault = None
        async with task_group() as searches:
            searches.create_task(self._run_row(*first, await self._scheduler.admit()))
            try:
                async for index, row in rest:
                    searches.create_task(self._run_row(index, row, await self._scheduler.admit()))
            except BrokenOff as error:
                log.warning(f"{error}. The rows before it are being finished.")
                fault = error
        if fault:
            raise fault

    async def _run_row(self, index: int, row: Any, ticket: Ticket) -> None:
        search, store, progress = self._searcher.search, self._store, self._searcher.progress
        try:
            searched = await search(index, row, ticket, store.journal(index))
        except Diverged:
            log.warning("the journal does not match this row, which starts again", row=index)
            store.drop_journal(index)
            searched = await search(index, row, ticket, store.journal(index))
        record = searched.record
        if record.error:
            log.warning("row failed", row=index, reason=record.error)
        progress.advice.take(record, self._searcher.job)
        async with self._unsaved:
            self._scheduler.retire(ticket, is_typical=not record.error)
            progress.live_shares.pop(index, None)
            progress.statuses[record.status] += 1
            progress.num_new_rows += 1
            await self._announcer.announce(store.save(searched), store.committed)
