"""Writes a judge's prompts, and cuts what does not fit its context."""

import math
from collections.abc import Mapping, Sequence

from loomwork.clients.chat_template import ChatFrame
from loomwork.clients.model import Model
from loomwork.clients.requests import Dialogue, Prompt
from loomwork.orchestrator.prompts import column_texts, escape_all
from loomwork.orchestrator.scorers import Case
from loomwork.orchestrator.scorers.cutting import Draft, cut_to_fit
from loomwork.orchestrator.settings.questions import JudgeSettings

# Room for the answer, a BOS, and tokens that merge differently beside another question or text.
_SPARE_TOKENS = 8
# For counting without a tokenizer. English has about four, so most texts are overcounted.
_BYTES_PER_TOKEN = 3
_MAX_REMEMBERED_COUNTS = 4096


class JudgePrompts:
    def __init__(self, model: Model, settings: JudgeSettings, frame: ChatFrame | None) -> None:
        """For settings with `chat` and `method` resolved. A chat API adds its own frame."""
        self._criteria = settings.asked
        # The questions of a list have one template, so a row's columns are looked up once.
        self._templates = {c.template.source: (c.template, c.reserved) for c in self._criteria}
        self._shows_prompt = any("prompt" in each.template.names for each in self._criteria)
        self._chat = settings.chat is True
        self._framing = settings.framing
        self._is_sampled = settings.method == "votes"
        self._before = frame.before if frame else ""
        self._after = (frame.after if frame else "") + settings.answer_suffix
        self._tokenizer = model.tokenizer
        self._max_tokens = model.context_tokens - _SPARE_TOKENS
        self._max_tokens -= settings.vote_tokens if self._is_sampled else 0
        self._counts: dict[int, int] = {}

    async def write(
        self, case: Case, responses: Sequence[str], which: slice
    ) -> tuple[list[Prompt], list[bool]]:
        """A prompt for each response and chosen criterion, and whether each response was cut.

        It is cut to fit all the criteria, so that a verdict does not depend on which are chosen.
        """
        columns: dict[str, str] = {}
        for template, reserved in self._templates.values():
            columns |= column_texts(template, case.row, reserved)
        columns = await escape_all(self._tokenizer, columns)
        forms = await self._forms(columns, case.prompt)
        escaped = [await self._escape(response) for response in responses]
        sizes = [len(text.encode()) for text in escaped]
        sure_size = await self._sure_size(forms, max(sizes, default=0))
        texts, cuts, chosen = [], [], forms[which]
        for response, text, size in zip(responses, escaped, sizes, strict=True):
            if size <= sure_size:
                written, is_cut = [text.join(form) for form in chosen], False
            else:
                written, is_cut = await self._cut_to_fit(columns, case.prompt, response)
                written = written[which]
            texts += written
            cuts.append(is_cut)
        return await self._to_prompts(texts), cuts

    async def _to_prompts(self, texts: list[str]) -> list[Prompt]:
        tokenizer, add_bos = self._tokenizer, not self._chat  # a chat template writes its own
        if not tokenizer:
            return [Dialogue.asking(text, self._framing) if self._chat else text for text in texts]
        if self._is_sampled:  # a sampled text always gets a BOS
            return [tuple(await tokenizer.encode(text, add_bos)) for text in texts]
        return [await tokenizer.as_prompt(text, add_bos) for text in texts]

    async def _escape(self, text: str) -> str:
        return await self._tokenizer.escape(text) if self._tokenizer else text

    async def _forms(self, columns: Mapping[str, str], prompt: str) -> list[list[str]]:
        """For each criterion, the texts that a response joins into a prompt."""
        values, forms = {**columns, "prompt": await self._escape(prompt)}, []
        for criterion in self._criteria:
            first, *middle, last = criterion.template.fill_around(
                "response", {**values, **criterion.values}
            )
            forms.append([self._before + first, *middle, last + self._after])
        return forms

    async def _sure_size(self, forms: list[list[str]], wanted_size: int) -> float:
        """The bytes of response that surely fit, since a token is at least a byte.

        So most prompts need no counting, or only once for a row.
        """
        bare, num_places = ["".join(form) for form in forms], max(map(len, forms)) - 1
        if (size := (self._max_tokens - _max_bytes(bare)) / num_places) >= wanted_size:
            return size
        key = hash(tuple(bare))
        if (count := self._counts.get(key)) is None:
            if len(self._counts) >= _MAX_REMEMBERED_COUNTS:
                self._counts.clear()
            count = self._counts[key] = await self._max_count(bare)
        return (self._max_tokens - count) / num_places

    async def _cut_to_fit(
        self, columns: Mapping[str, str], prompt: str, response: str
    ) -> tuple[list[str], bool]:
        async def write(prompt: str, response: str) -> Draft[list[str]]:
            escaped = await self._escape(response)
            texts = [escaped.join(form) for form in await self._forms(columns, prompt)]
            return Draft(texts, await self._max_count(texts), len(texts[0]))

        shown = prompt if self._shows_prompt else ""
        return await cut_to_fit(write, shown, response, self._max_tokens)

    async def _max_count(self, texts: Sequence[str]) -> int:
        if not self._tokenizer:
            return math.ceil(_max_bytes(texts) / _BYTES_PER_TOKEN)
        return max([len(await self._tokenizer.encode(text)) for text in texts])


def _max_bytes(texts: Sequence[str]) -> int:
    return max(len(text.encode()) for text in texts)
