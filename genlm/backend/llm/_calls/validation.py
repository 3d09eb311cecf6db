"""Checks and packs callers' numbers and token ids, or says what is wrong with them."""

import itertools
import numbers
import operator
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, TypeGuard, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from .._inputs import END_OF_IDS, FIRST_INPUT_ID
from .mask_shapes import refuse_integer_mask

T = TypeVar("T")

TokenIds = Sequence[int] | NDArray[np.integer] | torch.Tensor

# Far above real use. They are there so that an endless generator is refused.
MAX_BATCH_SIZE = 1 << 20
MAX_IDS = 1 << 22  # in `allowed`, `candidates` or `eos_token_ids`

BOOLS = (bool, np.bool_)
_FEW_IDS = 128  # NumPy takes longer to start than Python takes for these
_ARRAYS = (np.ndarray, torch.Tensor)
_TEXT = (str, bytes, bytearray)
_HELD = (list, tuple, set, frozenset, range, np.ndarray, torch.Tensor, *_TEXT)
_MEDIA_KEY = re.compile("pixel_values|input_features|^(image|video|audio)_")  # of a processor
_ONLY_IN_CONTEXTS = (
    "; an id from add_images or add_embeddings has no probability and no text, and can stand only "
    "in a context or prompt of the model that gave it"
)


def check_int(value: object, name: str, low: int | None = None, high: int | None = None) -> int:
    if isinstance(value, BOOLS) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    number = int(value)
    if low is not None and number < low:
        raise ValueError(f"{name} must be at least {low}, not {number}")
    if high is not None and number > high:
        raise ValueError(f"{name} must be at most {high}, not {number}")
    return number


def check_number(value: object, name: str, is_valid: Callable[[float], bool], valid: str) -> float:
    if type(value) is not float and (
        isinstance(value, BOOLS) or not isinstance(value, numbers.Real)
    ):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not is_valid(float(value)):
        raise ValueError(f"{name} must be {valid}, not {value}")
    return float(value)


def check_batch(items: Iterable[T], name: str) -> Iterator[T]:
    """The items of a batch, one at a time, since a generator may yield one list again and again."""
    if isinstance(items, (*_TEXT, Mapping)) or not isinstance(items, Iterable):
        raise TypeError(f"{name} must be a sequence, not {type(items).__name__}{_hint(items)}")
    if isinstance(items, list | tuple) and len(items) <= MAX_BATCH_SIZE:
        return iter(items)
    return _counted(items, name)


def _counted(items: Iterable[T], name: str) -> Iterator[T]:
    known_size = len(items) if isinstance(items, Sized) else 0
    for count, item in enumerate(items, 1):
        if count > MAX_BATCH_SIZE or known_size > MAX_BATCH_SIZE:
            raise ValueError(f"{name} has more than {MAX_BATCH_SIZE:,} items; split it")
        yield item


def _hint(value: object) -> str:
    """The likely cause, for a value that stands where token ids should."""
    if isinstance(value, Mapping) and any(_MEDIA_KEY.search(str(key)) for key in value):
        return "; give images to lm.add_images, which returns ids, and leave out video and audio"
    if isinstance(value, Mapping) and "input_ids" in value:
        return "; take ['input_ids'] from what the tokenizer or its chat template returned"
    if isinstance(value, Mapping) and "role" in value:
        return "; turn messages into ids with lm.tokenizer.apply_chat_template"
    if value is None:
        return (
            "; bos_token_id or eos_token_id is None if the tokenizer has no BOS or EOS token "
            "(without a BOS, start from its EOS token or from a prompt)"
        )
    return ""


def count_ids(ids: object, name: str) -> int:
    """The length of a sequence of token ids, without reading them."""
    if not isinstance(ids, (list, tuple)):
        if isinstance(ids, _ARRAYS):
            if ids.ndim != 1:
                raise TypeError(f"{name} must be one-dimensional, not of shape {tuple(ids.shape)}")
        elif isinstance(ids, _TEXT):
            raise TypeError(f"{name} must be token ids, not text; use lm.tokenizer.encode")
        elif not isinstance(ids, Sequence):
            kind = type(ids).__name__
            raise TypeError(f"{name} must be a sequence of token ids, not {kind}{_hint(ids)}")
    return len(ids)


