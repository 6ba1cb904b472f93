"""Whether a response's final answer is the gold one. It runs in a scorer's worker process."""

import re
from collections.abc import Mapping
from decimal import Decimal
from functools import lru_cache
from typing import Any

from math_verify import parse, verify
from sympy import Float

_BOX_MARKS = re.compile(r"\\boxed\s*\{|\\.|[{}]", re.DOTALL)
_ANNOUNCED = re.compile(r"\banswer(?:\s+is\b|[\s*]*:)[\s:*]*(.+)", re.IGNORECASE)
_STYLED = re.compile(r"\\(?:text|math)[a-z]*\s*\{([^{}]*)\}")
_DELIMITERS = re.compile(r"\\?\$|\\[()\[\]]")
_SCIENTIFIC = re.compile(r"(?<![\w.])\d+(?:\.\d+)?[eE][+-]?\d{1,3}\b")
_GROUPED = re.compile(r"(?<![\w.,])\d{1,3}(?:[ \u00a0\u202f]\d{3})+\b")
_PLAIN = {
    0x2212: "-",
    **dict.fromkeys(map(ord, "€£¥₹"), ""),
    **{0xFF10 + n: str(n) for n in range(10)},
}
_CHOICE = re.compile(r"(?:[Oo]ption |[Cc]hoice )?\(?([A-J])(?:[).:]|$| because)")
_HAS_MATHS = re.compile(r"[\d\\^=*/<>∞π√]|\b\w\s*[-+]\s*\w\b")
_NAME_OR_DATE = re.compile(r"[A-Z][A-Za-z\d]|\d{4}-\d\d-\d\d|\d+:\d\d")
_LATEX = re.compile(r"\\[a-zA-Z]|[\^√]")
_WORD_OR_EQUALS = re.compile(r"(?<![\\\w{])[A-Za-z]{2,}\b|=")
_SMALL, _LARGE, _TOLERANCE = 1e-3, 1e12, 1e-4


def answer(prompt: str, response: str, row: Mapping[str, Any]) -> bool:
    solution = _standard(row["gold"].rpartition("####")[2])  # GSM8K's end so
    gold, response = [solution, *_boxes(solution)][-1], _standard(response)
    boxes = _boxes(response)
    given = boxes or _ANNOUNCED.findall(response)[-1:] or [response]
    wanted, texts = _bare(gold), list(map(_bare, given))
    if all(_spelling(text) == _spelling(wanted) for text in texts):
        return True
    if letter := re.fullmatch(r"\(?([A-J])\)?|\(([A-J])\) (.+)", wanted):
        chosen = {_letter(text) for text in texts}
        if chosen != {None} or not letter[3]:
            return chosen == {letter[1] or letter[2]}
        gold = wanted = letter[3]
    # Read as maths, a word is a product of its letters, and "Pairs" would equal "Paris".
    if not _HAS_MATHS.search(wanted) or _NAME_OR_DATE.match(wanted):
        return False
    found = parse(response if boxes else _marked(response, given[0]))
    may_be_decimal = re.fullmatch(r"-?\d+,\d{1,2}", wanted)  # or else it is two solutions
    readings = [gold, wanted.replace(",", ".")] if may_be_decimal else [gold]
    return any(_are_equal(_parse_gold(each), found) for each in readings)


def _standard(text: str) -> str:
    """With numbers as LaTeX reads them. To it, "1 250" is 251 and the e of 1e-05 is Euler's."""
    text = _GROUPED.sub(lambda found: "".join(found[0].split()), text.translate(_PLAIN)).strip()
    return _SCIENTIFIC.sub(lambda found: f"{Decimal(found[0]):f}", text)


def _boxes(text: str) -> list[str]:
    boxes, starts = [], list[int | None]()
    for mark in _BOX_MARKS.finditer(text):
        if mark[0] == "}" and starts and (start := starts.pop()) is not None:
            boxes.append(text[start : mark.start()])
        elif mark[0] == "{" or mark[0].startswith("\\boxed"):
            starts.append(None if mark[0] == "{" else mark.end())
    return boxes


def _bare(text: str) -> str:
    """Without what is wrapped round it, or the full stop after it."""
    text = _DELIMITERS.sub("", _STYLED.sub(r"\1", text)).replace("\\ ", " ")
    return text.lstrip(" *_`\"'").rstrip(" \n*_`\"'.")


def _spelling(text: str) -> list[str]:
    return re.findall(r"\w+|\S", text.casefold())


def _letter(text: str) -> str | None:
    """Several lines may go through the choices, and make none."""
    found = "\n" not in text and _CHOICE.match(text.replace("*", ""))
    return found[1] if found else None


def _marked(response: str, given: str) -> str:
    """Outside any delimiters, only the first number of 2\\sqrt{3} would be read."""
    line = given.rpartition("\n")[2]
    pieces = [piece for piece in map(_bare, _WORD_OR_EQUALS.split(line)) if piece]
    if pieces and _LATEX.search(pieces[-1]) and not _DELIMITERS.search(line):
        return f"\\boxed{{{pieces[-1].replace('√', '\\sqrt ')}}}"
    return response


@lru_cache(1024)
def _parse_gold(gold: str) -> Any:
    is_delimited = len(_DELIMITERS.findall(gold)) > 1
    return parse(gold if is_delimited else f"\\boxed{{{gold}}}")


def _are_equal(expected: Any, found: Any) -> bool:
    """Math-Verify rounds to six places, so a very small or large number is compared by ratio."""
    is_equal, pair = bool(verify(expected, found)), (*expected[:1], *found[:1])
    if len(pair) < 2 or not all(getattr(each, "is_number", False) for each in pair):
        return is_equal
    gold, given = pair
    if not (gold.is_finite and gold != 0):
        return is_equal and not (given.is_Float and given)
    size = abs(gold.evalf())
    if is_equal and size < _SMALL:
        return bool(abs((gold - given).evalf()) <= _TOLERANCE * size)
    if not is_equal and size > _LARGE and (gold.has(Float) or given.has(Float)):
        return bool(given.is_finite and abs((gold - given).evalf()) <= size / _LARGE)
    return is_equal
