"""The ways to get the odds of yes from a judge, the most exact first."""

import math
import re
import sys
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from loomwork.clients.abilities import Judging
from loomwork.clients.errors import JobError
from loomwork.clients.model import Model
from loomwork.clients.requests import Prompt, Reading, Readout, Sample, Sampling, estimate_tokens
from loomwork.clients.tasks import gather
from loomwork.clients.tokenizer import RemoteTokenizer
from loomwork.clients.wire import MAX_NAMED_TOKENS
from loomwork.orchestrator.choices import sample_in_parts
from loomwork.orchestrator.scheduler import Ticket
from loomwork.orchestrator.settings.questions import JudgeSettings

_END_OF_THINKING = "</think>"


class Verdict(NamedTuple):
    log_odds: float
    coverage: float
    num_prompt_tokens: int


class Judge(Protocol):
    async def ask(self, ticket: Ticket, prompts: Sequence[Prompt]) -> list[Verdict]: ...


def choose_method(settings: JudgeSettings, model: Model, chat: bool) -> Judging:
    best = model.abilities.route(chat).judging
    method = best if settings.method == "auto" else settings.method
    if method == "top_logprobs" and best == "exact":
        raise JobError(
            'scorer.method is "top_logprobs", but on vLLM other requests for exact values can '
            'corrupt them. Use "exact", or set dialect = "openai"'
        )
    if method not in (best, "votes"):
        raise JobError(
            f'scorer.method is "{method}", but the best that the server of {model.name} '
            f'offers is "{best}"'
        )
    if method == "votes" and settings.alpha is not None:
        raise JobError("scorer.alpha needs log-probabilities; for votes, set scorer.vote_smoothing")
    return method


async def create_judge(settings: JudgeSettings, model: Model) -> Judge:
    """For settings with `chat` and `method` resolved. Every replica is tried once."""
    chat = settings.chat is True
    yes, no = (tuple(word.lower() for word in words) for words in (settings.yes, settings.no))
    if set(yes) & set(no):
        raise JobError("scorer.yes and scorer.no have a word in common")
    if settings.method == "votes":
        judge = VoteJudge(model, settings, yes, no)
        await model.check(judge.sampling, chat)
        return judge
    yes_ids, no_ids = [
        await _answer_ids(model.name, model.tokenizer, words) if model.tokenizer else []
        for words in (settings.yes, settings.no)
    ]
    # A chat template writes its own BOS.
    if settings.method == "top_logprobs":
        readout, num_yes = Readout((), not chat, (yes, no)), 1
    elif len(yes_ids) + len(no_ids) > MAX_NAMED_TOKENS:
        raise JobError(f"scorer.yes and scorer.no come to more than {MAX_NAMED_TOKENS} tokens")
    else:
        readout, num_yes = Readout((*yes_ids, *no_ids), not chat), len(yes_ids)
    await model.check(readout, chat)
    return LogprobJudge(model, readout, num_yes, settings.alpha)


class LogprobJudge:
    """The first `num_yes` values of a reading are for yes, and the others for no."""

    def __init__(self, model: Model, readout: Readout, num_yes: int, alpha: float | None) -> None:
        self._model = model
        self._readout = readout
        self._num_yes = num_yes
        # Never 0, so that a score is finite even where a probability underflows.
        self._added = max(sys.float_info.min, 0 if alpha is None else math.exp(alpha))

    async def ask(self, ticket: Ticket, prompts: Sequence[Prompt]) -> list[Verdict]:
        return list(map(self._verdict, await ticket.read(self._model, prompts, self._readout)))

    def _verdict(self, reading: Reading) -> Verdict:
        chances = list(map(math.exp, reading.logprobs))
        yes, no = sum(chances[: self._num_yes]), sum(chances[self._num_yes :])
        return Verdict(
            math.log(yes + self._added) - math.log(no + self._added),
            yes + no if reading.coverage is None else reading.coverage,
            reading.num_prompt_tokens,
        )


class VoteJudge:
    """An answer votes by its first whole word. Any other, or a refusal, abstains."""

    def __init__(
        self, model: Model, settings: JudgeSettings, yes: Sequence[str], no: Sequence[str]
    ) -> None:
        self.sampling = Sampling(settings.votes, settings.vote_tokens)
        self._model = model
        self._smoothing = settings.vote_smoothing
        self._yes = yes
        words = "|".join(map(re.escape, sorted([*yes, *no], key=len, reverse=True)))
        self._opening = re.compile(rf"[\W_]*?({words})(?![^\W_])")

    async def ask(self, ticket: Ticket, prompts: Sequence[Prompt]) -> list[Verdict]:
        return await gather(self._poll(ticket, prompt) for prompt in prompts)

    async def _poll(self, ticket: Ticket, prompt: Prompt) -> Verdict:
        samples = await sample_in_parts(ticket, self._model, prompt, self.sampling)
        votes = [vote for vote in map(self._vote, samples) if vote is not None]
        num_yes, num_no = votes.count(True), votes.count(False)
        log_odds = math.log((num_yes + self._smoothing) / (num_no + self._smoothing))
        return Verdict(log_odds, len(votes) / len(samples), estimate_tokens(prompt))

    def _vote(self, sample: Sample) -> bool | None:
        found = self._opening.match(sample.text.rpartition(_END_OF_THINKING)[2].lower())
        return found[1] in self._yes if found and sample.finish != "refused" else None


async def _answer_ids(name: str, tokenizer: RemoteTokenizer, words: list[str]) -> list[int]:
    token_ids: set[int] = set()
    for word in words:
        if not (found := await tokenizer.word_ids(word)):
            raise JobError(f"the answer {word!r} is not one token of {name}; choose another")
        token_ids |= found
    return sorted(token_ids)
