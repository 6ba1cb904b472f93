"""Which of the input's rows belong to a run, when several runs share one input."""

import re
from typing import NamedTuple, Self


class Shard(NamedTuple):
    """Rows are dealt in turn, so that shards are alike and rows can be added at the end."""

    number: int = 0
    num_shards: int = 1

    @classmethod
    def parse(cls, text: str) -> Self:
        found = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
        if not found or int(found[1]) >= int(found[2]):
            raise ValueError(f"must be I/N with I from 0 to N - 1, as in 0/4, not {text!r}")
        return cls(int(found[1]), int(found[2]))

    def __str__(self) -> str:
        return f"{self.number}/{self.num_shards}"

    def has(self, row: int) -> bool:
        return row % self.num_shards == self.number

    def share_of(self, num_rows: int) -> int:
        return len(range(self.number, num_rows, self.num_shards))
