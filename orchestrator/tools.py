"""A row's tools, and whether a response calls them rightly."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from loomwork.clients.tool_calls import OPENER, read_calls
from loomwork.orchestrator.schemas import to_schema

type Tool = dict[str, Any]


def to_tools(listed: Any) -> list[Tool]:
    """Each as OpenAI has it, or its function alone. Raises ValueError."""
    if isinstance(listed, list) and all(isinstance(each, dict) for each in listed):
        functions = [each.get("function", each) for each in listed]
        if all(isinstance(f, dict) and isinstance(f.get("name"), str) for f in functions):
            bare = ({key: f[key] for key in f if key != "type"} for f in functions)
            return [{"type": "function", "function": function} for function in bare]
    raise ValueError("must be a list of tools, each with a function's name")


def fault_in_calls(answer: str, tools: Sequence[Tool]) -> str | None:
    """Only calls in the one form that Loomwork reads are checked."""
    _, calls = read_calls(answer)
    if not calls and answer.partition(OPENER)[2].lstrip().startswith("{"):
        return "a call is malformed, or has text after it"
    parameters = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
    for function in (call["function"] for call in calls):
        if function["name"] not in parameters:
            return f"there is no tool {function['name'][:80]!r}"
        with suppress(ValueError):  # some datasets describe parameters in a way of their own
            schema = to_schema(parameters[function["name"]])
            if fault := schema.fault_in(msgspec.json.encode(function["arguments"]).decode()):
                return fault
    return None
