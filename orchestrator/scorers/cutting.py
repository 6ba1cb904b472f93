"""Cuts a prompt and a response until what is written from them fits a model's context."""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from loomwork.clients.errors import RowError
from loomwork.clients.requests import Message

_MIN_RESPONSE_CHARS = 16


@dataclass(frozen=True)
class Draft[T]:
    written: T
    num_tokens: int
    num_chars: int  # roughly: it only guides how much is cut at a time


async def cut_to_fit[T](
    write: Callable[[str, str], Awaitable[Draft[T]]], prompt: str, response: str, max_tokens: int
) -> tuple[T, bool]:
    """Cut the prompt and then the response, each from the left, and leave some of both."""
    min_prompt_chars, is_cut = max(1, max_tokens // 8), False
    while (draft := await write(prompt, response)).num_tokens > max_tokens:
        is_cut = True
        excess_tokens = draft.num_tokens - max_tokens + 1
        excess_chars = math.ceil(excess_tokens * draft.num_chars / draft.num_tokens)
        if len(prompt) > min_prompt_chars:
            prompt = prompt[min(excess_chars, len(prompt) - min_prompt_chars) :]
        elif len(response) > _MIN_RESPONSE_CHARS:
            response = response[min(excess_chars, len(response) - _MIN_RESPONSE_CHARS) :]
        else:
            raise RowError("the scorer's own text leaves no room in its model's context")
    return draft.written, is_cut


def last_turns(messages: Sequence[Message], num_chars: int) -> list[Message]:
    """The end of a conversation, with at most so many characters of content."""
    if num_chars >= sum(len(message["content"]) for message in messages):
        return list(messages)
    kept: list[Message] = []
    for message in reversed(messages):
        if num_chars > 0:
            kept.insert(0, message | {"content": message["content"][-num_chars:]})
        num_chars -= len(message["content"])
    while kept[0]["role"] == "assistant":  # many templates insist that the user begins
        del kept[0]
    return kept
