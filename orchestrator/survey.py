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
    if job.search.is_own:  # it may add columns, and a row that lacks one still fails by itself
        return count
    needed: set[str] = set()
    for prompt in filter(None, (job.input, job.prompter)):
        is_conversation = prompt.template == DEFAULT_TEMPLATE and "messages" in columns
        for template in prompt.templates[is_conversation:]:
            needed |= Template(template).names
    if job.search.strategy == "score":
        needed |= Template(job.search.response).names
    for scorer in job.scorer:
        if scorer.kind != "python":
            needed |= scorer.columns
    if job.search.strategy == "propose":
        needed.discard("candidate")
    if missing := needed - columns.keys():
        name = min(missing)
        setting = {"prompt": "input.template", "response": "search.response"}.get(name)
        hint = f". Name another with --set '{setting}={{NAME}}'" if setting else ""
        raise JobError(f"the input has {no_column(name, columns)}{hint}")
    return count
