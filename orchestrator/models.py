"""Decides which model plays each role in a job, and connects to them."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from loomwork.clients.errors import JobError, NotServed
from loomwork.clients.http import open_session
from loomwork.clients.model import Model
from loomwork.orchestrator.access import reach
from loomwork.orchestrator.hosting import hosting_for
from loomwork.orchestrator.job import Job
from loomwork.orchestrator.pair import Pair, read_pair
from loomwork.orchestrator.provider import LocalProvider, Order
from loomwork.orchestrator.scorers.answer import AnswerScorer, matching_function
from loomwork.orchestrator.scorers.python import PythonScorer, read_function
from loomwork.orchestrator.settings.models import LoadSettings, ModelSettings
from loomwork.orchestrator.settings.role import SharingSettings


@dataclass(frozen=True)
class Models:
    by_role: dict[str, Model]  # under the names of `Job.roles`
    own_scorers: dict[int, PythonScorer | AnswerScorer]  # those with no model, by number
    roles: dict[Model, ModelSettings]  # each distinct model, with its first role's settings
    pairs: dict[str, Pair | None]  # as `by_role`

    def as_served[S: ModelSettings](self, role: str, settings: S) -> S:
        """A role's settings, with what its servers and files have settled."""
        if shares_generator(settings):
            return settings
        model, pair = self.by_role[role], self.pairs[role]
        found = {"collaborate": pair.settings} if pair else {"model": model.name}
        # Like all that says how a model is reached, they belong to its first role.
        is_first = role == next(name for name, each in self.by_role.items() if each is model)
        weights = model.weights if is_first else None
        return settings.model_copy(update={"quantize": model.quantize, "weights": weights, **found})


def shares_generator(role: ModelSettings) -> bool:
    return isinstance(role, SharingSettings) and role.shares_generator


async def with_default_model(job: Job, provider: LocalProvider) -> Job:
    if job.generator.model or job.generator.servers or "generator" not in job.roles:
        return job
    generator = job.generator.model_copy(update={"model": await provider.default_model()})
    return job.model_copy(update={"generator": generator})


@asynccontextmanager
async def open_models(job: Job, provider: LocalProvider, log_file: Path) -> AsyncIterator[Models]:
    """Roles with the same model and servers share one `Model`, with the first one's settings."""
    roles = {name: job.generator if shares_generator(r) else r for name, r in job.roles.items()}
    pairs = {name: read_pair(role) for name, role in roles.items()}
    local = [(r, pairs[name]) for name, r in roles.items() if not (r.servers or r.launch)]
    for name, pair in pairs.items():
        if pair:  # to its server, a pair is one more model
            roles[name] = roles[name].model_copy(update={"model": pair.name})
    firsts: dict[object, str] = {}
    owners = {name: firsts.setdefault(_identity(role), name) for name, role in roles.items()}
    distinct = {name: roles[name] for name in firsts.values()}
    for name, role in roles.items():
        _check_same_access(name, role, owners[name], roles[owners[name]])
        if role.launch and (role.quantize or role.device_map):
            raise JobError(
                f"{name}: quantize and device_map are for the local process; "
                "give vLLM's own options in launch.flags"
            )
    python = {i: scorer for i, scorer in enumerate(job.scorer) if scorer.kind == "python"}
    functions = {i: read_function(each) for i, each in python.items() if not each.passed}
    python |= {i: function.settings for i, function in functions.items()}
    answers = {i: scorer for i, scorer in enumerate(job.scorer) if scorer.kind == "answer"}
    functions |= {i: matching_function(each) for i, each in answers.items()}
    order = Order(
        launches={name: role for name, role in distinct.items() if role.launch},
        local=hosting_for(local, job.local.cache_gib),
        functions=functions,
        passed={i: each for i, each in python.items() if each.passed},
    )
    async with open_session() as session:
        # Remote servers first: a wrong URL shows in a moment, and a model loads for a while.
        remote = {name: role for name, role in distinct.items() if role.servers}
        models = {}
        for name, role in remote.items():
            try:
                has_key = _has_default_key(role, remote.values())
                models[name] = await reach(role, session, [], has_key)
            except NotServed as error:
                if not pairs[name]:
                    raise
                raise JobError(
                    f"{error}. That name stands for the settings in [{name}.collaborate]: "
                    "start the server with the same ones, by `loomwork serve --job`"
                ) from None
        async with provider.start(order, log_file) as started:
            for name, role in distinct.items():
                if not role.servers:
                    urls = started.launches[name] if role.launch else started.local_urls
                    models[name] = await reach(role, session, urls)
            for name, role in roles.items():
                if role.quantize and role.quantize != (model := models[owners[name]]).quantize:
                    raise JobError(
                        f"quantize is {role.quantize}, but {model.name} is not served so"
                    )
            yield Models(
                {name: models[owner] for name, owner in owners.items()},
                {i: PythonScorer(each, started.functions[i]) for i, each in python.items()}
                | {i: AnswerScorer(each, started.functions[i]) for i, each in answers.items()},
                {models[name]: role for name, role in distinct.items()},
                pairs,
            )


def _check_same_access(name: str, role: ModelSettings, owner: str, first: ModelSettings) -> None:
    for setting in sorted(ModelSettings.model_fields.keys() - LoadSettings.model_fields.keys()):
        default = ModelSettings.model_fields[setting].default
        if getattr(role, setting) not in (default, getattr(first, setting)):
            raise JobError(f"{name} has the model and servers of {owner}, so set {setting} there")


def _has_default_key(role: ModelSettings, remote_roles: Iterable[ModelSettings]) -> bool:
    """One provider's key must not go to another, so it is for the first role's hosts alone."""
    own, first = (
        {urlsplit(url).hostname for url in each.servers}
        for each in (role, next(iter(remote_roles)))
    )
    return own <= first


def _identity(role: ModelSettings) -> object:
    if role.launch:
        return role.model, role.launch.model_dump_json(), role.dtype, role.trust_remote_code
    return role.model, *role.servers
