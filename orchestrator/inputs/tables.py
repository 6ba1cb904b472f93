"""Reads CSV and TSV. Every cell stays text, so that an id such as 007 is not changed."""

import csv
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator

from loomwork.clients.errors import JobError
from loomwork.orchestrator.inputs.columns import Columns
from loomwork.orchestrator.inputs.faults import BadLine
from loomwork.orchestrator.inputs.header import Line, find_header, is_spaced
from loomwork.orchestrator.inputs.lines import MAX_LINE_CHARS

_NO_DELIMITER = "\x1f"  # for one column, where a comma is part of the cell whoever saved it
_HEADER_WITHIN_LINES = 50
_QUOTING = (
    "A cell that begins with a quote must end with one, and have those inside it doubled. "
    "If this file does not quote its cells, add --set input.quotes=false"
)


def read_table(file: Iterable[str], columns: Columns, quotes: bool) -> Iterator[dict[str, str]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARS))
    lines = iter(file)
    head = list(itertools.islice(lines, _HEADER_WITHIN_LINES))
    if not (header := find_header(head, columns)):
        return
    names = _names(header, columns)
    num_named = max(i for i, name in enumerate(names, 1) if name)
    width, unnamed = len(names), _stand_ins(names)
    reader = csv.reader(
        itertools.chain(head[header.position :], lines),
        delimiter=header.delimiter if width > 1 else _NO_DELIMITER,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        skipinitialspace=width > 1 and is_spaced(head[header.position], header.delimiter),
        strict=True,
    )
    number = header.position + 1
    try:
        header_cells = next(reader)
        in_header = set(header_cells)
        number = header.position + reader.line_num + 1
        for cells in reader:
            if cells and cells[0] in in_header and set(cells) == in_header:  # files were joined
                if cells != header_cells:
                    raise BadLine(number, "the header comes again, in another order")
            elif "".join(cells).strip():
                if len(cells) != width and (len(cells) < num_named or any(cells[width:])):
                    raise BadLine(number, _miscount(len(cells), header))
                yield _with_unnamed(names, unnamed, cells) if unnamed else dict(zip(names, cells))  # noqa: B905
            number = header.position + reader.line_num + 1
    except csv.Error:
        raise BadLine(number, f"a quote is out of place in this row. {_QUOTING}") from None


def _names(header: Line, columns: Columns) -> tuple[str, ...]:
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


def _stand_ins(names: tuple[str, ...]) -> dict[int, str]:
    """For the columns that have no name, by their place."""
    found = {i: f"column {i + 1}" for i, name in enumerate(names) if not name}
    return {i: f"unnamed {name}" if name in names else name for i, name in found.items()}


def _with_unnamed(
    names: tuple[str, ...], unnamed: dict[int, str], cells: list[str]
) -> dict[str, str]:
    pairs = enumerate(zip(names, cells, strict=False))
    return {name or unnamed[i]: cell for i, (name, cell) in pairs if name or cell}


def _miscount(count: int, header: Line) -> str:
    return (
        f"the header has {len(header.cells)} cells and this row has {count}. Give every row all "
        f"its cells, and put quotes round any that holds {header.delimiter!r} or a line break"
    )
