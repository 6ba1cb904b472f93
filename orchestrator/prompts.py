"""From an input row to what the generator continues and the judges see."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from loomwork.clients.errors import RowError
from loomwork.clients.model import Model
from loomwork.clients.requests import Dialogue, Framing, Message, estimate_tokens
from loomwork.clients.tokenizer import RemoteTokenizer
from loomwork.orchestrator.cells import hint_for, json_in
from loomwork.orchestrator.job import PromptSettings
from loomwork.orchestrator.messages import conversation_in, transcript
from loomwork.orchestrator.templates import Template
from loomwork.orchestrator.thinking import Tags, is_thinking
from loomwork.orchestrator.tools import Tool, to_tools

_SYSTEM_COLUMN = Template("{system}")
_WITHOUT_TOOLS = "To leave them out, add --set 'input.tools=[]'"


@dataclass(frozen=True)
class RowPrompt:
    text: str  # what a judge sees: a conversation is a role-labelled transcript
    response_start: str
    token_ids: tuple[int, ...]  # with the start of the response
    untokenized: str | Dialogue | None = None  # in their place, and without that start
    messages: Sequence[Message] = ()  # unescaped, if a chat template is in use
    tools: Sequence[Tool] = ()  # likewise

    @property
    def num_tokens(self) -> int:
        return (
            len(self.token_ids) if self.untokenized is None else estimate_tokens(self.untokenized)
        )


class PromptBuilder:
    def __init__(
        self, settings: PromptSettings, model: Model | None, chat: bool, tags: Tags = ()
    ) -> None:
        self._tools_column = settings.tools_column
        self._tools: object = None if self._tools_column else settings.tools
        self._framing = settings.framing
        self._template = Template(settings.template)
        self._system = Template(settings.system or "")
        self._uses_system_column = settings.uses_system_column
        self._response_start = Template(settings.response_start)
        self._tokenizer = model.tokenizer if model else None
        self._chat_template = model.template if model else None
        self._tags = tags
        self.chat = chat

    def read(self, row: Any) -> tuple[str, list[Message]]:
        """The prompt as a judge sees it, and its messages if a chat template is in use."""
        if not isinstance(row, Mapping):
            raise RowError(f'a row must be an object such as {{"prompt": "..."}}, not {_kind(row)}')
        system = _filled(self._system_of(row), row)
        if turns := conversation_in(self._template, row):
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

    def framing(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """What the chat template gets besides the row's messages."""
        tools, column = self._tools, self._tools_column
        if column and row.get(column) is not None:
            try:
                tools = to_tools(json_in(row[column]) or [])
            except ValueError as error:
                fault = f"the column {column!r} {error}{hint_for(row[column])}"
                raise RowError(f"{fault}. {_WITHOUT_TOOLS}") from None
        if tools and not self.chat:
            raise RowError(f"the row has tools, but no chat template is in use. {_WITHOUT_TOOLS}")
        return ({"tools": tools} if tools else {}) | self._framing

    async def build(self, row: Any) -> RowPrompt:
        text, messages = self.read(row)
        framing = self.framing(row)
        tools = framing.get("tools", ())
        start, tokenizer = _filled(self._response_start, row), self._tokenizer
        if not tokenizer:
            sent = Dialogue.of(messages, framing) if messages else text
            return RowPrompt(text, start, (), sent, messages, tools)
        escaped_start = await self._escaped(self._response_start, row)
        if not self.chat:
            escaped = await self._escaped(self._template, row) + escaped_start
            return RowPrompt(text, start, tuple(await tokenizer.encode(escaped, True)))
        if conversation := conversation_in(self._template, row):
            turns = await tokenizer.escape_messages(conversation)
        else:
            turns = [{"role": "user", "content": await self._escaped(self._template, row)}]
        if len(messages) > len(turns):
            system = await self._escaped(self._system_of(row), row)
            turns.insert(0, {"role": "system", "content": system})
        await self._check_shown(messages, framing)
        if "tools" in framing and self._tools_column:
            framing["tools"] = await tokenizer.escape_json(tools)
        token_ids = await tokenizer.encode_chat(turns, framing=framing)
        # A thought that the template has opened is the response's, so that its text shows it.
        assert self._chat_template
        opening = await self._chat_template.opening(token_ids, self._tags[0]) if self._tags else ""
        if opening and is_thinking(start, self._tags):
            raise RowError("the chat template opens the thought, so leave it out of response_start")
        if start:
            token_ids += await tokenizer.encode_continuation(escaped_start)
        return RowPrompt(text, opening + start, tuple(token_ids), None, messages, tools)

    async def _check_shown(self, messages: list[Message], framing: Framing) -> None:
        assert self._chat_template
        if "tools" in framing and not await self._chat_template.shows("tools"):
            raise RowError(f"the model's chat template ignores tools. {_WITHOUT_TOOLS}")
        has_calls = any("tool_calls" in message for message in messages)
        if has_calls and not await self._chat_template.shows("tool_calls"):
            raise RowError(
                "the model's chat template ignores tool_calls, so it would not see the calls in "
                "this conversation. Write them in each message's content, as the model would"
            )

    def _system_of(self, row: Mapping[str, Any]) -> Template:
        has_own = self._uses_system_column and row.get("system") is not None
        return _SYSTEM_COLUMN if has_own else self._system

    async def _escaped(self, template: Template, row: Mapping[str, Any]) -> str:
        """As the tokenizer must read it: only the template can hold control tokens."""
        return template.fill(await escape_all(self._tokenizer, column_texts(template, row)))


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


def no_column(name: str, columns: Iterable[str]) -> str:
    return f"no column {name!r}; the columns are {', '.join(map(repr, columns)) or 'none'}"


def _kind(value: Any) -> str:
    if value is None or _is_nan(value):
        return "null"
    return f"a value of type {type(value).__name__}"


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)
