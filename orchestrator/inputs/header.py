"""Finds a table's header and its delimiter."""

import csv
from collections import Counter
from typing import NamedTuple

from loomwork.orchestrator.inputs.columns import Columns
from loomwork.orchestrator.inputs.faults import BadLine

DELIMITERS = ",\t;|"
_TWO_HEADERS = (
    "this looks like the header, but so does line {}. Remove whatever is above the header"
)


class Line(NamedTuple):
    """As it would be read under one delimiter."""

    position: int
    delimiter: str
    cells: list[str]

    @property
    def num_filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())


def find_header(head: list[str], columns: Columns) -> Line | None:
    """The job's columns tell the header from a title, and one delimiter from another."""
    lines = [
        Line(i, delimiter, next(csv.reader(head[i:], delimiter=delimiter, skipinitialspace=True)))
        for i in range(len(head))
        for delimiter in DELIMITERS
    ]
    if not (lines := [line for line in lines if line.num_filled]):
        return None
    found = [line for line in lines if columns.is_header(line.cells)]
    header = min(found, key=lambda line: (line.position, -len(line.cells)), default=None)
    header = header or _likeliest_header(lines)
    if header.num_filled == 1:
        starts = _record_starts(head, header)
        for line in found:
            if line.position in starts and line.num_filled > 1:
                raise BadLine(line.position + 1, _TWO_HEADERS.format(header.position + 1))
    for line in lines:
        if _is_rival_above(line, header, head[line.position]):
            raise BadLine(header.position + 1, _TWO_HEADERS.format(line.position + 1))
    return header


def _record_starts(head: list[str], header: Line) -> set[int]:
    reader = csv.reader(head[header.position :], delimiter=header.delimiter)
    return {header.position + reader.line_num for _ in reader}


def _is_rival_above(line: Line, header: Line, text: str) -> bool:
    """A title that stands apart may have commas, with a space after them."""
    if line.position >= header.position or line.delimiter != header.delimiter:
        return False
    is_prose = line.position < header.position - 1 and is_spaced(text, line.delimiter)
    return line.num_filled >= max(2, header.num_filled) and not is_prose


def is_spaced(text: str, delimiter: str) -> bool:
    return all(piece.startswith(" ") for piece in text.split(delimiter)[1:])


def _likeliest_header(lines: list[Line]) -> Line:
    """The first line with the shape that most have."""
    wide = [line for line in lines if line.num_filled > 1]
    for shape, count in Counter((line.delimiter, len(line.cells)) for line in wide).most_common(1):
        if 2 * count > len({line.position for line in lines}):
            return next(line for line in wide if (line.delimiter, len(line.cells)) == shape)
    return max((line for line in lines if line.position == lines[0].position), key=_width)


def _width(line: Line) -> int:
    return len(line.cells)
