"""How a job's own vLLM replicas are started."""

import shlex
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from loomwork.clients.log import log
from loomwork.orchestrator.settings.section import Count, Section, Text, Words

_LOOPBACK = "Loomwork chooses where a replica listens"
_RESERVED_FLAGS = {
    "--host": _LOOPBACK,
    "--port": _LOOPBACK,
    "--uds": _LOOPBACK,
    "--model": "set model",
    "--served-model-name": "a replica is served under the name in model",
    "--tensor-parallel-size": "set tensor_parallel",
    "-tp": "set tensor_parallel",
    "--pipeline-parallel-size": "set pipeline_parallel",
    "-pp": "set pipeline_parallel",
    "--hf-token": "put the token in the environment, as HF_TOKEN",
}


def _split(words: object) -> object:
    return shlex.split(words) if isinstance(words, str) else words


def _check_flags(flags: list[str]) -> list[str]:
    kept, is_key = [], False
    for word in flags:
        if word.startswith("-"):
            name, _, _ = word.replace("_", "-").partition("=")  # vLLM takes either spelling
            if " " in name:
                raise ValueError('a flag and its value are two items, as in ["--seed", "1"]')
            if name in _RESERVED_FLAGS:
                raise ValueError(f"leave out {name}: {_RESERVED_FLAGS[name]}")
            if is_key := name == "--api-key":
                log.warning("--api-key is left out: a launched replica listens on loopback only")
        if not is_key:
            kept.append(word)
    return kept


class LaunchSettings(Section):
    """Without `gpus` or `tensor_parallel`, each follows from the other."""

    replicas: Count = 1
    gpus: int | None = Field(default=None, ge=0)
    tensor_parallel: Count | None = None
    pipeline_parallel: Count = 1
    command: Annotated[Words, BeforeValidator(_split)] = ["vllm"]
    flags: Annotated[list[str], BeforeValidator(_split), AfterValidator(_check_flags)] = []
    env: dict[Text, str] = {}
    start_seconds: float = Field(default=3600.0, gt=0)
    stall_seconds: float = Field(default=300.0, gt=0)
    max_restarts: int = Field(default=3, ge=0)

    @property
    def tensor_size(self) -> int:
        return self.tensor_parallel or max(1, (self.gpus or 0) // self.pipeline_parallel)

    @property
    def num_gpus(self) -> int:
        return self.tensor_size * self.pipeline_parallel if self.gpus is None else self.gpus

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.num_gpus % (size := self.tensor_size * self.pipeline_parallel):
            raise ValueError(f"gpus must be a multiple of the parallel sizes' product ({size})")
        if "CUDA_VISIBLE_DEVICES" in self.env:
            raise ValueError("leave CUDA_VISIBLE_DEVICES out of env: set gpus")
        words = [*self.command, *self.flags, *self.env, *self.env.values()]
        if "\0" in "".join(words) or "=" in "".join(self.env):
            raise ValueError("a command, flag or variable has a character that it cannot hold")
        return self
