"""What the settings of all scorers that use a model have in common."""

from typing import Self

from pydantic import model_validator

from loomwork.orchestrator.settings.models import ModelSettings
from loomwork.orchestrator.settings.section import Chat


class ModelScorerSettings(ModelSettings):
    weight: float = 1.0
    chat: Chat = "auto"

    @model_validator(mode="after")
    def _check_shared(self) -> Self:
        if self.model is None and not self.servers:
            for name, field in ModelSettings.model_fields.items():
                if getattr(self, name) != field.default:
                    raise ValueError(f"this scorer uses the generator, so set generator.{name}")
        return self
