"""Scores one row's nodes: by every scorer at once, or a question at a time while they compete."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from loomwork.clients.requests import Usage
from loomwork.clients.tasks import gather
from loomwork.orchestrator import hashing
from loomwork.orchestrator.journal import Journal
from loomwork.orchestrator.scene import Scene
from loomwork.orchestrator.scorers import Scorer, combine
from loomwork.orchestrator.tree import Node, Score

_LAST_SHARE = 0.25  # of the nodes, that are asked the last question
_MIN_FINALISTS = 2  # or that question would decide nothing


class _Part(NamedTuple):
    number: int  # of the scorer
    position: int  # among its parts
    scorer: Scorer


class Scoring:
    def __init__(self, scorers: Sequence[Scorer], journal: Journal, usage: Usage) -> None:
        self._scorers = scorers
        self._journal = journal
        self._usage = usage
        self._totals: dict[Node, list[float]] = {}  # after each stage that it was asked

    async def score(
        self, scene: Scene, place: bytes, nodes: Sequence[Node], texts: list[str]
    ) -> None:
        by_scorer = await gather(
            self._ask(scene, place + i.to_bytes(2), scorer, texts)
            for i, scorer in enumerate(self._scorers)
        )
        weights = [scorer.weight for scorer in self._scorers]
        for node, *scores in zip(nodes, *by_scorer, strict=True):
            node.score = combine(weights, scores)

    async def screen(
        self,
        scene: Scene,
        place: bytes,
        nodes: Sequence[Node],
        texts: list[str],
        keep: int,
        rivals: Sequence[Node],
    ) -> None:
        """Successive halving: each stage is for a smaller share of the nodes and their rivals."""
        keep, stages = max(keep, _MIN_FINALISTS), self._stages(nodes[0].depth)
        if len(stages) == 1:
            await self.score(scene, place, nodes, texts)
            return
        running = dict(zip(nodes, texts, strict=True))
        answers: dict[Node, dict[_Part, Score]] = {node: {} for node in nodes}
        field = [*rivals, *nodes]
        for number, stage in enumerate(stages):
            if number:
                size = math.ceil(len(field) * _LAST_SHARE ** (number / (len(stages) - 1)))
                leaders = self._leaders(field, number, max(keep, size))
                running = {node: text for node, text in running.items() if node in leaders}
            if not running:
                break
            by_part = await gather(
                self._ask(scene, hashing.digest(place, part[:2]), part.scorer, [*running.values()])
                for part in stage
            )
            for node, *scores in zip(running, *by_part, strict=True):
                answers[node].update(zip(stage, scores, strict=True))
                total = sum(part.scorer.weight * each.value for part, each in answers[node].items())
                self._totals.setdefault(node, []).append(total)
        for node in nodes:
            score = self._assemble(answers[node])
            is_whole = node in running
            node.score = score if is_whole else replace(score, value=-math.inf, is_partial=True)

    def _stages(self, depth: int) -> list[list[_Part]]:
        """The heaviest question first, and equal ones by turns, so that none is always last.

        A scorer that has no parts has other units, so it is asked of all, in the first stage.
        """
        whole: list[_Part] = []
        questions: list[_Part] = []
        for number, scorer in enumerate(self._scorers):
            parts = [_Part(number, i, each) for i, each in enumerate(scorer.split())]
            (questions if len(parts) > 1 else whole).extend(parts)
        turn = (depth - 1) % max(1, len(questions))
        order = sorted(questions[turn:] + questions[:turn], key=lambda p: -abs(p.scorer.weight))
        return [whole + order[:1], *([part] for part in order[1:])]

    def _leaders(self, field: Sequence[Node], num_stages: int, count: int) -> set[Node]:
        asked = [node for node in field if len(self._totals.get(node, ())) >= num_stages]
        return set(sorted(asked, key=lambda node: -self._totals[node][num_stages - 1])[:count])

    def _assemble(self, answers: dict[_Part, Score]) -> Score:
        scores = []
        for number in range(len(self._scorers)):
            parts = sorted((p for p in answers if p.number == number), key=lambda p: p.position)
            scores.append(combine([p.scorer.weight for p in parts], [answers[p] for p in parts]))
        return combine([1.0] * len(scores), scores)

    async def _ask(
        self, scene: Scene, place: bytes, scorer: Scorer, texts: list[str]
    ) -> list[Score]:
        """Equal texts are scored once."""
        unique = list(dict.fromkeys(texts))
        ask = partial(scorer.score, scene.case, unique)
        scores = await self._journal.reply(
            place, hashing.digest(scene.hash, unique), list[Score], ask
        )
        self._usage.prompt_tokens += sum([score.num_prompt_tokens for score in scores])
        if len(unique) == len(texts):
            return scores
        return list(map(dict(zip(unique, scores, strict=True)).__getitem__, texts))
