"""Turns callers' arguments for draws and generations into ops, or says what is wrong with them."""

import functools
import hashlib
import itertools
import math
import numbers
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .._batch import Batch
from .._grammars.named_tokens import NamedTokens
from .._reduce.ops import Draw, Generate
from .._schedule.engine import AnyBatch, ModelInfo
from .._tokens import pack, unpack
from ..grammar import Grammar
from .mask_shapes import refuse_packed_mask
from .so_far import continued, pack_so_far
from .validation import (
    BOOLS,
    TokenIds,
    as_sequence,
    check_int,
    check_number,
    is_lazy,
    iterate,
    pack_id_set,
    pack_ids,
)

Allowed = Iterable[int] | NDArray[np.generic] | torch.Tensor
Bitmask = NDArray[np.int32] | torch.Tensor

_MAX_PADDING = 1024  # of a bitmask, in tokens past the model's own count
_SEED_STRIDE = 1 << 40  # between the items of a batch
MAX_BIAS = 1e30  # so that sums stay within float32
MAX_STOP_STRINGS = 1024
MAX_STOP_BYTES = 1 << 16


class Shaping(NamedTuple):
    """The caller's unchecked arguments for reshaping a row before a draw, apart from its mask."""

    temperature: float
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    logit_bias: Mapping[int, float] | None = None


class Bounds(NamedTuple):
    """The caller's unchecked arguments for where generations start and end, and what they hold."""

    max_tokens: int
    stop_ids: int | Iterable[int] | None
    stop: str | Iterable[str] = ()
    allowed: Allowed | None = None
    grammar: Grammar | Iterable[Grammar | None] | None = None
    so_far: Iterable[TokenIds] | None = None  # one for each prompt


def _check_stop_strings(stop: object) -> tuple[bytes, ...]:
    stop = () if stop is None else [stop] if isinstance(stop, str | bytes) else stop
    if not isinstance(stop, Iterable):
        raise TypeError(f"stop must be a string or strings, not {type(stop).__name__}")
    strings = []
    for item in itertools.islice(stop, MAX_STOP_STRINGS + 1):
        if not isinstance(item, str | bytes):
            raise TypeError(f"stop holds a {type(item).__name__}; give token ids as stop_ids")
        if not item:
            raise ValueError("stop holds an empty string, which would match at once")
        try:
            strings.append(item.encode() if isinstance(item, str) else bytes(item))
        except UnicodeEncodeError as error:
            raise ValueError(f"the stop string {item!r} is not valid Unicode") from error
    if len(strings) > MAX_STOP_STRINGS or sum(map(len, strings)) > MAX_STOP_BYTES:
        raise ValueError(
            f"stop takes at most {MAX_STOP_STRINGS} strings, of {MAX_STOP_BYTES} bytes in all"
        )
    return tuple(strings)


def _pack_bias(logit_bias: object, width: int) -> bytes | None:
    if logit_bias is None:
        return None
    if not isinstance(logit_bias, Mapping):
        raise TypeError(f"logit_bias must be a dict by token id, not {type(logit_bias).__name__}")
    ids, values = pack_ids(list(logit_bias), "logit_bias", width), list(logit_bias.values())
    for value in {type(value): value for value in values}.values():
        check_number(value, "each value of logit_bias", lambda _: True, "")
    biases = np.array(values, np.float64)
    if not (biases <= MAX_BIAS).all():
        raise ValueError(f"logit_bias holds {biases.max()}; give numbers from -inf to {MAX_BIAS}")
    if len(np.unique(unpack(ids))) < len(values):
        raise ValueError("logit_bias has the same token id twice")
    biases[biases < -MAX_BIAS] = -np.inf
    return ids + biases.astype(np.float32).tobytes() or None


def _each_grammar(grammar: Any, count: int, is_batch: bool) -> list[Grammar | None]:
    """Each prompt's grammar, from an argument that has one for all or one for each."""
    given = [grammar] * count
    if is_batch and isinstance(grammar, Iterable) and not isinstance(grammar, str | Mapping):
        given = list(itertools.islice(grammar, count + 1))
        if len(given) != count:
            raise ValueError(f"grammar must be one Grammar, or one for each of {count} prompts")
    for each in given:
        if not isinstance(each, Grammar | None):
            raise TypeError(
                f"grammar must be a Grammar, not {type(each).__name__}; "
                "make one with Grammar.json, .regex, .lark or another of its methods"
            )
    return given


def _seeds(seed: int | None, count: int) -> list[int]:
    """Derive a seed below 2**63 for each item of a batch, from `seed` or else at random.

    A generation adds one for each token, so the items' seeds lie far apart.
    """
    if seed is None:
        first = int.from_bytes(os.urandom(8))  # which forked processes do not share
    else:
        given = (check_int(seed, "seed") % 2**64).to_bytes(8)
        first = int.from_bytes(hashlib.blake2b(given, digest_size=8).digest())
    first %= 2**62
    return list(range(first, first + count * _SEED_STRIDE, _SEED_STRIDE))


