"""From an input row to what the generator continues and the judges see."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from loomwork.clients.errors import RowError
from loomwork.clients.requests import Dialogue, Message, estimate_tokens
from loomwork.clients.tokenizer import RemoteTokenizer
from loomwork.orchestrator.job import DEFAULT_TEMPLATE, PromptSettings
from loomwork.orchestrator.templates import Template

_SYSTEM_COLUMN = Template("{system}")


@dataclass(frozen=True)
class RowPrompt:
    text: str  # what a judge sees: a conversation is a role-labelled transcript
    response_start: str
    token_ids: tuple[int, ...]  # with the start of the response
    untokenized: str | Dialogue | None = None  # in their place, and without that start
    messages: Sequence[Message] = ()  # unescaped, if a chat template is in use

    @property
    def num_tokens(self) -> int:
        return (
            len(self.token_ids) if self.untokenized is None else estimate_tokens(self.untokenized)
        )


class PromptBuilder:
    def __init__(
        self, settings: PromptSettings, tokenizer: RemoteTokenizer | None, chat: bool
    ) -> None:
        self._template = Template(settings.template)
        self._system = Template(settings.system or "")
        self._uses_system_column = settings.uses_system_column
        self._response_start = Template(settings.response_start)
        self._tokenizer = tokenizer
        self.chat = chat

    def read(self, row: Any) -> tuple[str, list[Message]]:
        """The prompt as a judge sees it, and its messages if a chat template is in use."""
        if not isinstance(row, Mapping):
            raise RowError(f'a row must be an object such as {{"prompt": "..."}}, not {_kind(row)}')
        system = _filled(self._system_of(row), row)
        if turns := _conversation(self._template, row):
            if not self.chat:
                raise RowError("the row is a conversation, but no chat template is in use")
            text = transcript(turns)
        else:
            text = _filled(self._template, row)
            if not text.strip():
                raise RowError("the prompt is empty")
            turns = [{"role": "user", "content": text}]
        if not system or turns[0] == {"role": "system", "content": system}:
            return text, turns if self.chat else []
        if turns[0]["role"] == "system":
            other = "another in its system column" if self._uses_system_column else "so has the job"
            raise RowError(f"the row has a system message, and {other}")
        if not self.chat:
            raise RowError(
                "the row has a system prompt, but no chat template is in use. "
                "To leave that column out, add --set input.system="
            )
        return text, [{"role": "system", "content": system}, *turns]

    async def build(self, row: Any) -> RowPrompt:
        text, messages = self.read(row)
        start, tokenizer = _filled(self._response_start, row), self._tokenizer
        if not tokenizer:
            return RowPrompt(text, start, (), Dialogue.of(messages) if messages else text, messages)
        escaped_start = await self._escaped(self._response_start, row)
        if not self.chat:
            escaped = await self._escaped(self._template, row) + escaped_start
            return RowPrompt(text, start, tuple(await tokenizer.encode(escaped, True)))
        if conversation := _conversation(self._template, row):
            turns = await tokenizer.escape_messages(conversation)
        else:
            turns = [{"role": "user", "content": await self._escaped(self._template, row)}]
        if len(messages) > len(turns):
            system = await self._escaped(self._system_of(row), row)
            turns.insert(0, {"role": "system", "content": system})
        token_ids = await tokenizer.encode_chat(turns)
        if start:
            token_ids += await tokenizer.encode_continuation(escaped_start)
        return RowPrompt(text, start, tuple(token_ids), None, messages)

    def _system_of(self, row: Mapping[str, Any]) -> Template:
        has_own = self._uses_system_column and row.get("system") is not None
        return _SYSTEM_COLUMN if has_own else self._system

    async def _escaped(self, template: Template, row: Mapping[str, Any]) -> str:
        """As the tokenizer must read it: only the template can hold control tokens."""
        return template.fill(await escape_all(self._tokenizer, column_texts(template, row)))


def transcript(messages: Iterable[Message]) -> str:
    return "\n\n".join(f"{each['role'].capitalize()}: {each['content']}" for each in messages)


def _filled(template: Template, row: Mapping[str, Any]) -> str:
    return template.fill(column_texts(template, row)) if template.fields else template.source


async def escape_all(tokenizer: RemoteTokenizer | None, texts: dict[str, str]) -> dict[str, str]:
    """Without a tokenizer, control tokens are the server's business."""
    if not tokenizer:
        return texts
    return {name: await tokenizer.escape(text) for name, text in texts.items()}


def column_texts(
    template: Template, row: Mapping[str, Any], reserved: frozenset[str] = frozenset()
) -> dict[str, str]:
    """The text of each column that the template uses, other than the `reserved` names."""
    if missing := template.names - reserved - row.keys():
        raise RowError(no_column(min(missing), row))
    texts = {}
    for name in (template.fields - reserved) & row.keys():
        value = row[name]
        if not isinstance(value, str | int | float) or _is_nan(value):
            raise RowError(f"the column {name!r} holds {_kind(value)}, not text")
        texts[name] = value if isinstance(value, str) else json.dumps(value)
    return texts


def _conversation(template: Template, row: Mapping[str, Any]) -> list[Message] | None:
    """The row's messages, if the template is just one column and that holds a list."""
    name = template.source[1:-1]
    if template.source != f"{{{name}}}":
        return None
    listed = _parsed(row.get("messages"))
    if template.source == DEFAULT_TEMPLATE and _prefers(listed, row.get("prompt")):
        name = "messages"
    elif name != "messages" and not isinstance(row.get(name), list):
        return None
    messages = listed if name == "messages" else row[name]
    if not (messages and isinstance(messages, list) and all(map(_is_message, messages))):
        raise RowError(f"the column {name!r} must be a list of messages with role and content text")
    if messages[-1]["role"] == "assistant":
        raise RowError(
            f"the column {name!r} ends with the assistant, so there is nothing to answer"
        )
    return [{"role": message["role"], "content": message["content"]} for message in messages]


def _parsed(cell: Any) -> Any:
    """A table can hold a conversation only as JSON text."""
    if not isinstance(cell, str):
        return cell
    try:
        return msgspec.json.decode(cell) if cell.strip() else None
    except (ValueError, RecursionError):
        return cell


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
    return isinstance(value, Mapping) and all(
        isinstance(value.get(key), str) for key in ("role", "content")
    )


def no_column(name: str, columns: Iterable[str]) -> str:
    return f"no column {name!r}; the columns are {', '.join(map(repr, columns)) or 'none'}"


def _kind(value: Any) -> str:
    if value is None or _is_nan(value):
        return "null"
    return f"a value of type {type(value).__name__}"


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)
