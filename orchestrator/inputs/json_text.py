"""Reads JSON Lines, one JSON array, or objects that are spread over several lines."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

import msgspec

from loomwork.orchestrator.inputs.faults import BadLine
from loomwork.orchestrator.inputs.lines import MAX_LINE_CHARS, read_lines, too_long

# Python writes NaN for a missing cell. Results are strict JSON, where that is null.
_lenient = json.JSONDecoder(parse_constant=lambda _: None)
_decode = msgspec.json.Decoder().decode
_SPACE = re.compile(r"\s*")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_OPEN_OBJECT = re.compile(r"\s*\{(.*([\[{]|[^}],))?\s*\n")  # which goes on in the next line
_CHUNK_CHARS = 2**16
_LONGEST_WORD = 32  # such as a number, which the end of a chunk may have cut
_ADVICE = 'Each row must be one JSON object, such as {"prompt": "..."}'


def read_json(file: TextIO) -> Iterator[Any]:
    number, first = 1, file.readline(_CHUNK_CHARS)  # an array may be one huge line
    while first.isspace():
        number, first = number + first.endswith("\n"), file.readline(_CHUNK_CHARS)
    if first.lstrip().startswith("["):
        return _Stream(file, first, number).elements()
    if _OPEN_OBJECT.fullmatch(first):
        return _Stream(file, first, number).values()
    first += "" if first.endswith("\n") else next(read_lines(file, number), "")
    return _lines(itertools.chain([first], read_lines(file, number + 1)), number)


def _lines(lines: Iterator[str], first_number: int) -> Iterator[Any]:
    for number, line in enumerate(lines, first_number):
        try:
            yield _decode(line)
        except (ValueError, RecursionError):
            line = line.removeprefix("\ufeff")  # as where files were joined
            if line.strip():  # the standard library takes NaN, and says better what is wrong
                yield _Stream(None, line.rstrip(), number).only_value()


class _Stream:
    """Holds only the text of the value that is being read."""

    def __init__(self, file: TextIO | None, text: str, line_number: int) -> None:
        self._file = file
        self._text = text
        self._position = 0
        self._line_number = line_number  # and the column, at the start of the text
        self._column = 0

    def elements(self) -> Iterator[Any]:
        self._take("[")
        if not self._take("]"):
            yield self._value()
            while self._take(","):
                yield self._value()
            if not self._take("]"):
                raise self._fault("Expecting ',' or ']'")
        if self._peek():
            raise self._fault("More text after the array")

    def values(self) -> Iterator[Any]:
        while self._peek():
            yield self._value()

    def only_value(self) -> Any:
        value = self._value()
        if self._peek():
            raise self._fault("More text after the row")
        return value

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = _lenient.raw_decode(self._text, self._position)
                if self._is_near_end(end) and self._read_more():
                    continue
                if _SURROGATE_ESCAPE.search(self._text, self._position, end):
                    msgspec.json.encode(value)
            except json.JSONDecodeError as error:
                may_go_on = self._is_near_end(error.pos) or error.msg.startswith("Unterminated")
                if may_go_on and self._read_more():
                    continue
                self._position = error.pos
                raise self._fault(error.msg.removesuffix(" at")) from None
            except UnicodeEncodeError:
                raise self._fault("half of a surrogate pair, such as a cut-off emoji,") from None
            except (ValueError, RecursionError) as error:
                raise self._fault(str(error)) from None
            self._position = end
            return value

    def _take(self, mark: str) -> bool:
        is_next = self._peek() == mark
        self._position += is_next
        return is_next

    def _peek(self) -> str:
        """The next character that is not space, or "" at the end."""
        while True:
            space = _SPACE.match(self._text, self._position)
            assert space
            self._position = space.end()
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def _is_near_end(self, position: int) -> bool:
        return position > len(self._text) - _LONGEST_WORD

    def _read_more(self) -> bool:
        size = max(_CHUNK_CHARS, len(self._text) - self._position)
        if size >= MAX_LINE_CHARS:
            raise too_long(self._place()[0])
        if not self._file or not (more := self._file.read(size)):
            return False
        self._line_number, self._column = self._place()
        self._text, self._position = self._text[self._position :] + more, 0
        return True

    def _place(self) -> tuple[int, int]:
        *lines, last = self._text[: self._position].split("\n")
        return self._line_number + len(lines), len(last) + (0 if lines else self._column)

    def _fault(self, problem: str) -> BadLine:
        line_number, column = self._place()
        return BadLine(line_number, f"{problem} at column {column + 1}. {_ADVICE}")
