"""Checks callers' embeddings, and the images and soft prompts in their contexts."""

import sys
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from .._inputs import FIRST_INPUT_ID, Entry, up_to_last_input
from .._recent import Recent
from .._reduce.transfer import exclusive
from .._schedule.engine import ModelInfo
from .._tokens import TOKEN_BYTES, Tokens, pack_one, unpack

T = TypeVar("T")

_TEXT = pack_one(0)  # stands for whatever text is next to a part of a context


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
    if shape[0] > info.max_context_length:
        raise ValueError(
            f"the embeddings have {shape[0]} positions, more than max_context_length "
            f"({info.max_context_length})"
        )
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


class InputFinder(Generic[T]):
    """Finds the inputs in contexts, and reads each part of those once. Any thread may use it.

    What it remembers stays true, since an id never gets another meaning.

    Args:
        read: Gives the inputs among some ids, or raises. It gets every two ids that are next to
            each other in a context, where one is an input's. Text stands for a context's ends.
    """

    def __init__(self, read: Callable[[NDArray[np.int32]], set[T]]) -> None:
        self._read = read
        self.forget()

    def forget(self) -> None:
        self._prefixes: Recent[set[T]] = Recent()
        self._suffixes: Recent[set[T]] = Recent()

    def find(self, contexts: Iterable[Tokens]) -> set[T]:
        found: set[T] = set()
        for prefix, head in {(each.prefix, up_to_last_input(each.suffix)) for each in contexts}:
            if prefix:
                found |= self._recall(self._prefixes, prefix, _TEXT, b"")
            head = (prefix[-TOKEN_BYTES:] or _TEXT) + head
            found |= self._recall(self._suffixes, head, b"", _TEXT)
        return found

    def _recall(self, known: Recent[set[T]], part: bytes, before: bytes, after: bytes) -> set[T]:
        if (found := known.get(part)) is None:
            found = self._read(unpack(before + part + after))
            known.put(part, found, len(part) + sys.getsizeof(found))
        return found


def distinct_inputs(ids: NDArray[np.int32]) -> list[int]:
    """The ids of inputs among these, sorted."""
    return list(np.unique(ids[ids >= FIRST_INPUT_ID]).tolist())


def read_entries(entry_of: Callable[[int], Entry], ids: NDArray[np.int32]) -> set[Entry]:
    """The inputs among some ids. Raises if an image's run is broken between the first and last."""
    entries = set(map(entry_of, distinct_inputs(ids)))
    if any(entry.is_image for entry in entries):
        breaks = np.flatnonzero(np.diff(ids) != 1)
        cut = [i for i in distinct_inputs(ids[breaks]) if not entry_of(i).may_end_at(i)]
        cut += [i for i in distinct_inputs(ids[breaks + 1]) if not entry_of(i).may_start_at(i)]
        if cut:
            raise ValueError(
                f"the context has an image that is cut or out of order at the id {cut[0]}; keep an "
                "image's ids together, as add_images gave them, and let no stride cut them"
            )
    return entries
