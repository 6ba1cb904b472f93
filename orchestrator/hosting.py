"""What one local process holds: models, each loaded once, and the pairs that they form."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from loomwork.clients.errors import JobError
from loomwork.orchestrator.job import Writers
from loomwork.orchestrator.pair import Pair, read_pair
from loomwork.orchestrator.settings.models import LoadSettings, ModelSettings


@dataclass(frozen=True)
class Hosting:
    models: dict[str, LoadSettings]
    pairs: list[Pair] = field(default_factory=list)
    cache_gib: float | None = None  # of each model, on each of its devices


def hosting_for(
    roles: Iterable[tuple[ModelSettings, Pair | None]], cache_gib: float | None
) -> Hosting:
    """A model is loaded with the settings that any of its roles gives."""
    given: dict[str, dict[str, Any]] = {}
    pairs = {}
    for role, pair in roles:
        if pair:
            pairs[pair.name] = pair
        own = role.model_dump(include=set(LoadSettings.model_fields), exclude_defaults=True)
        own["quantize"] = role.quantize  # leaving it out is a choice too: the whole weights
        for model in pair.members if pair else filter(None, [role.model]):
            merged = given.setdefault(model, {})
            for name, value in own.items():
                if merged.setdefault(name, value) != value:
                    raise JobError(f"{model} is given two values of {name}")
    models = {model: LoadSettings(**settings) for model, settings in given.items()}
    return Hosting(models, list(pairs.values()), cache_gib)


def hosting_to_serve(
    models: Iterable[str], job: Writers | None, loading: LoadSettings, cache_gib: float | None
) -> Hosting:
    """The models, and the job's pairs even if it names servers for them: this is one of those."""
    roles: list[tuple[ModelSettings, Pair | None]] = []
    if job:
        writers = filter(None, [job.generator, job.prompter])
        if not (roles := [(role, read_pair(role)) for role in writers if role.collaborate]):
            raise JobError("serve takes a job for its [generator.collaborate], and this has none")
        cache_gib = cache_gib or job.local.cache_gib
    roles += [(ModelSettings.model_construct(model=name), None) for name in models]
    if not roles:
        raise JobError("name a model to serve, or give --job for a collaborating pair")
    given = loading.model_dump(exclude_defaults=True)
    return hosting_for([(role.model_copy(update=given), pair) for role, pair in roles], cache_gib)
