"""Packs callers' contexts. A stem that is in use is only compared, and not packed again."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .._seam.recent import Recent
from .._seam.tokens import TOKEN_BYTES, Tokens, outline, stem_length
from .validation import TokenIds, pack_counted

_NAME = "the context"
_SAMPLED = 16  # how many of a list's ids are taken from all over its stem, and from the stem's end
_INTEGER_TENSORS = {torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}


class _Seen(NamedTuple):
    """A stem, and the same tokens in the form in which a caller gave them."""

    stem: bytes
    given: bytes | list[int]


class ContextPacker:
    """Gives equal stems the same `bytes` object. Used from every caller's thread.

    A sample of a context finds the stem that it may have. All of its tokens are then compared with
    that stem's, so a caller is free to change or reuse its lists and arrays.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit  # ids lie below this
        self._stems: Recent[bytes] = Recent()  # by themselves
        self._seen: Recent[_Seen] = Recent()  # by a sample

    def pack(self, ids: TokenIds) -> Tokens:
        """Pack what `count_ids` has accepted."""
        cut = stem_length(len(ids))
        if not cut:
            return Tokens.of(pack_counted(ids, _NAME, self._limit))
        if isinstance(ids, torch.Tensor) and ids.dtype in _INTEGER_TENSORS:
            ids = ids.cpu().numpy()
        if type(ids) is np.ndarray and ids.dtype.kind in "iu":
            stem = self._stem_of_array(ids[:cut])
        else:
            ids = ids.tolist() if isinstance(ids, np.ndarray | torch.Tensor) else ids
            ids = ids if type(ids) is list else list(ids)
            stem = self._stem_of_list(ids, cut)
        tip = pack_counted(ids[cut:], _NAME, self._limit)
        return Tokens(stem, tip, cut + len(tip) // TOKEN_BYTES)

    def _stem_of_array(self, ids: NDArray[np.integer]) -> bytes:
        given = ids.tobytes()
        key = ids.dtype, len(given), outline(given)
        seen = self._seen.get(key)
        if seen is not None and seen.given == given:
            return self._keep(seen.stem)
        stem = self._keep(pack_counted(ids, _NAME, self._limit))
        if seen is None:
            self._seen.put(key, _Seen(stem, stem if given == stem else given), len(stem))
        return stem

    def _stem_of_list(self, ids: list[int], cut: int) -> bytes:
        key: Hashable = cut, *ids[: cut : cut // _SAMPLED], *ids[cut - _SAMPLED : cut]
        try:
            seen = self._seen.get(key)
        except TypeError:  # an item that cannot be hashed, such as an array
            return self._keep(pack_counted(ids[:cut], _NAME, self._limit))
        if seen is not None and isinstance(seen.given, list):
            # Comparing is faster than slicing, which touches each item. If another thread puts its
            # own tip here meanwhile, we only take the slow way.
            seen.given[cut:] = ids[cut:]
            if seen.given == ids:
                return self._keep(seen.stem)
        given = ids[:cut]
        packed = pack_counted(given, _NAME, self._limit)
        stem = self._keep(packed)
        is_repeated = stem is not packed
        # A tensor among the ids could change its value and still compare as equal to itself.
        if seen is None and is_repeated and all(map(_is_integer_type, set(map(type, given)))):
            self._seen.put(key, _Seen(stem, given), len(stem))
        return stem

    def _keep(self, stem: bytes) -> bytes:
        """The object that stands for these tokens."""
        kept = self._stems.get(stem)
        if kept is None:
            self._stems.put(stem, kept := stem, len(stem))
        return kept


def _is_integer_type(kind: type) -> bool:
    return issubclass(kind, int | np.integer)
