"""Loomwork turns a file of prompts into a training set by tree search."""

import importlib
from typing import TYPE_CHECKING, Any

from loomwork.clients.errors import JobError, LoomworkError, RunStopped

if TYPE_CHECKING:
    from loomwork.api import (
        Context,
        Event,
        Job,
        Node,
        Record,
        Report,
        Result,
        Step,
        export,
        gather,
        load_job,
        read_results,
        read_status,
        read_traces,
        read_tree,
        run,
        stream,
    )

__all__ = [
    "Context",
    "Event",
    "Job",
    "JobError",
    "LoomworkError",
    "Node",
    "Record",
    "Report",
    "Result",
    "RunStopped",
    "Step",
    "export",
    "gather",
    "load_job",
    "read_results",
    "read_status",
    "read_traces",
    "read_tree",
    "run",
    "stream",
]


def __getattr__(name: str) -> Any:
    # On first use, so that `loomwork --help` does not wait for aiohttp and pydantic.
    if name not in __all__:
        raise AttributeError(f"module 'loomwork' has no attribute {name!r}")
    return getattr(importlib.import_module("loomwork.api"), name)
