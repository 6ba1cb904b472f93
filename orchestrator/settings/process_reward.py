"""The settings of a scorer whose model rates every step of a response."""

from typing import Literal, Self

from pydantic import model_validator

from loomwork.orchestrator.settings.exchange import HeadSettings
from loomwork.orchestrator.settings.section import Text


class ProcessRewardSettings(HeadSettings):
    """What is left unset is found out from the model's server, or else asked for."""

    kind: Literal["process_reward"]
    combine: Literal["min", "last", "mean", "product"] = "min"
    delimiter: Text | None = None  # ends a step in a response
    separator: Text | None = None  # follows a step in what the model reads
    strip: bool = True
    bos: str | None = None
    system: str | None = None

    @model_validator(mode="after")
    def _check_one_response(self) -> Self:
        if self.template and self.template.count("{response}") > 1:
            raise ValueError("the template can have {response} only once")
        return self
