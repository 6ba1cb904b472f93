"""Whether a response's final answer is the gold one. It runs in a scorer's worker process."""

import re
from collections.abc import Mapping
from decimal import Decimal
from functools import lru_cache
from typing import Any

from math_verify import parse, verify

_BOXED = re.compile(r"\\boxed\s*\{((?:[^{}]|\{[^{}]*\})*)\}")
_ANNOUNCED = re.compile(r"\banswer(?:\s+is\b|\W*:)[\s:*]*(.+)", re.IGNORECASE)
_MARKUP = re.compile(r"\\(?:text|math)[a-z]*")
_MATHS = re.compile(r"[\d\\^=+*/<>∞π√]|\b\w\s*-\s*\w\b")
_DELIMITED = re.compile(r"\$.+\$|\\\[|\\\(", re.DOTALL)
_SCIENTIFIC = re.compile(r"[+-]?\d+(\.\d+)?[eE][+-]?\d{1,3}")


def answer(prompt: str, response: str, row: Mapping[str, Any]) -> bool:
    gold = row["gold"].rpartition("####")[2].strip()  # GSM8K's solutions end so
    boxes = _BOXED.findall(gold)
    # Read as maths, a word is a product of its letters, and "Pairs" would equal "Paris".
    if not _MATHS.search(_MARKUP.sub("", bare := boxes[-1] if boxes else gold)) and _words(bare):
        found = _BOXED.findall(response) or _ANNOUNCED.findall(response) or [response]
        return _words(found[-1]) == _words(bare)
    if not (expected := _parse_gold(gold)):
        raise ValueError(f"the gold answer {gold!r} cannot be read")
    return bool(verify(expected, parse(response)))


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", _MARKUP.sub("", text).casefold())


@lru_cache(1024)
def _parse_gold(gold: str) -> list[Any]:
    if _SCIENTIFIC.fullmatch(gold):  # as JSON writes a small float. In LaTeX, e is Euler's number.
        gold = f"{Decimal(gold):f}"
    is_marked = "\\boxed" in gold or _DELIMITED.search(gold)
    expected: list[Any] = parse(gold if is_marked else f"\\boxed{{{gold}}}")
    return expected
