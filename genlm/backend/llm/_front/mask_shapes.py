"""Tells a mask of integers from a list of token ids, as which it would be read wrongly."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


def refuse_integer_mask(ids: Any, name: str, width: int, padded_width: int, max_size: int) -> None:
    """Raise if `ids` is shaped like a 0/1 or bit-packed mask over about `width` tokens."""
    smallest = int(0.98 * width)  # a mask may leave out the added tokens
    is_array = isinstance(ids, np.ndarray | torch.Tensor)
    if not is_array and not isinstance(ids, list | tuple):
        return
    if not max(3, smallest // 32) <= (math.prod(ids.shape) if is_array else len(ids)) <= max_size:
        return
    if isinstance(ids, torch.Tensor):
        if ids.is_floating_point():
            return
        ids = ids.cpu().numpy()
    elif not is_array:
        if isinstance(ids[0], torch.Tensor):
            ids = [item.tolist() if isinstance(item, torch.Tensor) else item for item in ids]
        if not (isinstance(ids[0], int | np.integer) and _may_be_mask(ids)):
            return
    values = np.asarray(ids).ravel()
    if values.dtype.kind in "iu" and _is_mask(values, smallest, padded_width + 128):
        raise ValueError(
            f"{name} looks like a mask of integers, which would be read as token ids. Give the "
            "ids, each once, or for allowed a boolean mask (`mask != 0`). A packed int32 mask, as "
            "from llguidance or xgrammar, goes in bitmask="
        )


def _may_be_mask(ids: Any) -> bool:
    """Spares most lists of ids the conversion to an array."""
    return ids.count(0) > 1 or ids.count(1) > 1 or -1 in ids


def _is_mask(values: NDArray[Any], smallest: int, largest: int) -> bool:
    zeros = len(values) - np.count_nonzero(values)
    lowest = values.min()
    if 2 * zeros > len(values) or (lowest >= 0 and values.max() <= 1):
        return True
    bits = min(8 * values.itemsize, 32)
    if not smallest - bits < len(values) * bits <= largest:
        return False
    repeats = values.itemsize <= 4 and len(np.unique(values)) < len(values)
    return bool(repeats or zeros > 1 or lowest < 0)
