"""Watches for JSON Lines that `datasets` may refuse: it takes its types from a file's start."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

_FIRST_BYTES = 10 * 2**20


def watched_lines(examples: Iterable[dict[str, Any]], notes: list[str]) -> Iterator[bytes]:
    encode, size, last = msgspec.json.Encoder().encode, 0, None
    known: set[tuple[str, type]] | None = set()
    for example in examples:
        if known is not None and (shape := (*example, *map(type, example.values()))) != last:
            last = shape
            found = {(name, type(each)) for name, each in example.items() if each is not None}
            if size > _FIRST_BYTES and (late := sorted(name for name, _ in found - known)):
                notes.append(
                    f"the column {late[0]!r} appears or changes its type after the first 10 MiB, "
                    "which `datasets` may refuse; write .parquet instead"
                )
                known = None
            else:
                known |= found
        size += len(line := encode(example) + b"\n")
        yield line
