"""The kinds of scorer."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Discriminator, Tag

from loomwork.orchestrator.settings.answer import AnswerSettings
from loomwork.orchestrator.settings.bayesian import BayesianSettings
from loomwork.orchestrator.settings.exchange import PerplexitySettings, RewardSettings
from loomwork.orchestrator.settings.process_reward import ProcessRewardSettings
from loomwork.orchestrator.settings.python import PythonSettings
from loomwork.orchestrator.settings.questions import QuestionsSettings
from loomwork.orchestrator.settings.section import Section

_KINDS: dict[str, type[Section]] = {
    "questions": QuestionsSettings,
    "bayesian": BayesianSettings,
    "reward": RewardSettings,
    "process_reward": ProcessRewardSettings,
    "perplexity": PerplexitySettings,
    "answer": AnswerSettings,
    "python": PythonSettings,
}


def _kind(scorer: Any) -> str:
    if isinstance(scorer, dict):
        return str(
            scorer.get("kind", "python" if callable(scorer.get("function")) else "questions")
        )
    return getattr(scorer, "kind", "questions")


def _refuse_other_kinds_settings(scorer: Any) -> Any:
    if isinstance(scorer, dict) and (own := _KINDS.get(_kind(scorer))):
        for key in scorer:
            kinds = [f'"{kind}"' for kind, other in _KINDS.items() if key in other.model_fields]
            if kinds and key not in own.model_fields:
                raise ValueError(f"the setting {key!r} needs kind = {' or '.join(kinds)}")
    return scorer


ScorerSettings = Annotated[
    Annotated[QuestionsSettings, Tag("questions")]
    | Annotated[BayesianSettings, Tag("bayesian")]
    | Annotated[RewardSettings, Tag("reward")]
    | Annotated[ProcessRewardSettings, Tag("process_reward")]
    | Annotated[PerplexitySettings, Tag("perplexity")]
    | Annotated[AnswerSettings, Tag("answer")]
    | Annotated[PythonSettings, Tag("python")],
    Discriminator(_kind),
    BeforeValidator(_refuse_other_kinds_settings),
]
