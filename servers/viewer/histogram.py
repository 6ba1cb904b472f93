"""The spread of the rows' scores."""

import math
import sqlite3
from itertools import pairwise
from typing import Any

# The list's filter has the same condition, so a bin always lists as many rows as it counts.
IN_RANGE = "score >= :low AND score < :high"

_MIN_BINS, _MAX_BINS = 10, 30
_OUTLIER_SHARE = 0.005


def histogram(db: sqlite3.Connection) -> dict[str, Any] | None:
    """The outer bins are open, so that a few outliers do not squeeze the rest into one."""

    def count_between(low: float, high: float) -> int:
        query = f"SELECT count(*) FROM entries WHERE {IN_RANGE}"
        return int(db.execute(query, {"low": low, "high": high}).fetchone()[0])

    def ranked(rank: int) -> float:
        query = "SELECT score FROM entries WHERE score NOT NULL ORDER BY score LIMIT 1 OFFSET ?"
        return float(db.execute(query, (rank,)).fetchone()[0])

    if not (count := count_between(-math.inf, math.inf)):
        return None
    num_outliers = int(count * _OUTLIER_SHARE)
    num_bins = min(_MAX_BINS, max(_MIN_BINS, count))
    edges = _round_edges(ranked(num_outliers), ranked(count - 1 - num_outliers), num_bins)
    least, most = ranked(0), ranked(count - 1)
    edges[0] = edges[0] if least >= edges[0] else -math.inf
    edges[-1] = edges[-1] if most < edges[-1] else math.inf
    return {
        "least": least,
        "median": ranked((count - 1) // 2) / 2 + ranked(count // 2) / 2,
        "most": most,
        # An infinite edge becomes null in JSON.
        "bins": [
            {"low": low, "high": high, "count": count_between(low, high)}
            for low, high in pairwise(edges)
        ],
    }


def _round_edges(low: float, high: float, max_bins: int) -> list[float]:
    least_width = high / max_bins - low / max_bins  # dividing first cannot overflow
    if least_width <= max(abs(high) * 1e-9, 1e-300):  # the scores are as good as equal
        least_width = max(abs(high) / 1000, 0.1)
    exponent = math.floor(math.log10(least_width))
    digit = next((d for d in (1, 2, 5) if float(f"{d}e{exponent}") >= least_width), 10)
    width = float(f"{digit}e{exponent}")
    first, last = math.floor(low / width), math.floor(high / width) + 1
    margin = max(0, _MIN_BINS - (last - first)) // 2
    # By way of text, so that 3 * 0.1 is 0.3.
    return [float(f"{n * digit}e{exponent}") for n in range(first - margin, last + margin + 1)]
