"""A model's tokenizer, reached through its server, so that a client needs no model files."""

import itertools
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from msgspec import json

from loomwork.clients.client import Tokenizing
from loomwork.clients.pool import ReplicaPool
from loomwork.clients.requests import NO_FRAMING, Framing, Message, Prompt
from loomwork.clients.tasks import gather
from loomwork.clients.tool_calls import for_server

# Marks a place where text is tokenized in two pieces. Plain letters survive every tokenizer.
_CUT = "QxLoomworkCutZq"
# The shapes of control tokens: <|im_end|>, </s>, <start_of_turn>, [INST].
_CONTROL_SHAPE = re.compile(r"<[^<>\s]{1,64}>|\[[A-Z_/]{2,32}\]")
_MAX_REMEMBERED_SHAPES = 10_000
_MAX_LETTERS_IN_EVERY_CASE = 4


class RemoteTokenizer:
    def __init__(self, pool: ReplicaPool[Tokenizing]) -> None:
        self._pool = pool
        self._is_control: dict[str, bool] = {}
        self._ending: list[int] | None = None
        self._new_line: list[int] | None = None

    async def escape(self, text: str) -> str:
        """Mark `text` so that `encode` and `as_prompt` keep any control token in it as text."""
        for shape in set(_CONTROL_SHAPE.findall(text)):
            if await self._is_control_token(shape):
                text = text.replace(shape, shape[0] + _CUT + shape[1:])
        return text

    async def escape_json(self, value: Any) -> Any:
        """Every text in it, keys too."""
        if isinstance(value, str):
            return await self.escape(value)
        if isinstance(value, dict):
            return {await self.escape(k): await self.escape_json(v) for k, v in value.items()}
        return (
            [await self.escape_json(each) for each in value] if isinstance(value, list) else value
        )

    async def escape_messages(self, messages: list[Message]) -> list[Message]:
        return [await self.escape_json(message) for message in messages]

    async def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        first, *rest = text.split(_CUT)
        token_ids = await self._tokenize(first, add_special_tokens)
        ending = await self._added_ending() if rest and add_special_tokens else []
        del token_ids[len(token_ids) - len(ending) :]
        for piece in rest:
            token_ids += await self.encode_continuation(piece)
        return token_ids + ending

    async def encode_continuation(self, text: str) -> list[int]:
        """Without the space that SentencePiece puts before a text of its own."""
        if self._new_line is None:
            self._new_line = await self._tokenize("\n")
        lead, token_ids = self._new_line, await self.encode("\n" + text)
        return token_ids[len(lead) :] if token_ids[: len(lead)] == lead else await self.encode(text)

    async def encode_chat(
        self, messages: list[Message], is_open: bool = True, framing: Framing = NO_FRAMING
    ) -> list[int]:
        sent = for_server(messages)
        token_ids = await self._call(lambda client: client.tokenize_chat(sent, is_open, framing))
        if _CUT.encode() in json.encode([sent, dict(framing)]):
            return await self.encode(await self.decode(token_ids))
        return token_ids

    async def as_prompt(self, text: str, add_special_tokens: bool) -> Prompt:
        """The text itself, which saves a round trip, unless it holds escaped control tokens."""
        return tuple(await self.encode(text, add_special_tokens)) if _CUT in text else text

    async def decode(self, token_ids: Sequence[int]) -> str:
        return await self._call(lambda client: client.detokenize(token_ids))

    async def count_within(self, token_ids: list[int], opening: list[int]) -> int:
        """How many of a text's tokens lie wholly in its opening, which is tokenized by itself."""
        pairs = zip(token_ids, opening, strict=False)
        count = shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
        if shared < len(opening):  # its end is split otherwise when more text follows
            end = await self.decode(opening[shared:])
            while count < len(token_ids):
                if not end.startswith(await self.decode(token_ids[shared : count + 1])):
                    break
                count += 1
        return count

    async def word_ids(self, word: str) -> set[int]:
        """The tokens that are the whole of `word`, in any case, with or without a leading space."""
        cases = {word, word.lower(), word.upper(), word.capitalize()}
        if len(word) <= _MAX_LETTERS_IN_EVERY_CASE:
            letters = ({letter.lower(), letter.upper()} for letter in word)
            cases.update(map("".join, itertools.product(*letters)))
        # Where a tokenizer puts a space before every text, the bare word occurs only after "\n".
        spellings = [lead + case for case in cases for lead in ("", " ", "\n")]
        encodings = await gather(self._tokenize(spelling) for spelling in spellings)
        last_ids = sorted({token_ids[-1] for token_ids in encodings if token_ids})
        texts = await gather(self.decode([token_id]) for token_id in last_ids)
        return {
            token_id
            for token_id, text in zip(last_ids, texts, strict=True)
            if text.removeprefix(" ").lower() == word.lower()
        }

    async def _added_ending(self) -> list[int]:
        """The special tokens that go after a text, such as T5's </s>."""
        if self._ending is None:
            bare, framed = await self._tokenize("a"), await self._tokenize("a", True)
            self._ending = framed[framed.index(bare[-1]) + 1 :]
        return self._ending

    async def _is_control_token(self, shape: str) -> bool:
        # Ordinary merges do not join brackets to letters, so such a token is an added one.
        known = self._is_control.get(shape)
        if known is None:
            token_ids = await self._tokenize(shape) if re.search("[A-Za-z]", shape) else []
            known = 0 < len(token_ids) <= 2 and (await self.decode(token_ids[-1:])).strip() == shape
            if len(self._is_control) >= _MAX_REMEMBERED_SHAPES:
                self._is_control.clear()
            self._is_control[shape] = known
        return known

    async def _tokenize(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return await self._call(lambda client: client.tokenize(text, add_special_tokens))

    async def _call[T](self, send: Callable[[Tokenizing], Awaitable[T]]) -> T:
        return await self._pool.call(
            send, canary=lambda client: client.tokenize("Hello", False), is_brief=True
        )
