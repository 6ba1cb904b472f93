"""Splits a response into the steps that a process reward model rates."""

import re
from typing import NamedTuple


class StepText(NamedTuple):
    text: str
    end: int  # in the response
    is_whole: bool


def split_steps(response: str, delimiter: str, start: int = 0) -> list[StepText]:
    """The steps from character `start` on, each with its delimiter. There is always one.

    What is blank makes no step: it goes with the step before it, or at the start, with the next.
    """
    ends: list[int] = []
    before = 0
    for end in (*(m.end() for m in re.finditer(re.escape(delimiter), response)), len(response)):
        if response[before:end].removesuffix(delimiter).strip():
            ends.append(end)
        elif ends:
            ends[-1] = end
        before = end
    ends = ends or [len(response)]
    return [
        StepText(response[max(begin, start) : end], end, begin >= start)
        for begin, end in zip([0, *ends], ends, strict=False)
        if end > start or end == len(response)
    ]
