"""Which job a folder's run goes on with. Old and new results must come from the same one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from loomwork.clients.errors import JobError, NotServed, RunStopped, Unreachable
from loomwork.orchestrator.job import Job
from loomwork.orchestrator.models import shares_generator
from loomwork.orchestrator.settings.models import ModelSettings

# These say how a model is reached, and nothing about what it is asked.
_MAY_CHANGE = ModelSettings.model_fields.keys() - {"model", "quantize", "context_tokens"}
# A Python scorer is known by its source and its name, wherever the file now is.
_MAY_CHANGE |= {"function", "workers", "concurrency", "gpus"}
_MAY_CHANGE |= {"rubric", "svm"}  # likewise, by what they hold
_MAY_CHANGE |= {"draft_tokens"}
_MAY_CHANGE |= {"format", "quotes", "split", "subset"}  # the rows themselves are compared
_MAY_CHANGE |= {"collaborate"}  # it is compared as a section of its own
# What a role's servers settle. `weights` may change, since setting it is how a check is overruled.
_SERVED = ("model", "quantize", "weights")
_UNSET: dict[str, str | None] = dict.fromkeys([*_SERVED, "top_k", "source_hash"])
_UNSET |= dict.fromkeys(["chat", "method"], "auto")


def continued(job: Job, stored: Job) -> Job:
    """`job`, with the choices that it leaves open made as they were when the run began."""
    new, old = job.model_dump(), stored.model_dump()
    if len(job.scorer) != len(stored.scorer):
        raise _changed([f"it had {len(stored.scorer)} scorers and now has {len(job.scorer)}"])
    for i, (scorer, was) in enumerate(zip(job.scorer, old["scorer"], strict=True)):
        if scorer.kind != was["kind"]:
            raise _changed([f"scorer.{i}.kind was {was['kind']!r} and is now {scorer.kind!r}"])
        if scorer.kind == "python":
            _check_function(f"scorer.{i}.", was, new["scorer"][i])
            if scorer.passed and scorer.source_hash != was["source_hash"]:
                hint = f"if it scores as before, give it source_hash = {was['source_hash']!r}"
                raise _changed([f"the function of scorer.{i} has changed ({hint})"])
            new["scorer"][i]["passed"] = was["passed"] = scorer.passed
        elif scorer.kind == "answer" or stored.generator.collaborate:
            continue  # it has no `model`, or that is only half of it
        # The same judge may be written as the generator or by name.
        elif shares_generator(scorer) and was["model"] == stored.generator.model:
            was |= dict.fromkeys(_SERVED)
        elif not shares_generator(scorer) and was["model"] is None:
            was |= {name: old["generator"][name] for name in _SERVED}

    sections = [("", old, new)]
    sections += [(f"{name}.", old[name], new[name]) for name in ("input", "generator", "search")]
    if job.prompter and stored.prompter:
        sections.append(("prompter.", old["prompter"], new["prompter"]))
    elif job.prompter or stored.prompter:
        raise _changed(["a prompter was added or removed"])
    for prefix, was, now in sections[:]:
        if was.get("collaborate") and now["collaborate"]:
            sections.append((f"{prefix}collaborate.", was["collaborate"], now["collaborate"]))
            _check_function(*sections[-1])
        elif was.get("collaborate") or now.get("collaborate"):
            raise _changed([f"{prefix}collaborate was added or removed"])
    was, name = stored.search.strategy, job.search.strategy.rpartition(":")[2]
    if job.search.is_own and was.endswith(f":{name}"):  # known by its source, as a scorer is
        old["search"]["strategy"] = job.search.strategy
    sections += [(f"scorer.{i}.", old["scorer"][i], s) for i, s in enumerate(new["scorer"])]
    changes = [prefix + change for prefix, was, now in sections for change in _merge(was, now)]
    if changes:
        raise _changed(changes)
    return Job.model_validate(new)


@contextmanager
def awaiting_servers(job: Job, stored: Job | None) -> Iterator[None]:
    """Servers that this run has used are no mistake in the job, so their absence is an outage."""
    try:
        yield
    except (Unreachable, NotServed) as error:
        if stored and _servers_of(job) <= _servers_of(stored):
            raise RunStopped(str(error)) from None
        raise


def _servers_of(job: Job) -> set[str]:
    return {url for role in job.roles.values() for url in role.servers}


def _check_function(prefix: str, was: dict[str, Any], now: dict[str, Any]) -> None:
    names = {each["function"].rpartition(":")[2] for each in (was, now) if each["function"]}
    if len(names) > 1:
        raise _changed([f"{prefix}function was {was['function']!r}"])


def _merge(was: dict[str, Any], now: dict[str, Any]) -> list[str]:
    changes = []
    for name, value in now.items():
        if name in _UNSET and value == _UNSET[name]:
            now[name] = was[name]
        elif name in _MAY_CHANGE or name in Job.model_fields.keys() - {"seed"}:
            continue
        elif name == "rubric_text" and value != was[name]:
            changes.append("rubric has another text")
        elif value != was[name]:
            changes.append(f"{name} was {was[name]!r} and is now {value!r}")
    return changes


def _changed(changes: list[str]) -> JobError:
    return JobError(
        f"this folder holds a run of another job: {'; '.join(changes)}. "
        "Undo the change to resume it, or give a new --out"
    )
