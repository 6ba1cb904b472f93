"""From an input row to what the generator continues and the judges see."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from loomwork.clients.errors import RowError
from loomwork.clients.requests import Dialogue, Message, estimate_tokens
from loomwork.clients.tokenizer import RemoteTokenizer
from loomwork.orchestrator.job import PromptSettings
from loomwork.orchestrator.templates import Template

DEFAULT_TEMPLATE = PromptSettings().template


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
        self._system = Template(settings.system)
        self._response_start = Template(settings.response_start)
        self._tokenizer = tokenizer
        self.chat = chat

    async def build(self, row: Any) -> RowPrompt:
        if not isinstance(row, Mapping):
            raise RowError(f'a row must be an object such as {{"prompt": "..."}}, not {_kind(row)}')
        start, escaped_start = await self._fill(self._response_start, row)
        system, escaped_system = await self._system_turns(row)
        if conversation := _conversation(self._template, row):
            if system and conversation[0]["role"] == "system":
                raise RowError("the row has a system message, and so has the job")
            if not self.chat:
                raise RowError("the row is a conversation, but no chat template is in use")
            text = "\n\n".join(f"{m['role'].capitalize()}: {m['content']}" for m in conversation)
            turns, conversation = conversation, system + conversation
            if not self._tokenizer:
                return RowPrompt(text, start, (), Dialogue.of(conversation), conversation)
            messages = await self._tokenizer.escape_messages(turns)
        else:
            text, escaped = await self._fill(self._template, row)
            if not text.strip():
                raise RowError("the prompt is empty")
            conversation = [*system, {"role": "user", "content": text}] if self.chat else []
            if not self._tokenizer:
                untokenized = Dialogue.of(conversation) if self.chat else text
                return RowPrompt(text, start, (), untokenized, conversation)
            if not self.chat:
                token_ids = await self._tokenizer.encode(escaped + escaped_start, True)
                return RowPrompt(text, start, tuple(token_ids))
            messages = [{"role": "user", "content": escaped}]
        token_ids = await self._tokenizer.encode_chat(escaped_system + messages)
        if start:
            token_ids += await self._tokenizer.encode_continuation(escaped_start)
        return RowPrompt(text, start, tuple(token_ids), None, conversation)

    async def _system_turns(self, row: Mapping[str, Any]) -> list[list[Message]]:
        """Both forms of `_fill`, each as one turn or none."""
        texts = await self._fill(self._system, row)
        return [[{"role": "system", "content": text}] if text else [] for text in texts]

    async def _fill(self, template: Template, row: Mapping[str, Any]) -> tuple[str, str]:
        """As people read it, and as the tokenizer must: only the template can hold controls."""
        values = column_texts(template, row)
        return template.fill(values), template.fill(await escape_all(self._tokenizer, values))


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
    if template.source == DEFAULT_TEMPLATE and _prefers_messages(row):
        name = "messages"
    elif not isinstance(row.get(name), list):
        return None
    messages = row[name]
    if not (messages and isinstance(messages, list) and all(map(_is_message, messages))):
        raise RowError(f"the column {name!r} must be a list of messages with role and content text")
    if messages[-1]["role"] == "assistant":
        raise RowError(
            f"the column {name!r} ends with the assistant, so there is nothing to answer"
        )
    return [{"role": message["role"], "content": message["content"]} for message in messages]


def _prefers_messages(row: Mapping[str, Any]) -> bool:
    """Chat datasets often have a prompt, and beside it a conversation that has been answered."""
    match row.get("messages"):
        case None:
            return False
        case [*_, {"role": "assistant"}]:
            return row.get("prompt") is None
    return True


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
