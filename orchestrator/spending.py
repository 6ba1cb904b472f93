"""What a run has spent on each model, over all its resumes, and the caps that stop it."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from msgspec import Struct, json

from loomwork.clients.errors import JobError, RunStopped
from loomwork.clients.model import Model
from loomwork.clients.requests import Dialogue, Prompt, Query, Sampling
from loomwork.orchestrator.settings.models import ModelSettings
from loomwork.orchestrator.settings.operation import LimitSettings

_TOKENS_PER_PRICE = 1_000_000
# Before a stop, for the last replies to reach the journal and the last rows to end.
_SETTLING_SECONDS = 0.2


class Spent(Struct):
    prompt_tokens: int = 0
    generated_tokens: int = 0
    cost: float | None = None


def check_limits(limits: LimitSettings, before: Mapping[str, Spent], is_priced: bool) -> None:
    """Before any model starts."""
    if limits.cost and not is_priced:
        raise JobError("limits.cost needs a model with a prompt_price or a generated_price")
    if cap := _broken_cap(limits, *_sums(before)):
        raise _stopped(cap, before)


class Spending:
    """Tokens are the servers' counts, which take in start-up checks and unusable replies too."""

    def __init__(
        self,
        limits: LimitSettings,
        roles: Mapping[Model, ModelSettings],
        before: Mapping[str, Spent],
    ) -> None:
        self.is_capped = bool(limits.tokens or limits.cost)
        self._limits = limits
        self._roles = roles
        self._before = before
        self._num_allowances = self._allowed_tokens = 0
        self._allowed_cost = 0.0
        self._has_changed = asyncio.Event()

    def totals(self) -> dict[str, Spent]:
        """By the model's name. Tokens from before a model had a price count at its first one."""
        totals = dict(self._before)
        for model, role in self._roles.items():
            usages = [replica.client.usage for replica in model.pool.replicas]
            prompt_tokens = sum(usage.prompt_tokens for usage in usages)
            generated_tokens = sum(usage.generated_tokens for usage in usages)
            old = totals.get(model.name) or Spent()
            cost = old.cost
            if cost is None and role.is_priced:
                earlier = self._before.get(model.name) or Spent()
                cost = price(role, earlier.prompt_tokens, earlier.generated_tokens)
            if cost is not None:
                cost += price(role, prompt_tokens, generated_tokens)
            totals[model.name] = Spent(
                old.prompt_tokens + prompt_tokens, old.generated_tokens + generated_tokens, cost
            )
        return totals

    def check(self) -> None:
        """Retries need no allowance, and a server may charge for replies that are of no use."""
        tokens, cost = _sums(totals := self.totals())
        if cap := _broken_cap(self._limits, tokens, cost):
            raise _stopped(cap, totals)

    async def allowance(
        self, model: Model, prompts: Sequence[Prompt], kind: Sampling | Query
    ) -> Callable[[], None]:
        """Wait until the most that a request could cost fits under the caps, or stop the run.

        Call what it returns once no server can charge for the request any more.
        """
        n, max_tokens = (kind.n, kind.max_tokens) if isinstance(kind, Sampling) else (1, 1)
        prompt_tokens = n * sum(map(most_tokens, prompts))  # some servers charge each sample
        generated_tokens = n * max_tokens * len(prompts)
        tokens = prompt_tokens + generated_tokens
        cost = price(self._roles[model], prompt_tokens, generated_tokens)
        has_settled = False
        while cap := self._cap_in_the_way(tokens, cost):
            if self._num_allowances:
                self._has_changed.clear()
                await self._has_changed.wait()
                has_settled = False
            elif has_settled:
                raise _stopped(cap, self.totals())
            else:
                self._has_changed.clear()
                await asyncio.sleep(_SETTLING_SECONDS)
                has_settled = not self._has_changed.is_set()
        self._allow(+1, tokens, cost)
        return partial(self._release, tokens, cost)

    def _release(self, tokens: int, cost: float) -> None:
        self._allow(-1, tokens, cost)
        self._has_changed.set()

    def _allow(self, sign: int, tokens: int, cost: float) -> None:
        self._num_allowances += sign
        self._allowed_tokens += sign * tokens
        self._allowed_cost += sign * cost

    def _cap_in_the_way(self, tokens: int, cost: float) -> str | None:
        spent_tokens, spent_cost = _sums(self.totals())
        tokens += spent_tokens + self._allowed_tokens
        return _broken_cap(self._limits, tokens, cost + spent_cost + self._allowed_cost)


def most_tokens(prompt: Prompt) -> int:
    """A token is at least a byte. The labels of a dialogue's turns stand for its framing."""
    if isinstance(prompt, Dialogue):
        return len(json.encode(prompt.fields))
    return len(prompt.encode()) + 1 if isinstance(prompt, str) else len(prompt)  # with a BOS


def price(role: ModelSettings, prompt_tokens: int, generated_tokens: int) -> float:
    prompt, generated = role.prompt_price or 0, role.generated_price or 0
    return (prompt * prompt_tokens + generated * generated_tokens) / _TOKENS_PER_PRICE


def _sums(totals: Mapping[str, Spent]) -> tuple[int, float]:
    tokens = sum(each.prompt_tokens + each.generated_tokens for each in totals.values())
    return tokens, sum(each.cost or 0 for each in totals.values())


def _broken_cap(limits: LimitSettings, tokens: int, cost: float) -> str | None:
    if limits.tokens and tokens > limits.tokens:
        return f"limits.tokens ({limits.tokens:,})"
    if limits.cost and cost > limits.cost:
        return f"limits.cost ({limits.cost:g})"
    return None


def _stopped(cap: str, totals: Mapping[str, Spent]) -> RunStopped:
    tokens, cost = _sums(totals)
    spent = f"{tokens:,} tokens" + (f" at a cost of {cost:.4g}" if cost else "")
    return RunStopped(f"the run has spent {spent}, and more would pass {cap}, so raise that first")