class DrawBuilder:
    """Makes the batches for draws and generations, within one model's limits.

    A mask becomes bytes in which token `t` is bit `t % 8` of byte `t // 8`.
    """

    def __init__(
        self,
        vocab: Sequence[bytes],
        info: ModelInfo,
        end_ids: Iterable[int],
        named_tokens: Callable[[], NamedTokens],
    ) -> None:
        self._named_tokens = functools.cache(named_tokens)
        self._vocab = vocab
        self._width = len(vocab)
        self._embeddings = info.num_embeddings
        self._max_length = info.max_context_length
        self._end_ids = pack(sorted(end_ids))
        self._last_draw = Shaping(1.0), Draw(*self._check(Shaping(1.0)))

    def draws(
        self,
        batch: AnyBatch,
        allowed: object,
        bitmask: object,
        shaping: Shaping,
        seed: int | None,
        is_batch: bool = False,
    ) -> Batch[Draw]:
        """Make a batch that draws one token after each of `batch`'s contexts."""
        count = len(batch.contexts)
        masks = self.masks(count, allowed, bitmask, is_batch)
        last, op = self._last_draw
        # Reuse the last op if the settings are the same objects. A bias dict may have been edited.
        if shaping.logit_bias is not None or not all(map(operator.is_, shaping, last)):
            self._last_draw = _, op = shaping, Draw(*self._check(shaping))
        ops = [op] * count
        seeds = _seeds(seed, count)
        return Batch(batch.contexts, ops, masks, seeds, batch.adapter, inputs=batch.inputs)

    def generations(
        self,
        prompts: AnyBatch,
        shaping: Shaping,
        bounds: Bounds,
        seed: int | None,
        is_batch: bool = False,
        is_sample: bool = False,
    ) -> tuple[Batch[Generate], list[Grammar | None]]:
        """Make a batch with a generation for each prompt. Also returns each prompt's grammar.

        The engine gets only a grammar's source; the caller needs the `Grammar` for the verdict.
        With `is_sample`, all prompts share the seed, and errors speak of `eos_token_ids`.
        """
        count = len(prompts.contexts)
        masks = self.masks(count, bounds.allowed, is_batch=is_batch)
        stop_ids = self.stop_ids(bounds.stop_ids, "eos_token_ids" if is_sample else "stop_ids")
        settings, strings = self._check(shaping), _check_stop_strings(bounds.stop)
        max_tokens = check_int(bounds.max_tokens, "max_tokens", 0)
        seeds = _seeds(seed, 1) * count if is_sample and seed is not None else _seeds(seed, count)
        grammars = _each_grammar(bounds.grammar, count, is_batch)
        sources = [each._source_for(self._named_tokens()) if each else b"" for each in grammars]
        if any(sources):
            masks = self._without_banned(masks, settings[-1])
        earlier = pack_so_far(bounds.so_far, count, min(self._width, self._embeddings))
        batch: Batch[Generate] = Batch([], [], masks, [], prompts.adapter, inputs=prompts.inputs)
        for prompt, first, source, so_far in zip(
            prompts.contexts, seeds, sources, earlier, strict=True
        ):
            tokens = prompt.extended(so_far) if so_far else prompt
            room = self._max_length - tokens.length + 1
            most = min(max_tokens, max(room, 0))
            op = Generate(*settings, most, stop_ids, strings, grammar=source)
            if so_far:
                op, has_ended = continued(op, so_far, self._vocab)
                if room < 0 and not has_ended:  # a last token may lie just past the limit
                    raise ValueError(
                        f"the prompt and so_far have {tokens.length} tokens, more than "
                        f"max_context_length ({self._max_length})"
                    )
            batch.contexts.append(tokens)
            batch.ops.append(op)
            batch.seeds.append(first + op.so_far)
        return batch, grammars

    def _without_banned(self, masks: list[bytes | None], bias: bytes | None) -> list[bytes | None]:
        """Mask out the ids whose bias is -inf, since a forced token is checked against masks."""
        ids, values = unpack(bias or b"").reshape(2, -1)
        if not len(banned := ids[values.view(np.float32) == -np.inf]):
            return masks
        kept = np.ones(self._width, np.bool_)
        kept[banned] = False
        bits = np.packbits(kept, bitorder="little")
        both = {m: (bits & np.frombuffer(m, np.uint8) if m else bits).tobytes() for m in set(masks)}
        return [both[mask] for mask in masks]

    def stop_ids(self, ids: object, name: str) -> bytes:
        """Check, sort and pack one id or many. None stands for the model's end tokens."""
        if ids is None:
            return self._end_ids
        if isinstance(ids, np.ndarray | torch.Tensor) and not ids.ndim:
            ids = ids.item()
        ids = [ids] if isinstance(ids, numbers.Integral) else ids
        return np.unique(unpack(pack_id_set(ids, name, self._width, self._embeddings))).tobytes()

    def masks(
        self, count: int, allowed: object, bitmask: object = None, is_batch: bool = False
    ) -> list[bytes | None]:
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

    def _check(self, shaping: Shaping) -> tuple[float, int, float, float, bytes | None]:
        temperature, top_k, top_p, min_p, logit_bias = shaping
        return (
            check_number(
                temperature, "temperature", lambda t: 0 <= t < math.inf, "finite and not negative"
            ),
            0 if top_k is None or check_int(top_k, "top_k", 1) >= self._width else int(top_k),
            check_number(top_p, "top_p", lambda p: 0 < p <= 1, "above 0 and at most 1"),
            check_number(min_p, "min_p", lambda p: 0 <= p <= 1, "from 0 to 1"),
            _pack_bias(logit_bias, self._width),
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
        """Check a bitmask of int32 words, and return it as bytes, with a row for each mask."""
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
        # All are None. Unless there is one per context, they are likely failed lookups of ids.
        is_nested = is_batch and len(head) == count
    items = itertools.chain(head, rest) if is_lazy(allowed) else allowed
    return items if is_nested else [items]
