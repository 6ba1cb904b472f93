"""Reads runs a page at a time, and writes their examples as they come."""

import gzip
import io
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import IO

import msgspec

from loomwork.clients.errors import JobError
from loomwork.clients.text import counted
from loomwork.orchestrator.exports import dot
from loomwork.orchestrator.exports.card import card_for
from loomwork.orchestrator.exports.files import is_stream, replacing
from loomwork.orchestrator.exports.gaps import gaps_in
from loomwork.orchestrator.exports.late_columns import watched_lines
from loomwork.orchestrator.exports.options import Options
from loomwork.orchestrator.exports.report import Report
from loomwork.orchestrator.exports.runs import Row, Run, open_runs
from loomwork.orchestrator.exports.shapes import SHAPES
from loomwork.orchestrator.exports.shapes.common import Example, Shaping
from loomwork.orchestrator.exports.sieve import Sieve
from loomwork.orchestrator.exports.traces import traces_in

_SUFFIXES = (".jsonl", ".jsonl.gz", ".ndjson", ".parquet")
_DOT_SUFFIXES = (".dot", ".gv")
_GZIP_LEVEL = 4
_WITH_OPTIONAL_COLUMNS = ("rows", "sft", "dpo", "kto")


def export_runs(folders: Sequence[Path], to: Path, options: Options) -> Report:
    """Nothing is written unless there is an example."""
    suffixes = _DOT_SUFFIXES if options.format == "dot" else _SUFFIXES
    if to.is_dir() or not (is_stream(to) or to.name.lower().endswith(suffixes)):
        raise JobError(f"--to takes - or a file whose name ends in {', '.join(suffixes)}")
    if not (runs := open_runs(folders, options.thinking == "drop")):
        raise JobError("give at least one run folder")
    report = Report(options.format)
    report.notes += gaps_in(runs)
    with replacing(to) as file:
        _write(_examples(runs, options, report), to, file, report)
    if options.format != "dot" and not is_stream(to):
        with replacing(card_path(to)) as file:
            file.write(card_for(to, options, [run.job for run in runs], report).encode())
    return report


def card_path(to: Path) -> Path:
    return to.with_name(f"{to.name}.card.md")


def _examples(runs: list[Run], options: Options, report: Report) -> Iterator[Example]:
    unseen = set(options.row)

    def rows() -> Iterator[Row]:
        for run in runs:
            for row in run.rows(options.format not in ("rows", "sft"), options.row):
                report.rows += 1
                unseen.discard(row.record["row"])
                if row.record["status"] == "failed":
                    sieve.taken["failed"] += 1
                else:
                    yield row

    with closing(Sieve(options)) as sieve:
        if options.format == "traces":
            examples = traces_in([run.folder for run in runs])
        else:
            examples = SHAPES[options.format](rows(), Shaping(options, runs, sieve, report))
        for example in examples:
            report.examples += 1
            yield example
    report.left_out = dict(+sieve.taken)
    if unseen:
        report.notes.append(f"no run has finished --row {', '.join(map(str, sorted(unseen)))}")
    if not report.examples:
        reasons = "; ".join([f"read {counted(report.rows, 'finished row')}", *report.findings()])
        raise JobError(f"there is nothing to write: {reasons}")


def _write(examples: Iterator[Example], to: Path, file: IO[bytes], report: Report) -> None:
    encode, suffix = msgspec.json.Encoder().encode, to.suffix.lower()
    lines: Iterator[bytes] = (encode(example) + b"\n" for example in examples)
    if report.format in _WITH_OPTIONAL_COLUMNS and suffix != ".parquet":
        lines = watched_lines(examples, report.notes)
    if report.format == "dot":
        file.writelines(text.encode() for text in dot.draw(examples))
    elif suffix == ".parquet":
        from loomwork.orchestrator.exports.parquet import write_parquet  # slow to import

        with tempfile.TemporaryFile(dir=to.parent) as spool:
            spool.writelines(lines)
            if mixed := write_parquet(spool, file):
                names = ", ".join(map(repr, mixed))
                report.notes.append(f"columns with no one type are written as JSON text: {names}")
    elif suffix == ".gz":
        with (
            gzip.GzipFile("", "wb", _GZIP_LEVEL, file) as packed,
            io.BufferedWriter(packed) as buffered,
        ):
            buffered.writelines(lines)
    else:
        file.writelines(lines)
