"""Tells a reasoning model's thought from its answer. A thought can only open a response."""

from collections.abc import Sequence
from typing import NamedTuple

from loomwork.clients.stops import Stop, find_stop
from loomwork.orchestrator.tree import Finish

type Tags = Sequence[str]  # what opens a thought and what closes it, or nothing


class Thought(NamedTuple):
    """Places in a response."""

    start: int
    end: int
    answer_start: int  # after any space; the end of the response while the thought is open
    is_open: bool


def find_thought(text: str, tags: Tags) -> Thought | None:
    if not (tags and (bare := text.lstrip()).startswith(tags[0])):
        return None
    start = len(text) - len(bare) + len(tags[0])
    if (end := text.find(tags[1], start)) < 0:
        return Thought(start, len(text), len(text), True)
    return Thought(start, end, len(text) - len(text[end + len(tags[1]) :].lstrip()), False)


def is_thinking(text: str, tags: Tags) -> bool:
    return bool((thought := find_thought(text, tags)) and thought.is_open)


def with_opener(text: str, tags: Tags) -> str:
    """For a response to a prompt that is out of sight, and may have opened the thought."""
    is_headless = tags and tags[1] in text and tags[0] not in text
    return f"{tags[0]}\n{text}" if is_headless else text


def settled_finish(finish: Finish | None, text: str, tags: Tags) -> Finish | None:
    """A response that ends in its thought counts as cut off."""
    return "length" if finish and is_thinking(text, tags) else finish


def split_thought(text: str, tags: Tags) -> tuple[str | None, str]:
    """The thinking, if there is any, and the answer."""
    if not (thought := find_thought(text, tags)):
        return None, text
    return text[thought.start : thought.end].strip(), text[thought.answer_start :]


def latest_part(text: str, tags: Tags) -> str:
    """The answer, or while there is none the thought so far. Either is an end of `text`."""
    if not (thought := find_thought(text, tags)):
        return text
    return text[thought.start :].lstrip() if thought.is_open else text[thought.answer_start :]


def find_answer_stop(text: str, stops: list[str], num_old_chars: int, tags: Tags) -> Stop | None:
    """As `find_stop`, but only in the answer."""
    if not (stops and (thought := find_thought(text, tags))):
        return find_stop(text, stops, num_old_chars)
    start = thought.answer_start
    found = find_stop(text[start:], stops, max(0, num_old_chars - start))
    return found and Stop(start + found.start, start + found.end)
