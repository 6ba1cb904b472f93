"""Connects to a job's models as a run does, and adds up what its rows could ask of them."""

import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from loomwork.clients.errors import JobError, RowError
from loomwork.clients.model import Model
from loomwork.clients.tasks import background, gather
from loomwork.orchestrator.forecast.rehearsal import Rehearsal, Shown
from loomwork.orchestrator.forecast.size_classes import SizeClass, SizeClasses
from loomwork.orchestrator.forecast.work import record_bytes, stored_bytes, tree_bytes
from loomwork.orchestrator.inputs import Input
from loomwork.orchestrator.inputs.columns import Columns
from loomwork.orchestrator.job import Job
from loomwork.orchestrator.models import Models, open_models, with_default_model
from loomwork.orchestrator.preparation import choose_strategy, prepare
from loomwork.orchestrator.progress import Progress
from loomwork.orchestrator.provider import LocalProvider
from loomwork.orchestrator.scheduler import Scheduler, Ticket
from loomwork.orchestrator.search import Searcher
from loomwork.orchestrator.shards import Shard
from loomwork.orchestrator.spending import Spending, Spent, price
from loomwork.orchestrator.store import layout

_MAX_JOURNALS = 4096  # of searches that are under way at once
_FOLDER_BYTES = 2**20  # logs, the job, and the viewer's trees


@dataclass
class Forecast:
    job: Job  # with its defaults resolved
    first_row: int
    prompts: list[Shown]  # of that row
    num_rows: int
    spent: dict[str, Spent] = field(default_factory=dict)  # at most, by the model's name
    disk_bytes: int = _FOLDER_BYTES


async def forecast(job: Job, input: Input, provider: LocalProvider) -> Forecast:
    shard, classes, first, count = (
        Shard.parse(job.input.shard),
        SizeClasses(Columns(job).named),
        None,
        0,
    )
    async for row in input.read():
        if shard.has(count):
            classes.add(row)
            first = first or (count, row)
        count += 1
    if not first:
        raise JobError(f"the shard {shard} has no rows")
    job, strategy = choose_strategy(await with_default_model(job, provider))
    with tempfile.TemporaryDirectory(prefix="loomwork-") as folder:
        async with open_models(job, provider, Path(folder, layout.MODEL_LOG)) as models:
            scheduler = Scheduler(list(models.roles), max_idle=1)
            async with background(scheduler.run()):
                searcher = await prepare(job, strategy, models, scheduler, Progress(), None)
                stage = _Stage(searcher, models, await scheduler.admit())
                if isinstance(played := await stage.rehearse(first[1]), RowError):
                    raise JobError(f"row {first[0]} would fail: {played}")
                found = Forecast(searcher.job, first[0], played.shown, shard.share_of(count))
                found.spent = Spending(job.limits, models.roles, {}).totals()  # by the checks
                await gather(stage.add(each, first[1], found) for each in classes)
                return found


@dataclass
class _Stage:
    searcher: Searcher
    models: Models
    ticket: Ticket

    async def rehearse(self, row: Any, padding: int = 0) -> Rehearsal | RowError:
        rehearsal = Rehearsal(self.searcher, self.models, self.ticket, padding)
        try:
            await rehearsal.play(row)
        except RowError as error:
            return error
        return rehearsal

    async def add(self, rows: SizeClass, good_row: Any, found: Forecast) -> None:
        """The dearest of a class's measured rows stands for all."""
        job, count = found.job, rows.count * found.job.input.repeat
        outcomes = await gather(map(self.rehearse, rows.samples))
        if all(isinstance(each, RowError) for each in outcomes):  # the others may not fail
            outcomes = [await self.rehearse(good_row, rows.most_bytes)]
        played = [each for each in outcomes if isinstance(each, Rehearsal)]
        prompt_tokens, generated_tokens = Counter[Model](), Counter[Model]()
        for each in played:  # a union of counters is their maximum
            prompt_tokens |= each.prompt_tokens
            generated_tokens |= each.generated_tokens
        for model, role in self.models.roles.items():
            tokens = count * prompt_tokens[model], count * generated_tokens[model]
            spent = found.spent[model.name]
            spent.prompt_tokens += tokens[0]
            spent.generated_tokens += tokens[1]
            if role.is_priced:
                spent.cost = (spent.cost or 0) + price(role, *tokens)
        size = max(each.size_tokens for each in played)
        share_under_way = min(1, _MAX_JOURNALS / (found.num_rows * job.input.repeat))
        per_row = record_bytes(job, size) + (1 + share_under_way) * tree_bytes(job, size)
        found.disk_bytes += round(count * per_row) + stored_bytes(rows.num_bytes * job.input.repeat)
