"""Turns callers' arguments for draws and generations into ops, or says what is wrong with them."""

import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .._seam.engine import ModelInfo
from .._seam.jobs import Query
from .._seam.ops import Answer, Draw, Generate
from .._seam.tokens import pack, unpack
from ..results import SampledToken
from .mask_shapes import refuse_packed_mask
from .validation import BOOLS, as_sequence, check_int, is_lazy, iterate, pack_id_set

Allowed = Iterable[int] | NDArray[np.generic] | torch.Tensor
Bitmask = NDArray[np.int32] | torch.Tensor

_MAX_PADDING = 1024  # of a bitmask, in tokens past the model's own count
_MAX_STOP_STRINGS = 1024
_MAX_STOP_BYTES = 1 << 16


class Shaping(NamedTuple):
    """How a row is reshaped before a draw, apart from its mask. As given, so not yet checked."""

    temperature: float
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0


def _check_number(value: object, name: str, is_valid: Callable[[float], bool], valid: str) -> float:
    if isinstance(value, BOOLS) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not is_valid(float(value)):
        raise ValueError(f"{name} must be {valid}, not {value}")
    return float(value)


def _check_stop_strings(stop: object) -> tuple[bytes, ...]:
    stop = () if stop is None else [stop] if isinstance(stop, str | bytes) else stop
    if not isinstance(stop, Iterable):
        raise TypeError(f"stop must be a string or strings, not {type(stop).__name__}")
    strings = []
    for item in itertools.islice(stop, _MAX_STOP_STRINGS + 1):
        if not isinstance(item, str | bytes):
            raise TypeError(f"stop holds a {type(item).__name__}; give token ids as stop_ids")
        if not item:
            raise ValueError("stop holds an empty string, which would match at once")
        try:
            strings.append(item.encode() if isinstance(item, str) else bytes(item))
        except UnicodeEncodeError as error:
            raise ValueError(f"the stop string {item!r} is not valid Unicode") from error
    if len(strings) > _MAX_STOP_STRINGS or sum(map(len, strings)) > _MAX_STOP_BYTES:
        raise ValueError(
            f"stop takes at most {_MAX_STOP_STRINGS} strings, of {_MAX_STOP_BYTES} bytes in all"
        )
    return tuple(strings)


def _seeds(seed: int | None, items: Iterable[int]) -> list[tuple[int, int, int] | None]:
    if seed is None:
        return [None for _ in items]
    seed = check_int(seed, "seed") % 2**64
    return [(seed, 0, item) for item in items]


