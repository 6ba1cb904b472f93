"""A request's messages, tools and variables, in the form that vLLM gives to a chat template."""

import inspect
from typing import Any

import msgspec

from loomwork.clients.chat_wire import Tool, ToolCall, Turn
from loomwork.clients.errors import RequestRejected
from loomwork.clients.requests import Message

# Besides the parameters of `apply_chat_template`, transformers sets these itself.
_RESERVED = {"self", "messages", "conversations"}


def render(
    messages: list[Message],
    tokenizer: Any,
    add_generation_prompt: bool,
    tools: list[dict[str, Any]] | None,
    variables: dict[str, Any] | None,
) -> str:
    if not tokenizer.chat_template:
        raise RequestRejected("this model has no chat template")
    conversation = [_to_message(turn) for turn in _checked("messages", messages, list[Turn])]
    arguments = _checked_variables(variables or {}, tokenizer)
    if tools is not None:
        arguments["tools"] = msgspec.to_builtins(_checked("tools", tools, list[Tool]))
    try:
        template = tokenizer.get_chat_template(None, arguments.get("tools"))
        if not any(name in template for name in ('"developer"', "'developer'")):
            conversation = _without_developer(conversation)
        return str(
            tokenizer.apply_chat_template(
                conversation,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                **arguments,
            )
        )
    except Exception as error:  # a template is the model's own program, and raises what it likes
        raise RequestRejected(f"the model does not accept these messages: {error}") from error


def _checked[T](name: str, value: object, shape: type[T]) -> T:
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        raise RequestRejected(str(error).replace("`$", f"`$.{name}")) from error


def _checked_variables(variables: dict[str, Any], tokenizer: Any) -> dict[str, Any]:
    """They are data for the model's template, and never say which template runs, or how."""
    parameters = inspect.signature(tokenizer.apply_chat_template).parameters.keys()
    if clashes := variables.keys() & (parameters - {"documents"} | _RESERVED):
        raise RequestRejected(f"chat_template_kwargs cannot set {', '.join(sorted(clashes))}")
    # To vLLM, both of these values mean that a variable is not set.
    return {name: value for name, value in variables.items() if value not in (None, "auto")}


def _to_message(turn: Turn) -> Message:
    content = turn.content or ""
    if not isinstance(content, str):
        content = "\n".join(part.text for part in content if part.text)
    message: Message = {"role": turn.role, "content": content}
    if turn.role == "assistant":
        if turn.tool_calls:
            message["tool_calls"] = [_to_call(call) for call in turn.tool_calls]
        if turn.reasoning is not None:
            message["reasoning"] = message["reasoning_content"] = turn.reasoning
    if turn.role == "tool" and turn.tool_call_id is not None:
        message["tool_call_id"] = turn.tool_call_id
    if turn.name is not None:
        message["name"] = turn.name
    return message


def _to_call(call: ToolCall) -> dict[str, Any]:
    """Templates want the arguments as an object. A model's garbled ones must not end its chat."""
    try:
        arguments = msgspec.json.decode(call.function.arguments, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        arguments = {}
    function = {"arguments": arguments, "name": call.function.name}
    return {"id": call.id, "function": function, "type": call.type}


def _without_developer(conversation: list[Message]) -> list[Message]:
    """It is OpenAI's newer name for the system role, which many templates allow only first."""
    if all(message["role"] != "developer" for message in conversation):
        return conversation
    system = [each for each in conversation if each["role"] in ("system", "developer")]
    others = [each for each in conversation if each["role"] not in ("system", "developer")]
    content = "\n\n".join(each["content"] for each in system if each["content"])
    return [{"role": "system", "content": content}, *others]
