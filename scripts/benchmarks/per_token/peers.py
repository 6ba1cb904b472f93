"""its_hub's and TreeQuest's searches. Each makes about `width` responses' worth of steps."""

import asyncio
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import treequest
from its_hub import StepGeneration
from its_hub.api import AbstractProcessRewardModel, ChatMessage
from its_hub.core.algorithms.beam_search import BeamSearch
from its_hub.core.algorithms.particle_gibbs import ParticleFiltering

from per_token.models import Story
from per_token.tasks import RESPONSE_TOKENS

_TRIALS_AT_ONCE = 2
_MAX_TRIALS_PER_NODE = 8


class _Writer:
    def __init__(self, story: Story, step: int) -> None:
        self._story = story
        self._step = step

    async def agenerate(self, chats: list[list[ChatMessage]], **_: Any) -> list[dict[str, str]]:
        starts = ["".join(message.content for message in chat[1:]) for chat in chats]
        longer = await self._story.extend(starts, self._step)
        steps = (text.removeprefix(start) for start, text in zip(starts, longer, strict=True))
        return [{"role": "assistant", "content": step} for step in steps]


class _Judge(AbstractProcessRewardModel):
    def __init__(self, story: Story, convert: Callable[[list[float]], list[float]] = list) -> None:
        self._story = story
        self._convert = convert

    def score(self, prompt_or_messages: Any, steps: Any) -> Any:
        return asyncio.run(self.ascore(prompt_or_messages, steps))

    async def ascore(self, prompt_or_messages: Any, steps: list[str]) -> list[float]:
        return self._convert(await self._story.score(steps))


def _steps(step: int) -> StepGeneration:
    return StepGeneration(RESPONSE_TOKENS // step - 1, tokens_per_step=step)  # it takes one more


async def its_hub_beam(story: Story, width: int, step: int, keep: int) -> str:
    search = BeamSearch(_steps(step), _Judge(story), beam_width=min(keep, width))
    return (await search.ainfer(_Writer(story, step), story.prompt, width))["content"]


async def its_hub_particle(story: Story, width: int, step: int, temperature: float) -> str:
    """It weighs by odds, and clips them. Only their ratios count, so the best are made even."""

    def to_probabilities(scores: list[float]) -> list[float]:
        odds = [math.exp((score - max(scores)) / temperature) for score in scores]
        return [each / (1 + each) for each in odds]

    search = ParticleFiltering(_steps(step), _Judge(story, to_probabilities))
    return (await search.ainfer(_Writer(story, step), story.prompt, width))["content"]


class _State(NamedTuple):
    kept: str = ""  # what its children go on from
    num_steps: int = 0  # in that
    whole: str | None = None
    score: float = -math.inf


async def tree_quest(story: Story, width: int, step: int, rollouts: bool) -> str:
    """AB-MCTS-A. A node is one step, or with `rollouts` a step that is scored by a whole response.

    It knows no last step, so a trial below one gets that step's score again, at no cost.
    """
    depth = RESPONSE_TOKENS // step
    steps_left, made = width * depth, []

    async def grow(parent: _State) -> _State:
        nonlocal steps_left
        if parent.num_steps == depth or steps_left <= 0:
            return parent
        num_steps = parent.num_steps + 1
        num_more = (depth - num_steps) * rollouts
        steps_left -= 1 + num_more
        [kept] = await story.extend([parent.kept], step)
        [text] = await story.extend([kept], num_more * step) if num_more else [kept]
        [score] = await story.score([text])
        made.append(_State(kept, num_steps, text if num_steps + num_more == depth else None, score))
        return made[-1]

    search = treequest.ABMCTSA()
    tree = search.init_tree()
    for _ in range(_MAX_TRIALS_PER_NODE * steps_left // _TRIALS_AT_ONCE):
        if steps_left <= 0:
            break
        tree, trials = search.ask_batch(tree, _TRIALS_AT_ONCE, ["step"])
        states = await asyncio.gather(*(grow(trial.parent_state or _State()) for trial in trials))
        for trial, state in zip(trials, states, strict=True):
            tree = search.tell(tree, trial.trial_id, (state, _to_unit(story, state.score)))
    best = max(made, key=lambda state: (depth if state.whole else state.num_steps, state.score))
    return best.whole or (await story.extend([best.kept], (depth - best.num_steps) * step))[0]


def _to_unit(story: Story, score: float) -> float:
    low, high = story.task.span
    return min(1, max(0, (score - low) / (high - low)))


PEERS = {
    "its_hub beam": its_hub_beam,
    "its_hub particle": its_hub_particle,
    "TreeQuest": tree_quest,
}
