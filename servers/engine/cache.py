"""How a layer's keys and values lie in memory: a row for each slot and head, in pages."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_PAGE_SLOTS = 32


def new_cache(keys_values: Tensor, num_slots: int) -> Tensor:
    """For a layer with such keys and values for one token: key heads, and then value heads."""
    num_heads, size = keys_values.shape
    return keys_values.new_empty(-(-num_slots // _PAGE_SLOTS) * _PAGE_SLOTS * num_heads, size)


def rows_of(slots: NDArray[np.int64], heads: NDArray[np.int64], num_key_heads: int) -> Any:
    """Within a page, a head's rows lie together, since attention reads a head at a time."""
    return slots + (slots // _PAGE_SLOTS * (2 * num_key_heads - 1) + heads) * _PAGE_SLOTS


def write(cache: Tensor, rows: Tensor, keys_values: Tensor) -> None:
    _widened(cache).index_put_((rows,), _widened(keys_values))


def _widened(heads: Tensor) -> Tensor:
    """The same bytes in fewer elements, since an indexed copy moves one element at a time."""
    return heads if heads.shape[-1] % 8 else heads.view(torch.complex128)
