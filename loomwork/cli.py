"""The `loomwork` command. Each command imports what it needs, so that `--help` is quick."""

import json
import logging
import os
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from loomwork.clients.errors import JobError, RunStopped
from loomwork.clients.extras import require_extra
from loomwork.clients.text import counted, printable
from loomwork.orchestrator.exports.options import (
    FINISHES,
    FLAWS,
    Format,
    Labels,
    Options,
    Style,
    Thinking,
)

_EXIT_MISTAKE = 2

ModelOption = Annotated[str | None, Option(metavar="NAME", help="The generator.")]
ServerOption = Annotated[
    list[str] | None,
    Option(metavar="URL", help="An OpenAI-style server. Without one, models run here."),
]
FoldersArgument = Annotated[list[Path], Argument(metavar="DIR...", help="Run folders.")]
JsonOption = Annotated[bool, Option("--json", help="Print one JSON object.")]

app = typer.Typer(
    help="Turn a file of prompts into a training set by tree search.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they print local variables, and so keys
    rich_markup_mode=None,
)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(version("loomwork"))
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def run(
    input: Annotated[
        str,
        Argument(
            metavar="INPUT",
            help="A .jsonl, .json, .csv, .tsv, .txt or .parquet file, which may be in .gz; "
            "- for stdin; or hf:NAME for a Hugging Face dataset.",
        ),
    ],
    out: Annotated[Path | None, Option(metavar="DIR", help="The run folder.")] = None,
    job: Annotated[Path | None, Option(metavar="JOB.toml", help="The job's settings.")] = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Any setting, as in search.budget=32."),
    ] = None,
    stream: Annotated[bool, Option("--stream", help="Print JSON events on stdout.")] = False,
    model: ModelOption = None,
    server: ServerOption = None,
    question: Annotated[
        list[str] | None, Option(metavar="TEXT", help="A yes/no question that steers the search.")
    ] = None,
    strategy: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="shuttle (the default), weave, beam, particle, mcts, rollouts, best_of_n, "
            "enumerate, propose, score, or your own as FILE.py:NAME.",
        ),
    ] = None,
    limit: Annotated[int | None, Option(metavar="N", min=1, help="Only the first N rows.")] = None,
    repeat: Annotated[int | None, Option(metavar="N", help="Search each row N times.")] = None,
    shard: Annotated[
        str | None, Option(metavar="I/N", help="Only every Nth row, from row I (0 to N - 1).")
    ] = None,
    ray: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Run models and Python scorers on a Ray cluster, or local."),
    ] = None,
    dry_run: Annotated[
        bool,
        Option(
            "--dry-run", help="Show the first row's prompts, and the most that a run could spend."
        ),
    ] = False,
) -> None:
    """Search every row of INPUT. The same command resumes."""
    from loomwork.orchestrator.job_file import load_job
    from loomwork.terminal.run import run_in_terminal

    flags: dict[str, Any] = {
        "generator.model": model,
        "generator.servers": server,
        "scorer.questions": question,
        "search.strategy": strategy,
        "input.repeat": repeat,
        "input.shard": shard,
        "cluster.ray": ray,
    }
    loaded = load_job(job or {}, _overrides(flags, settings))
    if dry_run:
        from loomwork.terminal.forecast import dry_run_in_terminal

        return dry_run_in_terminal(loaded, input, limit)
    if out is None:
        raise JobError("give --out DIR, the folder that the run is kept in")
    raise typer.Exit(run_in_terminal(loaded, input, out, stream, limit))


@app.command()
def status(
    folder: Annotated[Path, Argument(metavar="DIR", help="A run folder.")],
    as_json: JsonOption = False,
) -> None:
    """Show how far a run has come, while it goes or afterwards."""
    from loomwork.orchestrator.store.reader import read_status
    from loomwork.terminal.status import describe

    found = read_status(folder)
    print(json.dumps(found) if as_json else describe(found))


@app.command()
def export(
    folders: FoldersArgument,
    format: Annotated[Format, Option(help="The shape of an example.")],
    to: Annotated[
        Path, Option(metavar="FILE", help="A .jsonl, .jsonl.gz, .parquet or .dot file, or -.")
    ],
    style: Annotated[
        Style | None, Option(help="By default, conversational if the run used a chat template.")
    ] = None,
    min_score: Annotated[
        float | None, Option(metavar="X", help="Leave out what scores less.")
    ] = None,
    finish: Annotated[
        list[str] | None, Option(metavar="REASON", help=f"Keep only these: {', '.join(FINISHES)}.")
    ] = None,
    keep: Annotated[
        list[str] | None,
        Option(metavar="FLAW", help=f"Keep what is left out by default: {', '.join(FLAWS)}."),
    ] = None,
    dedupe: Annotated[
        bool, Option("--dedupe", help="Leave out a response that its prompt has had before.")
    ] = False,
    row: Annotated[list[int] | None, Option(metavar="N", help="Only these rows.")] = None,
    min_margin: Annotated[
        float | None, Option(metavar="X", help="dpo: the least lead of the chosen score.")
    ] = None,
    threshold: Annotated[
        float | None, Option(metavar="X", help="kto, prm: the least score that is labelled true.")
    ] = None,
    labels: Annotated[
        Labels | None, Option(help="prm: by a step's own score, or by the responses through it.")
    ] = None,
    thinking: Annotated[
        Thinking | None,
        Option(help="A reasoning model's thought: in its text (the default), apart or gone."),
    ] = None,
) -> None:
    """Write what runs have finished so far to a file, with a dataset card beside it."""
    from loomwork.orchestrator.exports.exporting import export_runs

    filters = min_score, finish or (), keep or (), dedupe, row or ()
    report = export_runs(
        folders, to, Options(format, style, *filters, min_margin, threshold, labels, thinking)
    )
    written = counted(report.examples, "trace" if format == "traces" else "example")
    source = "" if format == "traces" else f" from {counted(report.rows, 'row')}"
    for line in (f"wrote {written}{source} to {to}", *report.findings()):
        print(printable(line), file=sys.stderr)


