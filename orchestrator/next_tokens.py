"""The likeliest next tokens of a response, each as a step."""

from collections.abc import Sequence

from loomwork.clients.model import Model
from loomwork.orchestrator.settings.models import GeneratorSettings
from loomwork.orchestrator.steps import Stepper
from loomwork.orchestrator.tree import Node, Step


class NextTokens:
    """One for a run."""

    def __init__(self, settings: GeneratorSettings, model: Model) -> None:
        self._model = model

    async def prepare(self) -> None:
        """Raises JobError if the model's servers cannot list them. `after` calls it if need be."""
        raise NotImplementedError

    async def after(self, stepper: Stepper, parents: Sequence[Node]) -> list[list[Step]]:
        raise NotImplementedError
