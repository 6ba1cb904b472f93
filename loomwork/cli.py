"""The `loomwork` command. Each command imports what it needs, so that `--help` is quick."""

import json
import logging
import os
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from loomwork.clients.errors import JobError, RunStopped
from loomwork.terminal.text import printable

_EXIT_MISTAKE = 2

app = typer.Typer(
    help="Turn a file of prompts into a training set by tree search.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they print local variables, and so keys
    rich_markup_mode=None,
)


@app.command()
def run(
    input: Annotated[Path, Argument(metavar="INPUT", help="JSON Lines: one object for each row.")],
    out: Annotated[Path, Option(metavar="DIR", help="The run folder.")],
    job: Annotated[Path | None, Option(metavar="JOB.toml", help="The job's settings.")] = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Any setting, as in search.budget=32."),
    ] = None,
    stream: Annotated[bool, Option("--stream", help="Print JSON events on stdout.")] = False,
    model: Annotated[str | None, Option(metavar="NAME", help="The generator.")] = None,
    server: Annotated[
        list[str] | None,
        Option(metavar="URL", help="A vLLM or Loomwork server. Without one, models run here."),
    ] = None,
    question: Annotated[
        list[str] | None, Option(metavar="TEXT", help="A yes/no question that steers the search.")
    ] = None,
    strategy: Annotated[str | None, Option(metavar="NAME", help="weave or best_of_n.")] = None,
    limit: Annotated[int | None, Option(metavar="N", min=1, help="Only the first N rows.")] = None,
) -> None:
    """Search every row of INPUT. The same command resumes."""
    from loomwork.orchestrator.job_file import load_job, parse_override
    from loomwork.terminal.run import run_in_terminal

    flags: dict[str, Any] = {
        "generator.model": model,
        "generator.servers": server,
        "scorer.questions": question,
        "search.strategy": strategy,
    }
    overrides = [(key, value) for key, value in flags.items() if value is not None]
    overrides += map(parse_override, settings or [])
    raise typer.Exit(run_in_terminal(load_job(job or {}, overrides), input, out, stream, limit))


@app.command()
def status(
    folder: Annotated[Path, Argument(metavar="DIR", help="A run folder.")],
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show how far a run has come, while it goes or afterwards."""
    from loomwork.orchestrator.store.reader import read_status
    from loomwork.terminal.status import describe

    found = read_status(folder)
    print(json.dumps(found) if as_json else describe(found))


@app.command()
def serve(
    models: Annotated[list[str], Argument(metavar="MODEL...", help="Hub names or folders.")],
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="0 takes a free one.")] = 8000,
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto",
    cache_gib: Annotated[
        float | None, Option(metavar="GIB", min=0.001, help="The KV cache of each model.")
    ] = None,
) -> None:
    """Serve models on loopback in vLLM's dialect, and print the URL once they are ready."""
    from loomwork.servers.serve import serve

    logging.basicConfig(format="%(asctime)s %(message)s")
    serve(dict.fromkeys(models, dtype), port, cache_gib, lambda url: print(url, flush=True))


def main() -> None:
    try:
        app()
    except JobError as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        sys.exit(_EXIT_MISTAKE)
    except RunStopped as error:
        print(printable(f"stopped: {error}. The same command resumes."), file=sys.stderr)
        sys.exit(os.EX_TEMPFAIL)
