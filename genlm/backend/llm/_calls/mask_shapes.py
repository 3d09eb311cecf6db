"""Refuses a mask of integers that is given where token ids are expected.

It would silently be read as ids. Ids may repeat and may be padded, so only what has both a mask's
size and its values is refused.
"""

from collections.abc import Sized

import numpy as np
import torch
from numpy.typing import NDArray

_WORD_BITS = 32
# The fewest tokens of a real model. A list that could be a mask for as many is hardly one of ids.
_REAL_VOCABULARY = 16_000


def refuse_integer_mask(ids: object, name: str, width: int, padded_width: int) -> None:
    """Raise if `ids` has a 0 or a 1 for each of about `width` tokens."""
    size = _length(ids)
    if not (_covers(size, width, padded_width) or _REAL_VOCABULARY <= size <= 2 * padded_width):
        return
    values = _integers(ids)
    if values is None or values.min() < 0:
        return
    if values.max() <= 1 or (values.itemsize == 1 and len(np.unique(values)) <= 2):
        raise _error(name)


def refuse_packed_mask(allowed: object, width: int, padded_width: int) -> None:
    """Raise if `allowed` has a bit for each of about `width` tokens, in bytes or 32-bit words."""
    size, item_size = _length(allowed), getattr(allowed, "itemsize", None)
    bits = 8 if item_size == 1 else _WORD_BITS
    if not _covers(size * bits, width, padded_width) or (values := _integers(allowed)) is None:
        return
    if values.min() < 0 or values.max() >= width:
        is_mask = True  # no ids in any case
    elif bits == 8:
        is_mask = len(np.unique(values)) < size
    else:
        is_mask = (item_size == 4 or width >= _REAL_VOCABULARY) and _is_sparse_mask(values)
    if is_mask:
        raise _error("allowed")


def _is_sparse_mask(words: NDArray[np.integer]) -> bool:
    """Whether these are mostly zeros, and not in the way of ids with padding at one end."""
    used = np.flatnonzero(words)
    if not 0 < 2 * len(used) < len(words):
        return False
    is_padded = used[-1] == len(used) - 1 or used[0] == len(words) - len(used)
    has_single_bits = not (words[used] & (words[used] - 1)).any()
    return has_single_bits or not is_padded


def _covers(size: int, width: int, padded_width: int) -> bool:
    """Whether a mask may have this size. It may leave out added tokens, or include padding."""
    return 0.9 * width <= size <= 1.25 * padded_width


def _length(ids: object) -> int:
    is_flat = isinstance(ids, list | tuple) or getattr(ids, "ndim", None) == 1
    return len(ids) if is_flat and isinstance(ids, Sized) else 0


def _integers(ids: object) -> NDArray[np.integer] | None:
    """The values as an array, or None if they are no integers or plainly no mask."""
    if isinstance(ids, torch.Tensor):
        ids = None if ids.is_floating_point() else ids.cpu().numpy()
    elif isinstance(ids, list | tuple):
        if isinstance(ids[0], torch.Tensor):
            ids = [item.tolist() if isinstance(item, torch.Tensor) else item for item in ids]
        start = ids[:64]
        if not all(isinstance(item, int | np.integer) for item in start):
            return None
        if len(set(start)) == len(start):  # spares most lists of ids the conversion
            return None
    values = np.asarray(ids)
    return values if values.dtype.kind in "iu" else None


def _error(name: str) -> ValueError:
    return ValueError(
        f"{name} looks like a mask of integers, which would be read as token ids. Give the "
        "ids, each once, or for allowed a boolean mask (`mask != 0`). A packed int32 mask, as "
        "from llguidance or xgrammar, goes in bitmask="
    )
