"""Writes a prompt and a response as token ids, for a model that reads them and is asked nothing."""

from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from loomwork.clients.errors import JobError
from loomwork.clients.model import Model
from loomwork.clients.requests import Message
from loomwork.clients.tasks import gather
from loomwork.clients.tokenizer import RemoteTokenizer
from loomwork.orchestrator.prompts import column_texts, escape_all
from loomwork.orchestrator.scorers import Case
from loomwork.orchestrator.scorers.cutting import Draft, cut_to_fit, last_turns
from loomwork.orchestrator.settings.criterion import CASE_FIELDS
from loomwork.orchestrator.templates import Template


class Tokens(NamedTuple):
    ids: tuple[int, ...]
    start: int = 1  # of those whose likelihood counts


# Of a prompt and a response, either of which may have been cut.
type _Write = Callable[[str, str], Awaitable[Draft[Tokens]]]
type Fitted = list[tuple[Tokens, bool]]  # for each response, and whether it was cut


def tokenizer_of(model: Model, kind: str) -> RemoteTokenizer:
    if model.abilities.dialect != "vllm":
        raise JobError(
            f'kind = "{kind}" needs vLLM or the local process, but the server of '
            f"{model.name} speaks {model.abilities.dialect}"
        )
    assert model.tokenizer
    return model.tokenizer


def max_tokens_of(model: Model) -> int:
    return model.context_tokens - 1  # a server wants room to write one


class Exchanges:
    def __init__(self, model: Model, kind: str) -> None:
        self._tokenizer = tokenizer_of(model, kind)
        self._max_tokens = max_tokens_of(model)

    async def templated(self, template: Template, case: Case, responses: Sequence[str]) -> Fitted:
        columns = column_texts(template, case.row, CASE_FIELDS)

        async def write(prompt: str, response: str) -> Draft[Tokens]:
            values = columns | {"prompt": prompt, "response": response}
            text = template.fill(await escape_all(self._tokenizer, values))
            token_ids = await self._tokenizer.encode(text, True)
            if token_ids[:1] == token_ids[1:2]:  # the template may have a BOS of its own
                token_ids = await self._tokenizer.encode(text)
            return _draft(token_ids, len(text))

        return await self._fit(write, case.prompt if "prompt" in template.names else "", responses)

    async def conversations(self, case: Case, responses: Sequence[str]) -> Fitted:
        """With the assistant's turn closed."""

        async def write(prompt: str, response: str) -> Draft[Tokens]:
            turns = last_turns(messages_of(case), len(prompt))
            turns.append({"role": "assistant", "content": response})
            turns = await self._tokenizer.escape_messages(turns)
            token_ids = await self._tokenizer.encode_chat(turns, is_open=False)
            return _draft(token_ids, len(prompt) + len(response))

        return await self._fit(write, contents_of(case), responses)

    async def replies(self, case: Case, responses: Sequence[str]) -> Fitted:
        """After the generation prompt, whose tokens a reply never changes."""
        tokenizer = self._tokenizer

        async def encode(prompt: str) -> list[int]:
            turns = last_turns(messages_of(case), len(prompt))
            return await tokenizer.encode_chat(await tokenizer.escape_messages(turns))

        async def write(prompt: str, response: str) -> Draft[Tokens]:
            before = whole_ids if prompt == whole else await encode(prompt)
            reply = await tokenizer.encode_continuation(await tokenizer.escape(response))
            return _draft(before + reply, len(prompt) + len(response), len(before))

        whole_ids = await encode(whole := contents_of(case))
        return await self._fit(write, whole, responses)

    async def continuations(self, case: Case, responses: Sequence[str]) -> Fitted:
        """As one text. A token that spans the end of the prompt is the response's."""
        # A reply starts a paragraph, and a continuation goes straight on.
        tokenizer, gap = self._tokenizer, "\n\n" if case.messages else ""

        async def encode(prompt: str, response: str = "") -> list[int]:
            return await tokenizer.encode(await tokenizer.escape(prompt + gap + response), True)

        async def write(prompt: str, response: str) -> Draft[Tokens]:
            before = whole_ids if prompt == case.prompt else await encode(prompt)
            token_ids = await encode(prompt, response)
            start = max(1, await tokenizer.count_within(token_ids, before))
            return _draft(token_ids, len(prompt) + len(response), start)

        whole_ids = await encode(case.prompt)
        return await self._fit(write, case.prompt, responses)

    async def _fit(self, write: _Write, prompt: str, responses: Sequence[str]) -> Fitted:
        return await gather(cut_to_fit(write, prompt, each, self._max_tokens) for each in responses)


def messages_of(case: Case) -> Sequence[Message]:
    return case.messages or [{"role": "user", "content": case.prompt}]


def contents_of(case: Case) -> str:
    return "".join(message["content"] for message in messages_of(case))


def _draft(token_ids: list[int], num_chars: int, start: int = 1) -> Draft[Tokens]:
    return Draft(Tokens(tuple(token_ids), start), len(token_ids), num_chars)
