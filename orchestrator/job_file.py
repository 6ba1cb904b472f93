"""Builds a job from a TOML file or a mapping, and overrides such as `--set search.budget=32`."""

import itertools
import os
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from loomwork.clients.errors import JobError
from loomwork.orchestrator.job import Job, Writers
from loomwork.orchestrator.settings.collaborate import without_settings_of
from loomwork.orchestrator.settings.json_source import is_file_name

_JSON_SETTINGS = ("json_schema", "tools")


def load_job(
    source: str | Path | Mapping[str, Any], overrides: Iterable[tuple[str, Any]] = ()
) -> Job:
    """Each override is a dotted key and its value."""
    return _load(Job, source, list(overrides))


def load_writers(source: Path | None, overrides: Iterable[tuple[str, Any]]) -> Writers:
    return _load(Writers, source or {}, list(overrides))


def _load[M: BaseModel](
    kind: type[M], source: str | Path | Mapping[str, Any], overrides: list[tuple[str, Any]]
) -> M:
    data = _from_mapping(source) if isinstance(source, Mapping) else _read(Path(source))
    for key, value in overrides:
        _drop_replaced(data, key, value)
    for key, value in overrides:
        _assign(data, key, value)
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        raise JobError(_describe(error)) from None


def parse_override(text: str) -> tuple[str, Any]:
    """`KEY=VALUE`, where a value that is not TOML is a string."""
    key, equals, value = text.partition("=")
    if not equals:
        raise JobError(f"--set takes KEY=VALUE, not {text!r}")
    try:
        return key.strip(), tomllib.loads(f"value = {value}")["value"]
    except ValueError:  # which a number of thousands of digits raises too
        return key.strip(), value


def _from_mapping(source: Mapping[str, Any]) -> dict[str, Any]:
    """A function stands for a scorer, and for a list of just that one."""
    data: dict[str, Any] = _copied(source)
    scorers = [data["scorer"]] if callable(data.get("scorer")) else data.get("scorer")
    if isinstance(scorers, list):
        data["scorer"] = [{"function": each} if callable(each) else each for each in scorers]
    return data


def _copied(value: Any) -> Any:
    """Not `deepcopy`, which would copy a scorer's model."""
    if isinstance(value, Mapping):
        return {key: _copied(each) for key, each in value.items()}
    return list(map(_copied, value)) if isinstance(value, list | tuple) else value


def _read(path: Path) -> dict[str, Any]:
    try:
        data = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise JobError(f"cannot read the job {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise JobError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise JobError(f"{path} is not valid TOML: {error}") from None
    scorers = data.get("scorer")
    sections = [data.get("search"), *(scorers if isinstance(scorers, list) else ())]
    writers = (data.get(name) for name in ("generator", "prompter"))
    sections += [each.get("collaborate") for each in writers if isinstance(each, dict)]
    for section in (each for each in sections if isinstance(each, dict)):
        for name in ("function", "rubric", "strategy", "svm"):
            is_path = isinstance(file := section.get(name), str) and file[:1] not in ("", ":", "~")
            if is_path and (name != "strategy" or ":" in section[name]):
                section[name] = str(path.parent / section[name])
    for name, setting in itertools.product(("input", "generator", "prompter"), _JSON_SETTINGS):
        if isinstance(table := data.get(name), dict) and is_file_name(table.get(setting)):
            table[setting] = str(path.parent / os.path.expanduser(table[setting]))  # noqa: PTH111
    return data


def _drop_replaced(data: dict[str, Any], key: str, value: Any) -> None:
    """A pair's method or router takes its settings with it, or `--set` could not change it."""
    role, _, part = key.partition(".collaborate.")
    writer = data.get(role)
    pair = writer.get("collaborate") if isinstance(writer, dict) else None
    if part in ("method", "router") and isinstance(pair, dict) and pair.get(part) != value:
        data[role]["collaborate"] = without_settings_of(part, pair)


def _assign(data: dict[str, Any], key: str, value: Any) -> None:
    """`scorer.NAME` means the first scorer's; `scorer.1.NAME` the second's."""
    *sections, name = key.split(".")
    table: Any = data
    if sections[:1] == ["scorer"] and isinstance(scorers := data.setdefault("scorer", []), list):
        sections.pop(0)
        index = int(sections.pop(0)) if sections and sections[0].isdecimal() else 0
        if index > len(scorers):
            raise JobError(f"cannot set {key}: the next new scorer is number {len(scorers)}")
        if index == len(scorers):
            scorers.append({})
        table = scorers[index]
    for section in sections:
        table = table.setdefault(section, {}) if isinstance(table, dict) else None
    if not isinstance(table, dict):
        raise JobError(f"cannot set {key}: that is not a section of the job")
    table[name] = value


def _describe(error: ValidationError) -> str:
    problems: dict[str, str] = {}
    for problem in error.errors():
        place, message = [str(part) for part in problem["loc"]], problem["msg"]
        if place[:1] == ["scorer"]:
            del place[2:3]  # the kind, which pydantic puts after the number
            if place[2:3] == ["questions"]:
                del place[4:5]  # likewise, whether the question is a text or a table
        if problem["type"] == "union_tag_invalid":
            place, message = [*place, "kind"], f"must be one of {problem['ctx']['expected_tags']}"
        elif "chat" in place:  # pydantic reports each member of a union
            place, message = place[: place.index("chat") + 1], 'must be true, false or "auto"'
        elif place == ["scorer"]:
            message = "must be a list: write [[scorer]], with double brackets"
        elif problem["type"] == "model_type":
            message = "must be a section of settings"
        elif problem["type"] == "list_type":
            message = 'must be a list, as in ["..."]'
        message = message.removeprefix("Value error, ").replace("Input should", "must")
        problems[".".join(place)] = message
    return "; ".join(f"{place}: {text}" if place else text for place, text in problems.items())
