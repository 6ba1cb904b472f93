"""Writes a judge's prompts, and cuts what does not fit its context."""

import math
from collections.abc import Mapping, Sequence

from loomwork.clients.errors import RowError
from loomwork.clients.model import Model
from loomwork.clients.requests import Dialogue, Prompt
from loomwork.clients.tokenizer import ChatFrame
from loomwork.orchestrator.prompts import JUDGE_FIELDS, column_texts, escape_all
from loomwork.orchestrator.scorers import Case
from loomwork.orchestrator.settings.questions import QuestionsSettings
from loomwork.orchestrator.templates import Template

# Room for the answer, a BOS, and tokens that merge differently beside another question or text.
_SPARE_TOKENS = 8
_MIN_RESPONSE_CHARS = 16
# For counting without a tokenizer. English has about four, so most texts are overcounted.
_BYTES_PER_TOKEN = 3
_MAX_REMEMBERED_COUNTS = 4096


class JudgePrompts:
    def __init__(self, model: Model, settings: QuestionsSettings, frame: ChatFrame | None) -> None:
        """For settings with `chat` and `method` resolved. A chat API adds its own frame."""
        self.template = Template(settings.template)
        self._chat = settings.chat is True
        self._is_sampled = settings.method == "votes"
        self._before = frame.before if frame else ""
        self._after = (frame.after if frame else "") + settings.answer_suffix
        self._questions = settings.questions
        self._tokenizer = model.tokenizer
        self._max_tokens = model.context_tokens - _SPARE_TOKENS
        self._max_tokens -= settings.vote_tokens if self._is_sampled else 0
        self._counts: dict[int, int] = {}

    async def write(self, case: Case, response: str) -> tuple[list[Prompt], bool]:
        """A prompt for each question, and whether the prompt or the response had to be cut."""
        columns = column_texts(self.template, case.row, JUDGE_FIELDS)
        if columns:
            columns = await escape_all(self._tokenizer, columns)
        texts = await self._fill(columns, case.prompt, response)
        is_cut = False
        if not await self._surely_fits(texts, columns, case.prompt):
            texts, is_cut = await self._cut_to_fit(columns, case.prompt, response)
        tokenizer, add_bos = self._tokenizer, not self._chat  # a chat template writes its own
        if not tokenizer:
            return [Dialogue.asking(text) if self._chat else text for text in texts], is_cut
        if self._is_sampled:  # a sampled text always gets a BOS
            return [tuple(await tokenizer.encode(text, add_bos)) for text in texts], is_cut
        return [await tokenizer.as_prompt(text, add_bos) for text in texts], is_cut

    async def _fill(self, columns: Mapping[str, str], prompt: str, response: str) -> list[str]:
        if self._tokenizer:
            prompt = await self._tokenizer.escape(prompt)
            response = await self._tokenizer.escape(response)
        values = {**columns, "prompt": prompt, "response": response}
        return [
            self._before + self.template.fill(values | {"question": question}) + self._after
            for question in self._questions
        ]

    async def _surely_fits(
        self, texts: Sequence[str], columns: Mapping[str, str], prompt: str
    ) -> bool:
        """A token is at least a byte, so most prompts need no counting, or only once for a row."""
        num_bytes = _max_bytes(texts)
        if num_bytes <= self._max_tokens:
            return True
        bare = await self._fill(columns, prompt, "")
        key = hash(bare[0])
        if (count := self._counts.get(key)) is None:
            if len(self._counts) >= _MAX_REMEMBERED_COUNTS:
                self._counts.clear()
            count = self._counts[key] = await self._max_count(bare)
        return count + num_bytes - _max_bytes(bare) <= self._max_tokens

    async def _cut_to_fit(
        self, columns: Mapping[str, str], prompt: str, response: str
    ) -> tuple[list[str], bool]:
        """Cut the prompt and then the response, each from the left, and leave some of both."""
        min_prompt_chars = self._max_tokens // 8 if "prompt" in self.template.names else len(prompt)
        is_cut = False
        while True:
            texts = await self._fill(columns, prompt, response)
            count = await self._max_count(texts)
            if count <= self._max_tokens:
                return texts, is_cut
            is_cut = True
            excess_chars = math.ceil((count - self._max_tokens + 1) * len(texts[0]) / count)
            if len(prompt) > min_prompt_chars:
                prompt = prompt[min(excess_chars, len(prompt) - min_prompt_chars) :]
            elif len(response) > _MIN_RESPONSE_CHARS:
                response = response[min(excess_chars, len(response) - _MIN_RESPONSE_CHARS) :]
            else:
                raise RowError("the judge's template and question leave no room in its context")

    async def _max_count(self, texts: Sequence[str]) -> int:
        if not self._tokenizer:
            return math.ceil(_max_bytes(texts) / _BYTES_PER_TOKEN)
        return max([len(await self._tokenizer.encode(text)) for text in texts])


def _max_bytes(texts: Sequence[str]) -> int:
    return max(len(text.encode()) for text in texts)
