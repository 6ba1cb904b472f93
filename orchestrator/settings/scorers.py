"""The kinds of scorer."""

from typing import Annotated, Any

from pydantic import Discriminator, Tag

from loomwork.orchestrator.settings.python import PythonSettings
from loomwork.orchestrator.settings.questions import QuestionsSettings


def _kind(scorer: Any) -> str:
    if isinstance(scorer, dict):
        return str(scorer.get("kind", "questions"))
    return getattr(scorer, "kind", "questions")


ScorerSettings = Annotated[
    Annotated[QuestionsSettings, Tag("questions")] | Annotated[PythonSettings, Tag("python")],
    Discriminator(_kind),
]
