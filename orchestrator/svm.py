"""The SVM router as its file holds it: numbers alone, so that loading it runs no code."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from loomwork.clients.errors import JobError

NUM_FEATURES = 10  # the small model's highest probabilities, the highest first

Vector = Annotated[list[float], Field(min_length=NUM_FEATURES, max_length=NUM_FEATURES)]


class Svm(BaseModel):
    """It routes `x` if `intercept + sum(weight * exp(-gamma * |x - vector| ** 2))` is above 0."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    format: Literal["loomwork-svm-1"] = "loomwork-svm-1"
    gamma: float = Field(gt=0)
    intercept: float
    weights: list[float] = Field(min_length=1)
    vectors: list[Vector]

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if len(self.weights) != len(self.vectors):
            raise ValueError("each vector needs one weight")
        return self


def read_svm(path: str) -> Svm:
    try:
        text = Path(path).expanduser().read_text(encoding="utf-8-sig", errors="replace")
        return Svm.model_validate_json(text)
    except OSError as error:
        raise JobError(f"cannot read the router {path}: {error.strerror}") from None
    except ValidationError as error:
        problem = error.errors()[0]
        cause = ": ".join([*map(str, problem["loc"][:1]), problem["msg"]])
        raise JobError(f"{path} is not a router from `loomwork train-router` ({cause})") from None
