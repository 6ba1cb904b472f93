"""A step's layout as one array of integers, which reaches the GPU in one copy.

| Section     | Holds                                                                      |
| columns     | `width` token ids, positions, slots, first sources and ends of sources     |
| count       | the number of tiles                                                        |
| tiles       | first query, queries, first key, keys, first key's position, first row     |
| sources     | the rows of partial results that make up each token's attention            |
| keys        | the slots of each part's keys                                              |

A tile is some of a part's queries against some of its keys, and gives a row for each query. Firsts
and ends of sources and keys are indexes into the whole array. Padding has slot -1 and no sources.
"""

import struct
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from loomwork.servers.engine.partition import Layout

# A step with fewer tiles would leave much of a GPU idle, so long runs of keys are divided.
FILLING_TILES = 64
_MIN_TILE_KEYS = 128


class Table(NamedTuple):
    values: NDArray[np.int32]
    width: int
    num_tiles: int
    num_rows: int


def tabulate(layout: Layout, width: int, tile_queries: int) -> Table:
    """`width` is the number of tokens with padding."""
    parts, num_tokens = layout.parts, len(layout.slots)
    sizes = [(p.queries.start, len(p.queries), len(p.slots), p.first_position) for p in parts]
    starts, num_queries, num_keys, positions = np.array(sizes).T
    num_down = -(-num_queries // tile_queries)
    share = int(num_down @ num_keys) // FILLING_TILES
    tile_keys = (share // _MIN_TILE_KEYS + 1) * _MIN_TILE_KEYS
    part, place = _count_out(num_down * -(-num_keys // tile_keys))
    across, down = np.divmod(place, num_down[part])
    across, down = across * tile_keys, down * tile_queries
    first_queries = starts[part] + down
    heights = np.minimum(num_queries[part] - down, tile_queries)

    tile, offset = _count_out(heights)
    owners = first_queries[tile] + offset  # of each row
    num_sources = np.bincount(owners, minlength=width)
    first_source = 5 * width + 1 + 6 * len(part)
    source_ends = first_source + num_sources.cumsum()
    tiles = [
        first_queries,
        heights,
        source_ends[-1] + (num_keys.cumsum() - num_keys)[part] + across,
        np.minimum(num_keys[part] - across, tile_keys),
        positions[part] + across,
        heights.cumsum() - heights,
    ]
    columns = np.zeros((5, width), np.int32)
    columns[2:] = np.full(width, -1), source_ends - num_sources, source_ends
    columns[:3, :num_tokens] = layout.token_ids, layout.positions, layout.slots
    # Twice as fast as numpy is with a list.
    keys = b"".join(struct.pack(f"{len(p.slots)}i", *p.slots) for p in parts)
    sections = [columns, np.array(len(part)), np.stack(tiles, 1), owners.argsort(kind="stable")]
    values = np.concatenate([*sections, np.frombuffer(keys, np.int32)], None, dtype=np.int32)
    return Table(values, width, len(part), len(owners))


def _count_out(counts: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each index as often as its count, and beside it 0, 1, 2 and so on."""
    indexes = np.repeat(np.arange(len(counts)), counts)
    return indexes, np.arange(len(indexes)) - (counts.cumsum() - counts)[indexes]
