"""A row's conversation and tools, in the form that chat templates and trainers take."""

from collections.abc import Iterable, Mapping
from typing import Any

from loomwork.clients.errors import RowError
from loomwork.clients.requests import Message
from loomwork.clients.tool_calls import to_call, write_calls
from loomwork.orchestrator.cells import hint_for, json_in, parsed
from loomwork.orchestrator.templates import DEFAULT_TEMPLATE, Template

_LABELS = ("name", "tool_call_id")


def conversation_in(template: Template, row: Mapping[str, Any]) -> list[Message] | None:
    """The row's messages, if the template is just one column and that holds a list."""
    name = template.source[1:-1]
    if template.source != f"{{{name}}}":
        return None
    listed = parsed(row.get("messages"))
    if template.source == DEFAULT_TEMPLATE and _prefers(listed, row.get("prompt")):
        name = "messages"
    elif name != "messages" and not isinstance(row.get(name), list):
        return None
    messages = listed if name == "messages" else parsed(row[name])
    if not (messages and isinstance(messages, list) and all(map(_is_message, messages))):
        fault = "must be a list of messages with role and content text"
        raise RowError(f"the column {name!r} {fault}{hint_for(messages)}")
    if messages[-1]["role"] == "assistant":
        raise RowError(
            f"the column {name!r} ends with the assistant, so there is nothing to answer"
        )
    try:
        return list(map(_to_message, messages))
    except ValueError as error:
        raise RowError(f"in the column {name!r}, {error}") from None


def transcript(messages: Iterable[Message]) -> str:
    return "\n\n".join(
        f"{each['role'].capitalize()}: {write_calls(each['content'], each.get('tool_calls', ()))}"
        for each in messages
    )


def _prefers(messages: Any, prompt: Any) -> bool:
    """Chat datasets often have a prompt, and beside it a conversation that has been answered."""
    match messages:
        case None:
            return False
        case [*_, {"role": "assistant"}]:
            return prompt in (None, "")
        case [_, *_] | {"role": _}:
            return True
        case str() if messages.lstrip().startswith("[{"):  # a conversation that is not JSON
            return True
    return prompt in (None, "")  # a column that only has the name, such as a count


def _is_message(value: Any) -> bool:
    if not (isinstance(value, Mapping) and isinstance(value.get("role"), str)):
        return False
    content = value.get("content")
    return isinstance(content, str) or (content is None and bool(value.get("tool_calls")))


def _to_message(given: Mapping[str, Any]) -> Message:
    message: Message = {"role": given["role"], "content": given.get("content") or ""}
    if calls := json_in(given.get("tool_calls")):
        if not isinstance(calls, list):
            raise ValueError("tool_calls must be a list")
        message["tool_calls"] = list(map(to_call, calls))
    if given["role"] == "tool":
        message |= {key: str(given[key]) for key in _LABELS if given.get(key) is not None}
    return message
