"""The dataset card that goes with an export. It is made to be published."""

import json
from importlib.metadata import version
from pathlib import Path, PurePath
from typing import Any

from loomwork.clients.text import counted
from loomwork.orchestrator.exports.options import Options, flag
from loomwork.orchestrator.exports.report import Report
from loomwork.orchestrator.job import Job
from loomwork.orchestrator.settings.models import ModelSettings

# How a model was reached and where things ran is nobody else's business.
_PRIVATE = ModelSettings.model_fields.keys() - {"model", "quantize", "dtype", "context_tokens"}
_PRIVATE |= {"local", "limits", "cluster", "metrics", "shard", "workers", "concurrency", "gpus"}
_PATHS = ("function", "rubric", "strategy", "svm")
_MODELS = ("model", "large", "untuned")


def card_for(file: Path, options: Options, jobs: list[Job], report: Report) -> str:
    lines = [
        "---",
        "tags: [synthetic, loomwork]",
        "configs:",
        "- config_name: default",
        f"  data_files: {json.dumps(file.name)}",
        "---",
        "",
        f"# A dataset in the {options.format} format",
        "",
        f"Loomwork {version('loomwork')} made {counted(report.examples, 'example')} from "
        f"{counted(report.rows, 'row')}. Any scores and labels come from the scorers below.",
        "",
        *(f"- {line}" for line in report.findings()),
    ]
    settings = [json.dumps(_public(job.model_dump()), indent=2, ensure_ascii=False) for job in jobs]
    given = json.dumps({flag(name): value for name, value in options.given.items()})
    # No line of such JSON begins with a backtick, so no text in it can end its fence.
    for title, text in [
        ("Options of the export", given),
        *(("Job", s) for s in dict.fromkeys(settings)),
    ]:
        lines += ["", f"## {title}", "", "```json", text, "```"]
    return "\n".join(lines) + "\n"


def _public(value: Any, name: str = "") -> Any:
    if name in ("json_schema", "tools", "chat_template_kwargs"):  # their keys are not settings
        return value
    if name in ("options", "extra_body"):  # their texts may be paths or keys
        return {key: each for key, each in value.items() if isinstance(each, int | float)}
    if isinstance(value, dict):
        shown = (key for key, each in value.items() if key not in _PRIVATE and each is not None)
        return {key: _public(value[key], key) for key in shown}
    if isinstance(value, list):
        return list(map(_public, value))
    if isinstance(value, str) and (name in _PATHS or (name in _MODELS and _is_folder(value))):
        return PurePath(value).name
    return value


def _is_folder(model: str) -> bool:
    """A name on the hub is `owner/name`."""
    return model.startswith(("/", ".", "~")) or model.count("/") > 1
