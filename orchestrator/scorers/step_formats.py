"""Writes a prompt and steps as token ids, in the two ways that process reward models are taught."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from loomwork.clients.errors import RowError
from loomwork.clients.tasks import gather
from loomwork.clients.tokenizer import RemoteTokenizer
from loomwork.orchestrator.prompts import column_texts, escape_all
from loomwork.orchestrator.scorers import Case
from loomwork.orchestrator.scorers.cutting import last_turns
from loomwork.orchestrator.scorers.exchange import contents_of, messages_of
from loomwork.orchestrator.settings.criterion import CASE_FIELDS
from loomwork.orchestrator.templates import Template

_MAX_REMEMBERED_PIECES = 2**14


class Marked(NamedTuple):
    ids: tuple[int, ...]
    # Which of the places of the separator's last token end a step. A text can hold it too.
    marks: Sequence[int]


class StepFormat(Protocol):
    def prompt_of(self, case: Case) -> str:
        """What may be cut to make room."""

    async def write(self, case: Case, prompt: str, steps: Sequence[str]) -> Marked:
        """`prompt` is the end of `prompt_of(case)`."""


class ChatSteps:
    """Qwen's: one closed assistant turn, with a control token after each step."""

    def __init__(
        self, tokenizer: RemoteTokenizer, separator: str, separator_id: int, system: str | None
    ) -> None:
        self._tokenizer = tokenizer
        self._separator = separator
        self._separator_id = separator_id
        self._system = system

    def prompt_of(self, case: Case) -> str:
        return contents_of(case)

    async def write(self, case: Case, prompt: str, steps: Sequence[str]) -> Marked:
        tokenizer, turns = self._tokenizer, last_turns(messages_of(case), len(prompt))
        if self._system and turns[0]["role"] != "system":
            turns.insert(0, {"role": "system", "content": self._system})
        reply = "".join([await tokenizer.escape(step) + self._separator for step in steps])
        turns = [*await tokenizer.escape_messages(turns), {"role": "assistant", "content": reply}]
        token_ids = await tokenizer.encode_chat(turns, is_open=False)
        if (count := token_ids.count(self._separator_id)) != len(steps):
            raise RowError(f"the chat template writes {count} separators for {len(steps)} steps")
        return Marked(tuple(token_ids), range(count))


class PlainSteps:
    """TRL's: the prompt, each step and each separator are tokenized apart, and then joined."""

    def __init__(
        self, tokenizer: RemoteTokenizer, separator_ids: list[int], bos: str, template: str | None
    ) -> None:
        self._tokenizer = tokenizer
        self._separator_ids = separator_ids
        self._bos = bos
        self._template = Template((template or "{prompt}{response}").removeprefix(bos))
        # A node has all its parent's pieces but one, and each would cost a request.
        self._pieces: OrderedDict[str, list[int]] = OrderedDict()

    def prompt_of(self, case: Case) -> str:
        if "prompt" not in self._template.names:
            return ""
        # A lone question is plain text, however the row held it.
        return contents_of(case) if len(messages_of(case)) == 1 else case.prompt

    async def write(self, case: Case, prompt: str, steps: Sequence[str]) -> Marked:
        values = column_texts(self._template, case.row, CASE_FIELDS) | {"prompt": prompt}
        values = await escape_all(self._tokenizer, values)
        before, after = self._template.fill_around("response", values)
        escaped = [await self._tokenizer.escape(step) for step in steps]
        bos, opening, *bodies, closing = await self._encode([self._bos, before, *escaped, after])
        last_id, token_ids, marks = self._separator_ids[-1], bos + opening, []
        count = token_ids.count(last_id)
        for body in bodies:
            token_ids += (step := body + self._separator_ids)
            count += step.count(last_id)
            marks.append(count - 1)
        return Marked(tuple(token_ids + closing), marks)

    async def _encode(self, texts: list[str]) -> list[list[int]]:
        found = {text: self._pieces[text] for text in texts if text in self._pieces}
        found[""] = []
        new = list(set(texts) - found.keys())
        found.update(zip(new, await gather(map(self._tokenizer.encode, new)), strict=True))
        for text, token_ids in found.items():
            self._pieces[text] = token_ids
            self._pieces.move_to_end(text)
        while len(self._pieces) > _MAX_REMEMBERED_PIECES:
            self._pieces.popitem(last=False)
        return [found[text] for text in texts]
