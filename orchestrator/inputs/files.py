"""Opens a file or a pipe, and reads it in the format that its name stands for."""

import gzip
import re
import sys
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from io import TextIOWrapper
from pathlib import Path
from typing import IO, Any, cast, get_args

from loomwork.clients.errors import JobError
from loomwork.orchestrator.hashing import digest
from loomwork.orchestrator.inputs.columns import Columns
from loomwork.orchestrator.inputs.faults import BadLine
from loomwork.orchestrator.inputs.header import DELIMITERS
from loomwork.orchestrator.inputs.json_text import read_json
from loomwork.orchestrator.inputs.lines import read_lines
from loomwork.orchestrator.inputs.tables import read_table
from loomwork.orchestrator.job import InputFormat, InputSettings

STDIN = Path("-")

_FORMATS = {name: name for name in get_args(InputFormat)}
_FORMATS |= {"ndjson": "jsonl", "tab": "tsv", "text": "txt", "pq": "parquet"}
_SPREADSHEETS = ("xlsx", "xlsm", "xls", "ods", "numbers")
_SHOWN_BYTES = 30
_SETTLING_SECONDS = 2.0  # the coarsest tick of a file system
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*("|$)|\[\s*("|$)')


def format_of(path: Path, settings: InputSettings) -> str | None:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix[1:]
    if suffix in _SPREADSHEETS:
        raise JobError(f'{path} is a spreadsheet; save it as "CSV UTF-8"')
    return settings.format or _FORMATS.get(suffix)


def state_of(path: Path) -> tuple[int, int, int]:
    facts = path.stat()
    return facts.st_ino, facts.st_size, facts.st_mtime_ns


def stamp_of(path: Path, settings: InputSettings) -> str | None:
    """It is the same only while the file gives the same rows. No program can set a change time.

    A file that has just been changed has none, since its next change could get the same time.
    """
    changed_at = path.stat().st_ctime_ns
    if time.time() - changed_at / 1e9 < _SETTLING_SECONDS:
        return None
    state = *state_of(path), changed_at
    return digest(str(state), format_of(path, settings), settings.quotes).hex()


def read_file(path: Path, settings: InputSettings, columns: Columns) -> Iterator[Any]:
    """Of any format but Parquet."""
    name, format = "stdin" if path == STDIN else path, format_of(path, settings)
    try:
        with ExitStack() as stack:
            # Not sys.stdin's own buffer, whose lock a waiting thread would hold at exit.
            where = sys.stdin.fileno() if path == STDIN else path
            raw: IO[bytes] = stack.enter_context(open(where, "rb", closefd=path != STDIN))
            if path.suffix.lower() == ".gz":
                raw = cast(IO[bytes], stack.enter_context(gzip.open(raw)))
            file = stack.enter_context(TextIOWrapper(raw, encoding="utf-8-sig"))
            if format in ("csv", "tsv"):
                yield from read_table(read_lines(file), columns, settings.quotes)
            elif format == "txt":
                yield from _read_prompts(read_lines(file), columns, is_sure=bool(settings.format))
            else:
                yield from read_json(file)
    except BadLine as error:
        hint = "" if format else ". For another format, add --set input.format=csv, tsv or txt"
        raise JobError(f"{name}, {error}{hint}") from None
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - _SHOWN_BYTES) : error.end]
        raise JobError(f"{name} is not UTF-8 text at {near!r}; save it as UTF-8") from None
    except (OSError, EOFError, zlib.error) as error:
        raise JobError(f"cannot read {name}: {getattr(error, 'strerror', '') or error}") from None


def _read_prompts(
    lines: Iterable[str], columns: Columns, is_sure: bool
) -> Iterator[dict[str, str]]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        if "\0" in line:
            raise BadLine(number, "this has a null character; save the file as UTF-8 text")
        # Spreadsheets save their tab-separated text under this suffix too.
        if not is_sure and (_JSON_START.match(line) or columns.is_header(_cells(line))):
            raise BadLine(
                number,
                "this looks like JSON or a header, and not a prompt. "
                "Say which with --set input.format=jsonl, csv or txt",
            )
        is_sure = True
        yield {"prompt": line.rstrip()}


def _cells(line: str) -> list[str]:
    return [cell.strip().strip('"') for cell in re.split(f"[{DELIMITERS}]", line)]
