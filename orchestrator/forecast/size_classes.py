"""Picks the few rows to measure, so that a dry run takes no longer than reading its input."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

_RATIO = 1.1  # of the longest row in a class to the shortest
_KEPT_FIRST = 3


@dataclass
class SizeClass:
    count: int = 0
    first: list[Any] = field(default_factory=list)
    # In all, and then in each column, since one may be sent more often than another.
    longest: dict[int, tuple[int, Any]] = field(default_factory=dict)
    num_bytes: int = 0  # of all its rows, as JSON

    @property
    def samples(self) -> list[Any]:
        rows = [*self.first, *(row for _, row in self.longest.values())]
        return list({id(row): row for row in rows}.values())

    @property
    def most_bytes(self) -> int:
        return self.longest[0][0]


class SizeClasses:
    def __init__(self, named: frozenset[str]) -> None:
        """Only the `named` columns make a prompt longer."""
        self._named = named
        self._classes: dict[int, SizeClass] = {}

    def add(self, row: Any) -> None:
        used = [row.get(name) for name in self._named] if isinstance(row, dict) else ()
        sizes = list(map(len, map(msgspec.json.encode, used)))
        size = 1 + sum(sizes)
        number = int(math.log(size, _RATIO))
        found = self._classes.get(number) or self._classes.setdefault(number, SizeClass())
        found.count += 1
        found.num_bytes += len(msgspec.json.encode(row))
        if len(found.first) < _KEPT_FIRST:
            found.first.append(row)
        for i, each in enumerate([size, *sizes]):
            if i not in found.longest or each > found.longest[i][0]:
                found.longest[i] = each, row

    def __iter__(self) -> Iterator[SizeClass]:
        return iter(self._classes.values())
