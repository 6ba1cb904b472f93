"""What is searched of a row, and what the list shows of it."""

import bisect
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from loomwork.orchestrator.records import Collaboration

_EXCERPT_CHARS = 160
_LEAD_CHARS = 18
_MAIN_COLUMNS = ("prompt", "messages")


class _Result(msgspec.Struct):
    text: str
    score: float | None


class Line(msgspec.Struct):
    """The part of a `RowRecord` that the list needs. The rest is skipped undecoded."""

    row: int
    input: Any
    status: str
    error: str | None
    results: list[_Result]
    collaboration: Collaboration | None = None

    @property
    def score(self) -> float | None:
        return self.results[0].score if self.results else None

    @property
    def outputs(self) -> list[str]:
        return [result.text for result in self.results] or [self.error or ""]

    def haystack(self) -> bytes:
        # 0xff is in no UTF-8, so a match cannot span two texts.
        return b"\xff".join(map(fold, [*_values(self.input), *self.outputs]))


decode_line = msgspec.json.Decoder(Line).decode


def fold(text: str) -> bytes:
    return text.casefold().encode(errors="replace")


def input_text(row: Any) -> str:
    return " · ".join(_values(row))


def excerpt(texts: Sequence[str], needle: str = "") -> tuple[str, str, str]:
    """What is before, in and after the first match, or with none the start of the first text."""
    needle = needle.casefold()
    for text in texts if needle else ():
        if (found := text.casefold().find(needle)) >= 0:
            start = _unfolded_length(text, found + 1) - 1
            end = _unfolded_length(text, found + len(needle))
            lead = text[:start] if start <= _LEAD_CHARS else f"…{text[start - _LEAD_CHARS : start]}"
            return lead, text[start:end], text[end : end + _EXCERPT_CHARS]
    return "", "", texts[0].lstrip()[:_EXCERPT_CHARS]


def _unfolded_length(text: str, folded_length: int) -> int:
    """Folding can lengthen a character, as it does ß."""
    return bisect.bisect_left(
        range(len(text)), folded_length, key=lambda n: len(text[:n].casefold())
    )


def _values(row: Any) -> Iterator[str]:
    """Of any JSON, with the prompt first. Keys and roles are left out, as every row has them."""
    stack = [row]
    while stack:
        value = stack.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict):
            names = sorted(value, key=lambda name: name not in _MAIN_COLUMNS)
            stack += [value[n] for n in reversed(names) if n != "role" or "content" not in value]
        elif isinstance(value, list):
            stack += reversed(value)
        else:
            yield msgspec.json.encode(value).decode()
