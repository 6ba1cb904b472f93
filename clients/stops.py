"""The rule for stop strings, which the client and the local process must share with vLLM."""

from collections.abc import Iterable
from typing import NamedTuple


class Stop(NamedTuple):
    start: int
    end: int


def find_stop(text: str, stops: Iterable[str], num_old_chars: int) -> Stop | None:
    """The stop string that is completed first after the old characters. It may begin among them."""
    found = [
        Stop(start, start + len(stop))
        for stop in stops
        if stop in text and (start := text.find(stop, max(0, num_old_chars - len(stop) + 1))) >= 0
    ]
    return min(found, key=lambda stop: stop.end) if found else None
