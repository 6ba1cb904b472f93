"""Reads a response from its tokens, where the text that a server has sent will not do."""

from msgspec.structs import replace

from loomwork.clients.requests import REPLACEMENT, Sample
from loomwork.clients.tokenizer import RemoteTokenizer
from loomwork.orchestrator.prompts import RowPrompt
from loomwork.orchestrator.tree import Node

_MAX_CHAR_BYTES = 4


class Decoder:
    def __init__(self, tokenizer: RemoteTokenizer, prompt: RowPrompt) -> None:
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._num_prompt_chars: int | None = None

    async def cut(self, parent: Node, start: int, sample: Sample, after: str = "") -> Sample:
        """As if the server had run out of tokens: with the one that finishes `after`, or the last.

        `start` is the length of the parent's text.
        """
        token_ids = sample.token_ids
        text = await self.decode(parent, token_ids)
        end = text.index(after, start) + len(after)
        has_gone_past = sample.finish != "stop" or len(sample.text) != end - start
        if after and has_gone_past:
            token_ids = await self.trim(parent, token_ids, end)
            text = await self.decode(parent, token_ids)
        is_split = (await self._tokenizer.decode(token_ids[-1:])).endswith(REPLACEMENT)
        return replace(
            sample,
            text=text[start:],
            token_ids=token_ids,
            finish="length",
            ends_mid_character=is_split,
        )

    async def trim(self, parent: Node, token_ids: list[int], num_chars: int) -> list[int]:
        """The fewest of the tokens that make the response `num_chars` long."""
        low, high = 1, len(token_ids)
        while low < high:
            middle = (low + high) // 2
            if len(await self.decode(parent, token_ids[:middle])) >= num_chars:
                high = middle
            else:
                low = middle + 1
        return token_ids[:low]

    async def decode(self, parent: Node, token_ids: list[int]) -> str:
        """The whole response with these tokens added, less an unfinished last character."""
        decode = self._tokenizer.decode
        if self._num_prompt_chars is None:
            self._num_prompt_chars = len(await decode(self._prompt.token_ids))
        all_ids = [*self._prompt.token_ids, *parent.token_ids, *token_ids]
        # Byte fallback shows a whole run of characters as U+FFFD until the last one is finished.
        texts = [await decode(all_ids)]
        while texts[-1].endswith(REPLACEMENT) and len(texts) < min(_MAX_CHAR_BYTES, len(all_ids)):
            texts.append(await decode(all_ids[: -len(texts)]))
        longest = max((text.rstrip(REPLACEMENT) for text in texts), key=len)
        return self._prompt.response_start + longest[self._num_prompt_chars :]
