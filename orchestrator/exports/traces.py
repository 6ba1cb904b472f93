"""The traces of pairs, from several run folders."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from loomwork.clients.errors import JobError
from loomwork.orchestrator.exports.runs import distinct
from loomwork.orchestrator.store.reader import read_undecoded_traces


def traces_in(folders: Sequence[Path]) -> Iterator[dict[str, Any]]:
    """With `tokens` left as JSON. A folder that is named twice is read once."""
    for folder in distinct(folders):
        trace = None
        for trace in read_undecoded_traces(folder):
            yield {"run": folder.resolve().name} | trace
        if trace is None:
            raise JobError(
                f"{folder} has no traces: they come from the finished rows that a pair wrote "
                "with trace = true"
            )
