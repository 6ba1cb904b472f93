"""Reads CSV and TSV. Every cell stays text, so that an id such as 007 is not changed."""

import csv
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from loomwork.clients.errors import JobError
from loomwork.orchestrator.inputs.columns import Columns
from loomwork.orchestrator.inputs.faults import BadLine

DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x1f"  # for one column, where a comma is part of the cell whoever saved it
_HEADER_WITHIN_LINES = 50
_MAX_CELL_CHARS = 2**27
_QUOTING = (
    "A cell that begins with a quote must end with one, and have those inside it doubled. "
    "If this file does not quote its cells, add --set input.quotes=false"
)


class _Line(NamedTuple):
    """As it would be read under one delimiter."""

    position: int
    delimiter: str
    cells: list[str]

    @property
    def num_filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())


def read_table(file: Iterable[str], columns: Columns, quotes: bool) -> Iterator[dict[str, str]]:
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARS))
    lines = iter(file)
    head = list(itertools.islice(lines, _HEADER_WITHIN_LINES))
    if not (header := _find_header(head, columns)):
        return
    names = _names(header, columns)
    num_named = max(i for i, name in enumerate(names, 1) if name)
    has_unnamed, width = "" in names, len(names)
    reader = csv.reader(
        itertools.chain(head[header.position :], lines),
        delimiter=header.delimiter if width > 1 else _NO_DELIMITER,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        skipinitialspace=width > 1
        and all(
            piece.startswith(" ") for piece in head[header.position].split(header.delimiter)[1:]
        ),
        strict=True,
    )
    number = header.position + 1
    try:
        header_cells = next(reader)
        number = header.position + reader.line_num + 1
        for cells in reader:
            if "".join(cells).strip() and cells != header_cells:  # as where files were joined
                if len(cells) != width and (len(cells) < num_named or any(cells[width:])):
                    raise BadLine(number, _miscount(len(cells), header))
                yield _with_unnamed(names, cells) if has_unnamed else dict(zip(names, cells))  # noqa: B905
            number = header.position + reader.line_num + 1
    except csv.Error:
        raise BadLine(number, f"a quote is out of place in this row. {_QUOTING}") from None


def _find_header(head: list[str], columns: Columns) -> _Line | None:
    """The job's columns tell the header from a title, and one delimiter from another."""
    lines = [
        _Line(i, delimiter, next(csv.reader(head[i:], delimiter=delimiter, skipinitialspace=True)))
        for i in range(len(head))
        for delimiter in DELIMITERS
    ]
    if not (lines := [line for line in lines if line.num_filled]):
        return None
    found = [line for line in lines if columns.is_header(line.cells)]
    header = min(found, key=lambda line: (line.position, -len(line.cells)), default=None)
    header = header or _likeliest_header(lines)
    for above in lines:
        if above[:2] == (header.position - 1, header.delimiter) and above.num_filled >= max(
            2, header.num_filled
        ):
            raise BadLine(
                header.position + 1,
                "this looks like the header, but the line above it has as many cells. "
                "Remove whatever is above the header",
            )
    return header


def _likeliest_header(lines: list[_Line]) -> _Line:
    """The first line with the shape that most have."""
    wide = [line for line in lines if line.num_filled > 1]
    for shape, count in Counter((line.delimiter, len(line.cells)) for line in wide).most_common(1):
        if 2 * count > len({line.position for line in lines}):
            return next(line for line in wide if (line.delimiter, len(line.cells)) == shape)
    return max((line for line in lines if line.position == lines[0].position), key=_width)


def _width(line: _Line) -> int:
    return len(line.cells)


def _names(header: _Line, columns: Columns) -> tuple[str, ...]:
    names, number = tuple(cell.strip() for cell in header.cells), header.position + 1
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise BadLine(number, f"{count} columns are called {name!r}; rename all but one")
    try:
        names = columns.respelt(names) or names
    except JobError as error:
        raise BadLine(number, str(error)) from None
    if fault := columns.fault_in([name for name in names if name]):
        raise BadLine(number, f"the header has {fault}")
    return names


def _with_unnamed(names: tuple[str, ...], cells: list[str]) -> dict[str, str]:
    pairs = enumerate(zip(names, cells, strict=False), 1)
    return {name or f"column {i}": cell for i, (name, cell) in pairs if name or cell}


def _miscount(count: int, header: _Line) -> str:
    return (
        f"the header has {len(header.cells)} cells and this row has {count}. Give every row all "
        f"its cells, and put quotes round any that holds {header.delimiter!r} or a line break"
    )
