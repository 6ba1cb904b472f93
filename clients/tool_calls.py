"""Tool calls, in the three forms that they take.

Loomwork holds them as chat templates and trainers want them, with `arguments` as an object. Servers
want OpenAI's form. In a response they are text, in the form of Hermes, Qwen and SmolLM.
"""

import json
import re
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec

type ToolCall = dict[str, Any]

OPENER, _CLOSER = "<tool_call>", "</tool_call>"
_LABELS = {"id", "type", "name"}
_BETWEEN = re.compile(rf"{_CLOSER}\s*{OPENER}")


def to_call(given: Any) -> ToolCall:
    """From OpenAI's form or a bare name and arguments. Raises ValueError."""
    function = (given.get("function") or given) if isinstance(given, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError("a tool call needs a function's name")
    if not function.keys() & {"arguments", "parameters"} and function.keys() - _LABELS:
        raise ValueError("a tool call has its arguments under another name")
    arguments = function.get("arguments") or function.get("parameters") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = msgspec.json.decode(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("a tool call's arguments must be an object, or its JSON")
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return call if given.get("id") is None else {"id": str(given["id"])} | call


def for_server(messages: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Missing ids are made up, of the nine letters and digits that some templates insist on."""
    sent, num_calls, unanswered = [], 0, deque[str]()
    for message in messages:
        if "tool_calls" in message:
            calls = []
            for call in message["tool_calls"]:
                num_calls += 1
                arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
                function = call["function"] | {"arguments": arguments}
                calls.append({"id": f"call{num_calls:05}"} | call | {"function": function})
            message, unanswered = message | {"tool_calls": calls}, deque(c["id"] for c in calls)
        elif message["role"] == "tool" and unanswered:
            message = {"tool_call_id": unanswered.popleft()} | message
        sent.append(message)
    return sent


def write_calls(content: str, calls: Iterable[ToolCall]) -> str:
    texts = (json.dumps(call["function"], ensure_ascii=False) for call in calls)
    return "\n".join(filter(None, [content, *(f"{OPENER}\n{text}\n{_CLOSER}" for text in texts)]))


def read_calls(text: str) -> tuple[str, list[ToolCall]]:
    """The content, and the calls that end it. If one is malformed, it is all content."""
    content, _, rest = text.rstrip().partition(OPENER)
    if not rest.endswith(_CLOSER):
        return text, []
    try:
        listed = _BETWEEN.split(rest.removesuffix(_CLOSER))
        return content.rstrip(), [to_call(msgspec.json.decode(each)) for each in listed]
    except (ValueError, RecursionError):
        return text, []
