"""What a model's tokens say, and which of them end a response, learnt from its server in bulk."""

import asyncio
import re
from collections.abc import Collection
from typing import cast

from loomwork.clients.errors import BadReply, JobError, RequestRejected
from loomwork.clients.model import Model
from loomwork.clients.pool import ReplicaPool
from loomwork.clients.startup import Prober
from loomwork.clients.tasks import gather
from loomwork.clients.vllm import VllmClient
from loomwork.clients.vllm_top import is_eos

# Tokens that begin at the start of a character: one token, unless a character spans several.
type Run = tuple[int, ...]

# Goes round each run, so that one call decodes many, and none as the start of a text, where
# SentencePiece drops a space. Letters are never byte tokens, which a broken character would spoil.
_SEPARATOR = "qxzj"
_RUNS_PER_CALL = 4096
_MAX_REMEMBERED_RUNS = 2**19
# Asking costs a request for each token, so only what may be a control token is asked about:
# <|im_end|>, </s>, [EOS], [e~[, or one with no text.
_MAY_BE_EOS = re.compile(r"([<\[].*\w.*[>\[\]])?")


class Vocabulary:
    """One for a run."""

    def __init__(self, model: Model) -> None:
        assert model.tokenizer
        self.texts: dict[Run, str] = {}
        self.eos_ids: set[int] = set()  # of the tokens in `texts`
        self._name = model.name
        self._tokenizer = model.tokenizer
        self._pool = cast("ReplicaPool[VllmClient]", model.pool)
        self._separator_ids: list[int] = []
        self._separator = ""
        self._learning = asyncio.Lock()  # rows that begin together meet the same tokens

    async def prepare(self) -> None:
        decode = self._tokenizer.decode
        self._separator_ids = token_ids = await self._tokenizer.encode(_SEPARATOR)
        once, twice = await gather(decode(token_ids * count) for count in (1, 2))
        self._separator = twice.removeprefix(once)
        client, patience = (
            next(r.client for r in self._pool.replicas if r.is_up),
            self._pool.patience,
        )
        prober = Prober(client.transport.url, patience.timeout_seconds, patience.outage_seconds)
        try:
            await prober.ask(lambda: is_eos(client, token_ids[-1]))
        except (BadReply, RequestRejected) as error:
            raise JobError(f"cannot learn the EOS tokens of {self._name}: {error}") from None

    async def learn(self, runs: Collection[Run]) -> None:
        """`texts` then has these runs, until the caller next waits."""
        if all(map(self.texts.__contains__, runs)):
            return
        async with self._learning:
            if len(self.texts) > _MAX_REMEMBERED_RUNS:
                self.texts.clear()
            new = [run for run in runs if run not in self.texts]
            texts: dict[Run, str] = {}
            for start in range(0, len(new), _RUNS_PER_CALL):
                texts |= await self._decode(new[start : start + _RUNS_PER_CALL])
            await gather(
                self._ask_if_eos(run[0])
                for run, text in texts.items()
                if len(run) == 1 and _MAY_BE_EOS.fullmatch(text)
            )
            self.texts |= texts

    async def _decode(self, runs: list[Run]) -> dict[Run, str]:
        token_ids = self._separator_ids * 2  # the first may lose a space, so it is never matched
        for run in runs:
            token_ids += (*run, *self._separator_ids)
        text = await self._tokenizer.decode(token_ids)
        texts = text[1:].split(self._separator)[1:-1]
        if len(texts) == len(runs):
            return dict(zip(runs, texts, strict=True))
        if len(runs) == 1:  # its own text has the separator in it
            return {runs[0]: self._separator.join(texts)}
        half = len(runs) // 2
        return await self._decode(runs[:half]) | await self._decode(runs[half:])

    async def _ask_if_eos(self, token_id: int) -> None:
        if await self._pool.call(lambda client: is_eos(client, token_id)):
            self.eos_ids.add(token_id)
