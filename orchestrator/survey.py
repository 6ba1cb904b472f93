"""A first pass over the input, before any model starts."""

from collections.abc import Iterable, Mapping
from typing import Any

from loomwork.clients.errors import JobError
from loomwork.orchestrator.job import Job
from loomwork.orchestrator.prompts import DEFAULT_TEMPLATE, no_column
from loomwork.orchestrator.templates import Template


def survey(job: Job, rows: Iterable[Any]) -> int:
    """Count the rows, and refuse an input in which no row has a column that the job needs."""
    count = 0
    columns: dict[str, None] = {}
    for row in rows:
        count += 1
        if isinstance(row, Mapping):
            columns.update(dict.fromkeys(row))
    if not columns:
        raise JobError('the input has no rows that are objects, such as {"prompt": "..."}')
    needed = set(Template(job.input.response_start).names)
    if not (job.input.template == DEFAULT_TEMPLATE and "messages" in columns):
        needed |= Template(job.input.template).names
    for scorer in job.scorer:
        if scorer.kind != "python":
            needed |= scorer.columns
    if missing := needed - columns.keys():
        hint = ". Name another with --set 'input.template={NAME}'" if "prompt" in missing else ""
        raise JobError(f"the input has {no_column(min(missing), columns)}{hint}")
    return count
