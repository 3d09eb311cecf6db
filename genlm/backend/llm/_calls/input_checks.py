"""Checks callers' embeddings, and the images and soft prompts in their contexts."""

from collections.abc import Callable, Iterable

import numpy as np
import torch

from .._inputs import FIRST_INPUT_ID, Entry
from .._recent import Recent
from .._reduce.transfer import exclusive
from .._schedule.engine import ModelInfo
from .._tokens import TOKEN_BYTES, Tokens, pack_one, unpack

_TEXT = pack_one(0)  # stands for whatever text is next to a part of a context
_PERIOD_BYTES = 16 << 20


def check_embeddings(given: object, info: ModelInfo) -> torch.Tensor:
    """A copy on the CPU, of shape `[positions, embedding size]` and in the model's dtype."""
    if not isinstance(given, torch.Tensor | np.ndarray):
        hint = "; give its weight" if isinstance(given, torch.nn.Embedding) else ""
        raise TypeError(f"embeddings must be a tensor or array, not {type(given).__name__}{hint}")
    if not (
        given.dtype.kind == "f" if isinstance(given, np.ndarray) else given.is_floating_point()
    ):
        raise TypeError(f"embeddings must be floating-point numbers, not {given.dtype}")
    shape = tuple(given.shape[1:] if given.ndim == 3 and len(given) == 1 else given.shape)
    if len(shape) != 2 or shape[1] != info.embedding_size or not shape[0]:
        raise ValueError(
            f"embeddings must have the shape [positions, {info.embedding_size}] for this model, "
            f"with at least one position, not {list(given.shape)}"
        )
    check_positions(shape[0], "the soft prompt", info)
    if isinstance(given, np.ndarray):  # torch takes neither every dtype nor every stride
        given = torch.from_numpy(np.array(given, np.float64 if given.itemsize > 4 else np.float32))
    if given.is_meta or given.layout != torch.strided:
        raise ValueError("embeddings must be a dense tensor with values, not a sparse or meta one")
    # Rounded on the CPU, so that the ids do not depend on the device.
    with exclusive(given.device):
        values = given.detach().cpu()
    copy = torch.empty(shape, dtype=getattr(torch, info.dtype), device="cpu")
    if not copy.copy_(values.reshape(shape)).isfinite().all():
        if values.double().isfinite().all():
            raise ValueError(f"the embeddings are too large for the model's dtype, {info.dtype}")
        raise ValueError("the embeddings hold NaN or infinity")
    return copy


def check_positions(count: int, name: str, info: ModelInfo) -> None:
    if count > info.max_context_length:
        raise ValueError(
            f"{name} has {count} positions, more than max_context_length "
            f"({info.max_context_length})"
        )


class InputFinder:
    """Finds the inputs in contexts, and refuses images that are cut. Any thread may use it.

    It remembers what it has read. That stays true, since an id never gets another meaning.

    Args:
        entry: Gives the input that an id belongs to, or raises.
    """

    def __init__(self, entry: Callable[[int], Entry]) -> None:
        self._entry = entry
        self._prefixes: Recent[set[Entry]] = Recent(period_bytes=_PERIOD_BYTES)
        self._suffixes: Recent[set[Entry]] = Recent(period_bytes=_PERIOD_BYTES)

    def find(self, contexts: Iterable[Tokens]) -> set[Entry]:
        found: set[Entry] = set()
        for prefix, head in parts_with_inputs(contexts):
            if prefix:
                found |= self._recall(self._prefixes, prefix, _TEXT, b"")
            found |= self._recall(
                self._suffixes, (prefix[-TOKEN_BYTES:] or _TEXT) + head, b"", _TEXT
            )
        return found

    def _recall(
        self, known: Recent[set[Entry]], part: bytes, before: bytes, after: bytes
    ) -> set[Entry]:
        if (entries := known.get(part)) is None:
            known.put(part, entries := self._read(before + part + after), len(part))
        return entries

    def _read(self, packed: bytes) -> set[Entry]:
        ids = unpack(packed)
        entries = set(map(self._entry, np.unique(ids[ids >= FIRST_INPUT_ID]).tolist()))
        if any(entry.is_image for entry in entries):
            breaks = np.flatnonzero(np.diff(ids) != 1)
            for side, is_whole in (
                (ids[breaks], Entry.may_end_at),
                (ids[breaks + 1], Entry.may_start_at),
            ):
                for token in np.unique(side[side >= FIRST_INPUT_ID]).tolist():
                    if not is_whole(self._entry(token), token):
                        raise ValueError(
                            f"the context has an image that is cut or out of order at the id "
                            f"{token}; keep an image's ids together, as add_images gave them"
                        )
        return entries


def parts_with_inputs(contexts: Iterable[Tokens]) -> set[tuple[bytes, bytes]]:
    """The distinct prefixes, each with its suffixes as far as their last input id."""
    # Only an input's id has a highest byte other than 0.
    return {
        (each.prefix, each.suffix[: TOKEN_BYTES * len(each.suffix[3::TOKEN_BYTES].rstrip(b"\0"))])
        for each in contexts
    }