@app.command()
def view(
    folder: Annotated[Path, Argument(metavar="DIR", help="A run folder.")],
    port: Annotated[
        int | None, Option(metavar="N", min=0, max=65535, help="0 takes a free one.")
    ] = None,
) -> None:
    """Serve a page on this machine that shows a run and its trees, and print its URL."""
    from loomwork.servers.viewer.server import view

    view(folder, port, partial(print, flush=True))


@app.command()
def train_router(
    folders: FoldersArgument,
    to: Annotated[Path, Option(metavar="FILE", help="The router's JSON file.")],
    held_out: Annotated[
        float, Option(metavar="SHARE", min=0.01, max=0.99, help="Of the rows, to test it on.")
    ] = 0.2,
    seed: Annotated[int, Option(metavar="N", min=0, help="Chooses the rows and tokens.")] = 0,
    as_json: JsonOption = False,
) -> None:
    """Train a pair's SVM router on the traces of runs, and report how it does on held-out rows."""
    require_extra("router", "train-router", "sklearn")
    from loomwork.orchestrator.exports.files import replacing
    from loomwork.orchestrator.svm_training import train_svm
    from loomwork.terminal.router import describe

    with replacing(to) as file:
        svm, report = train_svm(folders, held_out, seed)
        file.write(svm.model_dump_json().encode() + b"\n")
    print(json.dumps(asdict(report)) if as_json else describe(report))


@app.command()
def serve(
    models: Annotated[
        list[str] | None, Argument(metavar="[MODEL]...", help="Hub names or folders.")
    ] = None,
    job: Annotated[
        Path | None, Option(metavar="JOB.toml", help="Serve this job's collaborating pair.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="As in generator.collaborate.router=margin."),
    ] = None,
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="0 takes a free one.")] = 8000,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Any but loopback needs a key in LOOMWORK_API_KEY.")
    ] = "127.0.0.1",
    cache_gib: Annotated[
        float | None, Option(metavar="GIB", min=0.001, help="The KV cache of each model.")
    ] = None,
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto",
    quantize: Annotated[
        Literal["8bit", "4bit"] | None, Option(help="Smaller weights, with less exact results.")
    ] = None,
    device_map: Annotated[
        Literal["auto", "balanced", "balanced_low_0", "sequential"] | None,
        Option(help="Split each model over the devices."),
    ] = None,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run the code that comes with a model.")
    ] = False,
) -> None:
    """Serve models in vLLM's dialect of the OpenAI API, and print the URL once they are ready."""
    from loomwork.orchestrator.access import api_key
    from loomwork.orchestrator.hosting import hosting_to_serve
    from loomwork.orchestrator.job_file import load_writers
    from loomwork.orchestrator.settings.models import LoadSettings
    from loomwork.servers.serve import serve

    logging.basicConfig(format="%(asctime)s %(message)s")
    loading = LoadSettings(
        dtype=dtype, quantize=quantize, device_map=device_map, trust_remote_code=trust_remote_code
    )
    of_pairs = load_writers(job, _overrides({}, settings)) if job or settings else None
    hosting = hosting_to_serve(models or [], of_pairs, loading, cache_gib)
    serve(hosting, partial(print, flush=True), host, port, api_key())


@app.command()
def chat(
    model: ModelOption = None,
    server: ServerOption = None,
    raw: Annotated[
        bool, Option("--raw", help="Continue each line as it is, without the chat template.")
    ] = False,
    system: Annotated[str | None, Option(metavar="TEXT", help="A system prompt.")] = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="A setting, as in generator.temperature=0."),
    ] = None,
) -> None:
    """Talk to a model. /reset forgets the conversation, Ctrl-C stops a reply, Ctrl-D leaves."""
    from loomwork.orchestrator.job_file import load_job
    from loomwork.terminal.chat import CHAT_JOB, chat_in_terminal

    logging.basicConfig(format="%(message)s")
    flags: dict[str, Any] = {"generator.model": model, "generator.servers": server}
    flags |= {"input.chat": False} if raw else {}
    overrides = _overrides(flags, settings)
    for key, _ in overrides:
        if not key.startswith(("generator.", "local.", "input.chat")):
            raise JobError(f"a chat takes only the settings of generator and local, not {key}")
    raise typer.Exit(chat_in_terminal(load_job(CHAT_JOB, overrides), system))


def _overrides(flags: dict[str, Any], settings: list[str] | None) -> list[tuple[str, Any]]:
    from loomwork.orchestrator.job_file import parse_override

    given = [(key, value) for key, value in flags.items() if value is not None]
    return given + [parse_override(setting) for setting in settings or []]


def main() -> None:
    try:
        app()
    except JobError as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        sys.exit(_EXIT_MISTAKE)
    except RunStopped as error:
        print(printable(f"stopped: {error}. The same command resumes."), file=sys.stderr)
        sys.exit(os.EX_TEMPFAIL)
