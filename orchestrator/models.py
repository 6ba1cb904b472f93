"""Decides which model plays each role in a job, and connects to them."""

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from loomwork.clients.errors import JobError
from loomwork.clients.http import Transport, open_session
from loomwork.clients.model import Model, connect
from loomwork.clients.pool import Patience
from loomwork.clients.tokenizer import ChatFrame
from loomwork.orchestrator.job import API_KEY_VARIABLE, Chat, Job, LoadSettings, ModelSettings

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
            if role.servers:
                transports = [
                    Transport(session, url, api_key(role.api_key_env)) for url in role.servers
                ]
            else:
                local_url = local_url or await stack.enter_async_context(
                    provider.serve(_local_models(roles), job.local.cache_gib, log_file)
                )
                transports = [Transport(session, local_url)]
            patience = Patience(role.timeout_seconds, role.outage_seconds)
            models[key] = await connect(role.model, transports, patience, role.max_in_flight)
        for key, role in zip(keys, roles, strict=True):
            if role.quantize and role.quantize != (model := models[key]).quantize:
                raise JobError(f"quantize is {role.quantize}, but {model.name} is not served so")
        yield Models(models[keys[0]], [models[key] for key in keys[1:]])


async def resolve_chat(model: Model, chat: Chat, setting: str) -> ChatFrame | None:
    """The model's chat framing if it is to be used."""
    frame = await model.tokenizer.chat_frame() if chat else None
    if chat is True and frame is None:
        raise JobError(f"{setting} is true, but {model.name} has no chat template")
    return frame


def api_key(variable: str = API_KEY_VARIABLE) -> str:
    key = os.environ.get(variable, "").strip()
    if not key and variable != API_KEY_VARIABLE:
        # Not quoted, in case it is the key itself.
        raise JobError("api_key_env must be the name of an environment variable that is set")
    if not key.isprintable():
        raise JobError(f"the key in {variable} has a control character in it")
    return key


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
