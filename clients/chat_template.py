"""Finds what a model's chat template does, by having its server apply it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from loomwork.clients.errors import JobError, RequestRejected
from loomwork.clients.requests import NO_FRAMING, Framing, Message
from loomwork.clients.tokenizer import RemoteTokenizer
from loomwork.clients.tool_calls import to_call

type ToolPart = Literal["tools", "tool_calls"]

_MARK = "QxLoomworkContentZq"  # plain letters survive every tokenizer
_HELLO: Message = {"role": "user", "content": "Hello"}
_MAX_REMEMBERED_ENDINGS = 4096


@dataclass(frozen=True)
class ChatFrame:
    """What a chat template puts round one user message, up to the start of the reply."""

    before: str
    after: str


class ChatTemplate:
    def __init__(self, tokenizer: RemoteTokenizer) -> None:
        self._tokenizer = tokenizer
        self._shows: dict[ToolPart, bool] = {}
        self._endings: dict[tuple[int, ...], str] = {}

    async def frame(self, framing: Framing = NO_FRAMING) -> ChatFrame | None:
        """None if the model has no chat template."""
        try:
            text = await self._render([{"role": "user", "content": _MARK}], framing)
        except RequestRejected as error:
            if framing:
                raise JobError(f"the chat template refuses the job's settings: {error}") from None
            if "chat template" in str(error):
                return None
            raise
        before, found, after = text.partition(_MARK)
        if not found:
            raise JobError("the model's chat template drops the user's message; set chat = false")
        return ChatFrame(before, after)

    async def shows(self, part: ToolPart) -> bool:
        """Many templates leave these out without a word. One that refuses them says so itself."""
        if part not in self._shows:
            messages, framing = _trial(part)
            try:
                self._shows[part] = _MARK in await self._render(messages, framing)
            except RequestRejected:
                self._shows[part] = True
        return self._shows[part]

    async def opening(self, token_ids: Sequence[int], tag: str) -> str:
        """`tag` and the space after it, if a prompt ends so. Endings are remembered."""
        count, text = 1, ""
        while tag.endswith(bare := text.rstrip()) and bare != tag and count < 2 * len(token_ids):
            if (ending := tuple(token_ids[-count:])) not in self._endings:
                decoded = await self._tokenizer.decode(ending)
                if len(self._endings) >= _MAX_REMEMBERED_ENDINGS:
                    self._endings.clear()
                self._endings[ending] = decoded
            count, text = 2 * count, self._endings[ending]
        return text[text.rindex(tag) :] if bare.endswith(tag) else ""

    async def _render(self, messages: list[Message], framing: Framing) -> str:
        return await self._tokenizer.decode(
            await self._tokenizer.encode_chat(messages, framing=framing)
        )


def _trial(part: ToolPart) -> tuple[list[Message], Framing]:
    """A conversation that has the mark only in that part."""
    parameters = {"type": "object", "properties": {}}
    function = {"name": _MARK, "description": "A tool.", "parameters": parameters}
    if part == "tools":
        return [_HELLO], {"tools": [{"type": "function", "function": function}]}
    calling = {"role": "assistant", "content": "", "tool_calls": [to_call({"name": _MARK})]}
    return [_HELLO, calling, {"role": "tool", "content": "Done"}], NO_FRAMING