def pack_ids(ids: TokenIds, name: str, limit: int) -> bytes:
    """A packed copy of `ids`, all of which must lie in `range(limit)`."""
    if count_ids(ids, name) > MAX_IDS:
        raise ValueError(f"{name} has more than {MAX_IDS:,} ids")
    return pack_counted(ids, name, limit)


def pack_counted(ids: TokenIds, name: str, limit: int, takes_inputs: bool = False) -> bytes:
    """`pack_ids`, for what `count_ids` has accepted. It may let any id of an input pass."""
    if (
        len(ids) > _FEW_IDS
        and type(ids) is np.ndarray
        and ids.dtype.kind in "iu"
        and 0 <= ids.min() <= ids.max() < limit
    ):
        return ids.astype(np.int32, copy=False).tobytes()
    if isinstance(ids, _ARRAYS):
        ids = ids.tolist()
    try:
        packed = array("I", ids).tobytes()
    except (TypeError, OverflowError):
        _check_each(ids, name, limit, takes_inputs)
        raise
    # One pass finds both the ids that are too large and, wrapping around, the 0s and 1s, which
    # `array` also takes from booleans.
    suspects = (np.frombuffer(packed, dtype=np.uint32) - np.uint32(2) >= limit - 2).nonzero()[0]
    if len(suspects) and takes_inputs:
        suspects = suspects[np.frombuffer(packed, dtype=np.int32)[suspects] < FIRST_INPUT_ID]
    if len(suspects):
        _check_each([ids[i] for i in suspects.tolist()], name, limit, takes_inputs)
    return packed


def _check_each(ids: Iterable[object], name: str, limit: int, takes_inputs: bool) -> None:
    for item in ids:
        value = item.tolist() if isinstance(item, np.ndarray | torch.Tensor) else item
        if isinstance(value, BOOLS) or not hasattr(value, "__index__"):
            raise TypeError(
                f"{name} must be a flat sequence of integer token ids, "
                f"but holds a {type(value).__name__}{_hint(value)}"
            )
        token = operator.index(value)
        is_input = FIRST_INPUT_ID <= token < END_OF_IDS
        if not (0 <= token < limit or (is_input and takes_inputs)):
            raise ValueError(
                f"token id {value} in {name} is out of range: 0 to {limit - 1}"
                + (_ONLY_IN_CONTEXTS if is_input else "")
            )


def pack_id_set(given: object, name: str, limit: int, padded_limit: int = 0) -> bytes:
    """`pack_ids` for any iterable, where order means nothing. A mask of 0s and 1s is refused.

    `padded_limit` is the model's vocabulary size, for which a mask may have been made.
    """
    ids = as_sequence(given, name)
    refuse_integer_mask(ids, name, limit, max(limit, padded_limit))
    return pack_ids(ids, name, limit)


def is_lazy(items: object) -> TypeGuard[Iterable[object]]:
    """Whether this is an iterable whose items may change or vanish once the next one is read."""
    return isinstance(items, Iterable) and not isinstance(items, _HELD)


def iterate(items: Iterable[T], name: str) -> Iterator[T]:
    """An iterator over ids, booleans or masks, which ends soon after `MAX_IDS` of them."""
    if isinstance(items, Mapping) and any(isinstance(item, BOOLS) for item in items.values()):
        raise TypeError(f"{name} must not map ids to booleans; give the ids alone")
    return itertools.islice(items, MAX_IDS + 1)


def as_sequence(items: object, name: str) -> Any:
    """A set or a lazy iterable of ids or booleans as a list, and anything else as it is."""
    if isinstance(items, set | frozenset):
        return list(items)
    if not is_lazy(items):
        return items
    values = []
    for item in iterate(items, name):
        if not isinstance(item, int):
            item = _value(item)  # now, since a generator may yield one tensor again and again
        values.append(item)
        if not isinstance(item, int):
            break  # it will be refused, and more like it could fill the memory
    return values


def _value(item: object) -> object:
    """The int or bool that a scalar of any library holds. Anything else is returned as it is."""
    if isinstance(item, np.ndarray | np.generic | torch.Tensor):
        return item if item.ndim else item.item()
    return operator.index(item) if hasattr(item, "__index__") else item
