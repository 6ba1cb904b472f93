"""Reads a text by lines, without taking a file that has none into memory."""

from collections.abc import Iterator
from functools import partial
from typing import TextIO

from loomwork.orchestrator.inputs.faults import BadLine

MAX_LINE_CHARS = 2**27


def read_lines(file: TextIO, first_number: int = 1) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, MAX_LINE_CHARS), ""), first_number):
        if len(line) == MAX_LINE_CHARS:
            raise too_long(number)
        yield line.removeprefix("\ufeff")  # as where files were joined


def too_long(number: int) -> BadLine:
    return BadLine(number, f"this row has no end within {MAX_LINE_CHARS:,} characters")
