"""What the settings of all roles besides the generator have in common."""

from typing import Self

from pydantic import model_validator

from loomwork.orchestrator.settings.gate import BaseScorerSettings
from loomwork.orchestrator.settings.models import ModelSettings
from loomwork.orchestrator.settings.section import Chat


class SharingSettings(ModelSettings):
    @property
    def shares_generator(self) -> bool:
        return self.model is None and not self.servers

    @model_validator(mode="after")
    def _check_shared(self) -> Self:
        if self.shares_generator:
            for name, field in ModelSettings.model_fields.items():
                if getattr(self, name) != field.default:
                    raise ValueError(f"this uses the generator's model, so set generator.{name}")
        return self


class ModelScorerSettings(SharingSettings, BaseScorerSettings):
    chat: Chat = "auto"
