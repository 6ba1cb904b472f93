"""Decides which model plays each role in a job, and connects to them."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from loomwork.clients.errors import JobError
from loomwork.clients.http import open_session
from loomwork.clients.model import Model
from loomwork.orchestrator.access import reach
from loomwork.orchestrator.job import Job
from loomwork.orchestrator.settings.models import LoadSettings, ModelSettings

S = TypeVar("S", bound=ModelSettings)


class LocalProvider(Protocol):
    """Runs models on this machine. The front door supplies it."""

    async def default_model(self) -> str: ...

    def serve(
        self, models: Mapping[str, LoadSettings], cache_gib: float | None, log_file: Path
    ) -> AbstractAsyncContextManager[str]:
        """Serve each named model, at the URL that this yields."""


@dataclass(frozen=True)
class Models:
    generator: Model
    judges: list[Model]  # one for each scorer
    roles: dict[Model, ModelSettings]


def shares_generator(scorer: ModelSettings) -> bool:
    return scorer.model is None and not scorer.servers


def as_served(settings: S, model: Model) -> S:
    return settings.model_copy(update={"model": model.name, "quantize": model.quantize})


async def with_default_model(job: Job, provider: LocalProvider) -> Job:
    if job.generator.model or job.generator.servers:
        return job
    generator = job.generator.model_copy(update={"model": await provider.default_model()})
    return job.model_copy(update={"generator": generator})


@asynccontextmanager
async def open_models(job: Job, provider: LocalProvider, log_file: Path) -> AsyncIterator[Models]:
    """Roles with the same model and servers share one `Model`, with the first one's settings."""
    roles: list[ModelSettings] = [job.generator]
    roles += [job.generator if shares_generator(scorer) else scorer for scorer in job.scorer]
    keys = [(role.model, *role.servers) for role in roles]
    models: dict[tuple[str | None, ...], Model] = {}
    async with AsyncExitStack() as stack:
        session = await stack.enter_async_context(open_session())
        local_url = ""
        # Remote servers first: a wrong URL shows in a moment, and a model loads for a while.
        for key, role in sorted(
            zip(keys, roles, strict=True), key=lambda pair: not pair[1].servers
        ):
            if key in models:
                continue
            if not role.servers:
                local_url = local_url or await stack.enter_async_context(
                    provider.serve(_local_models(roles), job.local.cache_gib, log_file)
                )
            models[key] = await reach(role, session, [] if role.servers else [local_url])
        for key, role in zip(keys, roles, strict=True):
            if role.quantize and role.quantize != (model := models[key]).quantize:
                raise JobError(f"quantize is {role.quantize}, but {model.name} is not served so")
        yield Models(
            models[keys[0]],
            [models[key] for key in keys[1:]],
            {models[k]: r for k, r in reversed(list(zip(keys, roles, strict=True)))},
        )


def _local_models(roles: list[ModelSettings]) -> dict[str, LoadSettings]:
    """A model is loaded once, with the settings that any of its roles gives."""
    given: dict[str, dict[str, Any]] = {}
    for role in roles:
        if role.model and not role.servers:
            merged = given.setdefault(role.model, {})
            own = role.model_dump(include=set(LoadSettings.model_fields), exclude_defaults=True)
            # Leaving this one out is a choice too: it asks for the whole weights.
            for name, value in (own | {"quantize": role.quantize}).items():
                if merged.setdefault(name, value) != value:
                    raise JobError(f"{role.model} is given two values of {name}")
    return {model: LoadSettings(**settings) for model, settings in given.items()}
