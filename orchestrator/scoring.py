"""Scores one row's nodes: gates first, then the rest at once or a question at a time."""

import math
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from loomwork.clients.requests import Usage
from loomwork.clients.tasks import gather
from loomwork.orchestrator import hashing
from loomwork.orchestrator.journal import Journal
from loomwork.orchestrator.jury import Jury, Part
from loomwork.orchestrator.scene import Scene
from loomwork.orchestrator.thinking import latest_part
from loomwork.orchestrator.tree import FINISHED, Node, Score

_LAST_SHARE = 0.25  # of the nodes, that are asked the last question
_MIN_FINALISTS = 2  # or that question would decide nothing
_NO_ANSWER = Score(0.0, {"answer": 0.0})


class Scoring:
    def __init__(self, jury: Jury, journal: Journal, usage: Usage) -> None:
        self._jury = jury
        self._journal = journal
        self._usage = usage
        self._totals: dict[Node, list[float]] = {}  # after each stage that it was asked

    async def score(
        self,
        scene: Scene,
        place: bytes,
        texts: dict[Node, str],
        keep: int | None,
        rivals: Sequence[Node],
    ) -> None:
        """With `keep`, they are screened. A gate rejects only a response that has ended."""
        jury, sitting = self._jury, _Sitting(scene, place, texts, self._journal, self._usage)
        running = list(texts)
        for gate in jury.gates:
            await sitting.ask([gate], ended := [node for node in running if node.has_ended])
            for node in ended:
                node.rejected_by = gate.unmet_gate(sitting.answers[node][gate])
            running = [node for node in running if not node.rejected_by]
        if keep and running and len(stages := jury.stages(running[0].depth)) > 1:
            running = await self._screen(sitting, stages, running, keep, rivals)
        else:
            await sitting.ask(jury.parts, running)
        whole = set(running)
        for node, answers in sitting.answers.items():
            node.score = jury.verdict(answers)
            if node not in whole:
                node.score = replace(node.score, value=-math.inf, is_partial=not node.rejected_by)
            elif jury.gates and not node.has_ended:
                unmet = (gate.unmet_gate(answers[gate]) for gate in jury.gates)
                node.unmet_gate = next(filter(None, unmet), None)

    async def _screen(
        self,
        sitting: "_Sitting",
        stages: list[list[Part]],
        running: list[Node],
        keep: int,
        rivals: Sequence[Node],
    ) -> list[Node]:
        """Successive halving: each stage is for a smaller share of the nodes and their rivals."""
        keep, field = max(keep, _MIN_FINALISTS), [*rivals, *running]
        for number, stage in enumerate(stages):
            if number:
                size = math.ceil(len(field) * _LAST_SHARE ** (number / (len(stages) - 1)))
                leaders = self._leaders(field, number, max(keep, size))
                running = [node for node in running if node in leaders]
            await sitting.ask(stage, running)
            for node in running:
                answers = sitting.answers[node].items()
                total = math.fsum(part.scorer.weight * each.value for part, each in answers)
                self._totals.setdefault(node, []).append(total)
        return running

    def _leaders(self, field: Sequence[Node], num_stages: int, count: int) -> set[Node]:
        asked = [node for node in field if len(self._totals.get(node, ())) >= num_stages]
        return set(sorted(asked, key=lambda node: -self._totals[node][num_stages - 1])[:count])


class _Sitting:
    """What has been asked about some nodes that are scored together."""

    def __init__(
        self, scene: Scene, place: bytes, texts: dict[Node, str], journal: Journal, usage: Usage
    ) -> None:
        self.answers: dict[Node, dict[Part, Score]] = {node: {} for node in texts}
        self._scene = scene
        self._place = place
        self._texts = texts
        self._journal = journal
        self._usage = usage

    async def ask(self, parts: Sequence[Part], nodes: Sequence[Node]) -> None:
        await gather(self._ask(part, nodes) for part in parts)

    async def _ask(self, part: Part, nodes: Sequence[Node]) -> None:
        """Equal texts are scored once."""
        scene, answers, read = self._scene, self.answers, dict[Node, str]()
        tags = scene.tags if part.scorer.settings.reads == "answer" else ()
        for node in nodes:
            if part.needs_an_end and node.step.finish not in FINISHED:
                answers[node][part] = _NO_ANSWER
            elif part not in answers[node]:
                read[node] = latest_part(self._texts[node], tags)
        if not (unique := list(dict.fromkeys(read.values()))):
            return
        # A gate is asked once of the nodes that have ended, and once of the others.
        place = hashing.digest(self._place, part.number, part.position, next(iter(read)).key)
        ask = partial(part.scorer.score, scene.case, unique)
        scores = await self._journal.reply(
            place, hashing.digest(scene.hash, unique), list[Score], ask
        )
        self._usage.prompt_tokens += sum([score.num_prompt_tokens for score in scores])
        by_text = dict(zip(unique, scores, strict=True))
        for node, text in read.items():
            answers[node][part] = _moved(by_text[text], len(self._texts[node]) - len(text))


def _moved(score: Score, num_chars: int) -> Score:
    """With the ends of its steps counted from the start of the whole response."""
    if not (num_chars and score.steps):
        return score
    return replace(score, steps=tuple((end + num_chars, value) for end, value in score.steps))
