"""`loomwork run --dry-run` for people."""

import logging

import uvloop
from rich.filesize import decimal

from loomwork.clients.text import one_line, printable
from loomwork.orchestrator.forecast import Forecast, forecast
from loomwork.orchestrator.inputs import open_input
from loomwork.orchestrator.job import Job
from loomwork.servers.launcher import Launcher


async def dry_run(job: Job, rows: str, limit: int | None) -> Forecast:
    async with open_input(rows, job, limit) as input:
        return await forecast(job, input, Launcher(job))


def dry_run_in_terminal(job: Job, rows: str, limit: int | None) -> None:
    logging.basicConfig(format="%(message)s")
    print(describe(uvloop.run(dry_run(job, rows, limit))))


def describe(found: Forecast) -> str:
    lines, search, repeat = [], found.job.search, found.job.input.repeat
    for role, model, text in found.prompts:
        lines += [one_line(f"=== row {found.first_row}: {role} ({model})"), printable(text)]
    times = f", each {repeat} times" if repeat > 1 else ""
    how = f"by {search.strategy} with a budget of {search.budget:,}"
    lines += ["", f"=== {found.num_rows:,} rows{times}, {how}, take at most"]
    for name, spent in found.spent.items():
        tokens = f"{spent.generated_tokens:,} generated and {spent.prompt_tokens:,} prompt tokens"
        cost = "no price is set" if spent.cost is None else f"cost {spent.cost:,.4f}"
        lines.append(one_line(f"{name}: {tokens}; {cost}"))
    lines.append(f"disk: {decimal(found.disk_bytes)}")
    if search.is_own:
        lines.append("That is, if your strategy keeps to its budget and scores each node once.")
    return "\n".join(map(printable, lines))