class DrawBuilder:
    """Makes the queries for draws and generations, within one model's limits.

    A mask becomes bytes in which token `t` is bit `t % 8` of byte `t // 8`.
    """

    def __init__(self, width: int, info: ModelInfo, end_ids: Iterable[int]) -> None:
        self._width = width
        self._embeddings = info.num_embeddings
        self._max_length = info.max_context_length
        self._end_ids = pack(sorted({i for i in (*info.end_ids, *end_ids) if 0 <= i < width}))

    def draws(
        self,
        contexts: Sequence[Query[object]],
        masks: Sequence[bytes | None],
        shaping: Shaping,
        seed: int | None,
    ) -> list[Query[SampledToken]]:
        settings, seeds = self._check(shaping), _seeds(seed, range(len(contexts)))
        return [
            Query(context.tokens, context.adapter, Draw(mask, stream, *settings))
            for context, mask, stream in zip(contexts, masks, seeds, strict=True)
        ]

    def generations(
        self,
        prompts: Sequence[Query[object]],
        masks: Sequence[bytes | None],
        shaping: Shaping,
        seed: int | None,
        max_tokens: int,
        stop_ids: bytes,
        stop: object = (),
        share_seed: bool = False,
    ) -> list[Query[Answer]]:
        settings, strings = self._check(shaping), _check_stop_strings(stop)
        max_tokens = check_int(max_tokens, "max_tokens", 0)
        seeds = _seeds(seed, [0] * len(prompts) if share_seed else range(len(prompts)))
        queries = []
        for prompt, mask, stream in zip(prompts, masks, seeds, strict=True):
            most = min(max_tokens, self._max_length - prompt.tokens.length + 1)
            op = Generate(mask, stream, *settings, most, stop_ids, strings)
            queries.append(Query(prompt.tokens, prompt.adapter, op))
        return queries

    def stop_ids(self, ids: object, name: str) -> bytes:
        """One id or any iterable of them, sorted and packed. None stands for the model's own."""
        if ids is None:
            return self._end_ids
        if isinstance(ids, np.ndarray | torch.Tensor) and not ids.ndim:
            ids = ids.item()
        ids = [ids] if isinstance(ids, numbers.Integral) else ids
        return np.unique(unpack(pack_id_set(ids, name, self._width, self._embeddings))).tobytes()

    def masks(
        self, count: int, allowed: object, bitmask: object = None, is_batch: bool = False
    ) -> Sequence[bytes | None]:
        """A packed mask for each context. The arguments may give one for all, or one for each."""
        rows: NDArray[np.uint8] | None = None
        if allowed is not None:
            # Each is packed before the next is read, since a generator may refill one buffer.
            each = itertools.islice(_each_mask(allowed, count, is_batch), max(count, 1) + 1)
            packed = [np.packbits(self._booleans(one), bitorder="little") for one in each]
            rows = np.array(packed, np.uint8).reshape(len(packed), -(-self._width // 8))
            rows = self._one_or_each(rows, count, "allowed")
        if bitmask is not None:
            words = self._one_or_each(self._bitmask_bytes(bitmask), count, "bitmask")
            rows = words if rows is None else rows & words
        if rows is None:
            return [None] * count
        return [rows[0].tobytes()] * count if len(rows) == 1 else [row.tobytes() for row in rows]

    def _check(self, shaping: Shaping) -> tuple[float, int, float, float]:
        temperature, top_k, top_p, min_p = shaping
        return (
            _check_number(
                temperature, "temperature", lambda t: 0 <= t < math.inf, "finite and not negative"
            ),
            0 if top_k is None or check_int(top_k, "top_k", 1) >= self._width else int(top_k),
            _check_number(top_p, "top_p", lambda p: 0 < p <= 1, "above 0 and at most 1"),
            _check_number(min_p, "min_p", lambda p: 0 <= p <= 1, "from 0 to 1"),
        )

    def _one_or_each(self, rows: NDArray[np.uint8], count: int, name: str) -> NDArray[np.uint8]:
        if len(rows) not in (1, count):
            found = f"{'at least ' if len(rows) > count else ''}{len(rows)} rows"
            raise ValueError(f"{name} has {found} for {count} contexts; give 1 or {count}")
        return rows

    def _booleans(self, given: object) -> NDArray[np.bool_]:
        if given is None:
            return np.ones(self._width, dtype=np.bool_)
        allowed = as_sequence(given, "allowed")
        if isinstance(allowed, torch.Tensor) and allowed.dtype == torch.bool:
            allowed = allowed.cpu().numpy()
        elif isinstance(allowed, list | tuple) and allowed and isinstance(allowed[0], BOOLS):
            if not all(isinstance(item, BOOLS) for item in allowed):
                raise TypeError("allowed must hold either token ids or booleans, not both")
            allowed = np.array(allowed)
        if isinstance(allowed, np.ndarray) and allowed.dtype == np.bool_:
            if allowed.shape != (self._width,):
                raise ValueError(
                    f"a boolean mask needs one entry per token, {self._width}, "
                    f"but allowed has shape {allowed.shape}"
                )
            return allowed
        refuse_packed_mask(allowed, self._width, max(self._width, self._embeddings))
        mask = np.zeros(self._width, dtype=np.bool_)
        mask[unpack(pack_id_set(allowed, "allowed", self._width, self._embeddings))] = True
        return mask

    def _bitmask_bytes(self, bitmask: object) -> NDArray[np.uint8]:
        """[rows, bytes of a mask], still packed."""
        if isinstance(bitmask, torch.Tensor) and bitmask.dtype in (torch.int32, torch.uint32):
            bitmask = bitmask.cpu().numpy()
        if not isinstance(bitmask, np.ndarray) or bitmask.dtype not in (np.int32, np.uint32):
            kind = getattr(bitmask, "dtype", type(bitmask).__name__)
            raise TypeError(
                f"bitmask must be an array or tensor of int32 words, not {kind}; "
                "give token ids or a boolean mask as allowed"
            )
        sizes = (
            min(self._width, self._embeddings),
            max(self._width, self._embeddings) + _MAX_PADDING,
        )
        fewest, most = (-(-size // 32) for size in sizes)
        if bitmask.ndim not in (1, 2) or not fewest <= bitmask.shape[-1] <= most:
            raise ValueError(
                f"bitmask needs {fewest} to {most} words of 32 tokens in a row for this model, "
                f"but has shape {bitmask.shape}"
            )
        size = -(-self._width // 8)
        rows = np.ascontiguousarray(np.atleast_2d(bitmask), "<u4").view(np.uint8)[:, :size]
        return rows if rows.shape[1] == size else np.pad(rows, [(0, 0), (0, size - rows.shape[1])])


def _each_mask(allowed: Any, count: int, is_batch: bool) -> Iterable[object]:
    """The masks in `allowed`, which is one mask or has an entry for each of `count` contexts."""
    if isinstance(allowed, np.ndarray | torch.Tensor):
        return allowed if allowed.ndim == 2 else [allowed]
    if not is_lazy(allowed) and not isinstance(allowed, list | tuple):
        return [allowed]
    rest, head = iterate(allowed, "allowed"), []
    for item in rest:
        head.append(item)
        if item is not None:
            is_text = isinstance(item, str | bytes)
            is_nested = isinstance(item, Iterable) and not is_text and getattr(item, "ndim", 1) > 0
            break
    else:
        # Other Nones are likelier the ids of tokens that the tokenizer lacks.
        is_nested = is_batch and len(head) == count
    items = itertools.chain(head, rest) if is_lazy(allowed) else allowed
    return items if is_nested else [items]
