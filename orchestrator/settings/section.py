"""What every section of a job has in common."""

import difflib
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from loomwork.orchestrator.settings.ceilings import ceiling_of

Count = Annotated[int, Field(ge=1)]
Text = Annotated[str, Field(min_length=1)]
Words = Annotated[list[Text], Field(min_length=1)]
Chat = bool | Literal["auto"]

# By the name that they have in a job, for hints about a setting in the wrong one.
SECTIONS: dict[str, type["Section"]] = {}


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown(cls, data: Any) -> Any:
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown setting {key!r}; did you mean {cls._nearest(key)!r}?")
        return data

    @field_validator("*")
    @classmethod
    def _refuse_absurd(cls, value: Any, info: ValidationInfo) -> Any:
        if type(value) is int and value > (ceiling := ceiling_of(info.field_name)):
            raise ValueError(f"must be at most {ceiling:,}")
        return value

    @classmethod
    def _nearest(cls, key: str) -> str:
        """The setting that is spelt most like `key`, unless another section has exactly it."""
        for name, section in SECTIONS.items():
            if key in section.model_fields:
                return f"{name}.{key}"
        return difflib.get_close_matches(str(key), cls.model_fields, n=1, cutoff=0)[0]
