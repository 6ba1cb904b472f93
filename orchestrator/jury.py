"""A job's scorers as parts that can be asked apart, and the order in which they are asked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from loomwork.orchestrator.scorers import Scorer, combine
from loomwork.orchestrator.settings.answer import AnswerSettings
from loomwork.orchestrator.settings.role import SharingSettings
from loomwork.orchestrator.tree import Score


@dataclass(frozen=True, eq=False, slots=True)
class Part:
    number: int  # of the scorer
    position: int | None  # among its parts, unless it is the whole
    scorer: Scorer
    vetoes: Sequence[tuple[str, float]]

    @property
    def is_gate(self) -> bool:
        return self.scorer.settings.required or bool(self.vetoes)

    @property
    def needs_an_end(self) -> bool:
        """The last number in a response that has not ended, or was cut off, is no answer."""
        return isinstance(self.scorer.settings, AnswerSettings)

    def unmet_gate(self, score: Score) -> str | None:
        """The name of a gate in this part that `score` does not pass."""
        settings = self.scorer.settings
        for name, least in self.vetoes:
            if score.parts[name] < least:
                return name
        if settings.least is not None and score.value < settings.least:
            return next(iter(score.parts)) if len(score.parts) == 1 else f"scorer {self.number}"
        return None


class Jury:
    """A scorer is split only where that can save a question, and never if it is a gate itself."""

    def __init__(self, scorers: Sequence[Scorer]) -> None:
        self.scorers = scorers
        self.parts: list[Part] = []
        self._finest: list[Part] = []
        for number, scorer in enumerate(scorers):
            vetoes = scorer.settings.vetoes
            whole = split = [Part(number, None, scorer, [*vetoes.values()])]
            if not scorer.settings.required and len(pieces := scorer.split()) > 1:
                split = [
                    Part(number, i, each, [vetoes[i]] if i in vetoes else [])
                    for i, each in enumerate(pieces)
                ]
            self._finest += split
            self.parts += split if vetoes else whole
        gates = [part for part in self.parts if part.is_gate]
        # Those that need no model come first.
        self.gates = sorted(gates, key=lambda p: isinstance(p.scorer.settings, SharingSettings))

    def stages(self, depth: int) -> list[list[Part]]:
        """For screening: the heaviest question first, and equal ones by turns.

        A scorer that has no parts has other units, so it is asked of all, in the first stage.
        So is a gate, which has been asked of any node that has ended.
        """
        first = [part for part in self._finest if part.position is None or part.is_gate]
        questions = [part for part in self._finest if part not in first]
        turn = (depth - 1) % max(1, len(questions))
        order = sorted(questions[turn:] + questions[:turn], key=lambda p: -abs(p.scorer.weight))
        return [first + order[:1], *([part] for part in order[1:])]

    def verdict(self, answers: Mapping[Part, Score]) -> Score:
        """The weighted sum of what has been asked, in the order of the job."""
        if len(answers) == len(self.scorers) and all(part.position is None for part in answers):
            return _combined(sorted(answers, key=lambda part: part.number), answers)
        numbers = range(len(self.scorers))
        ordered = sorted(answers, key=lambda part: part.position or 0)
        scores = [_combined([p for p in ordered if p.number == n], answers) for n in numbers]
        return combine([1.0] * len(scores), scores)


def _combined(parts: Sequence[Part], answers: Mapping[Part, Score]) -> Score:
    return combine([part.scorer.weight for part in parts], [answers[part] for part in parts])
