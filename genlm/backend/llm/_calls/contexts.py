"""Packs callers' contexts. A prefix that is in use is only compared, and not packed again."""

from array import array
from collections.abc import Callable, Collection
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from .._inputs import END_OF_IDS, FIRST_INPUT_ID, up_to_last_input
from .._recent import Recent
from .._tokens import PREFIX_UNIT, TOKEN_BYTES, Tokens, outline, pack_one, prefix_length, unpack
from .validation import TokenIds, pack_counted

_NAME = "the context"
_SAMPLED = 8  # how many of a list's ids are taken from all over its prefix, and from that one's end
_POINTER_BYTES, _INT_BYTES = 8, 32
_INTEGER_TENSORS = {torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}


def _list_of_ids(limit: int) -> Any:
    """Make a type with which msgspec checks ids in C. Only a struct is compiled just once."""
    field = "ids", list[Annotated[int, msgspec.Meta(ge=0, lt=int(limit))]]
    kind = msgspec.defstruct("PlainIds", [field], array_like=True, gc=False)
    # Compile it now, since msgspec 0.19 crashes if another thread comes while it does that.
    msgspec.convert(([],), kind)
    return kind


_ANY_IDS = _list_of_ids(END_OF_IDS)


class _Array(NamedTuple):
    """A prefix, and its bytes in the dtype in which a caller gave it."""

    prefix: bytes
    given: bytes
    dtype: np.dtype[np.integer]


class _List(NamedTuple):
    """A prefix, and the int objects that a caller's lists have for it."""

    prefix: bytes
    sample: list[int]  # kept alive, since the cache's key is made of these ints' addresses
    # All the prefix's ints, then the last suffix compared. None until the prefix is seen again.
    given: list[int] | None


class ContextPacker:
    """Packs contexts as `Tokens`, and gives equal prefixes the same `bytes` object.

    A few sampled ids find the known prefix that a context may have. All of its tokens are then
    compared with that prefix, so a caller is free to change or reuse its lists and arrays. Any
    thread may use a packer.

    With `on_input`, the ids of images and soft prompts are let through, for their store to check.
    `on_input` is called at the first such id. From then on, pass contexts to `check_suffixes` too.
    """

    def __init__(
        self,
        limit: int,
        placeholders: Collection[int] = (),
        on_input: Callable[[], None] | None = None,
    ) -> None:
        self._limit = limit  # the ids of text lie below this
        self._on_input = on_input
        self._placeholders = [pack_one(token) for token in placeholders if 0 <= token < limit]
        self._prefixes: Recent[bytes] = Recent()  # each is its own key
        self._arrays: Recent[_Array] = Recent()  # by a sample, as are the lists
        self._lists: Recent[_List] = Recent()
        # A context mostly has the prefix of the one before it.
        self._last_list: _List | None = None
        self._last_array: _Array | None = None
        self._plain_ids = _list_of_ids(limit)

    def pack(self, ids: TokenIds, length: int) -> Tokens:
        """Check and pack a context's ids. `length` is their number, from `count_ids`."""
        cut = prefix_length(length)
        if type(ids) is not list:
            ids = _as_list_or_integer_array(ids)
        if isinstance(ids, list):
            prefix, rest = self._prefix_of_list(ids, cut) if cut else b"", ids[cut:]
        else:
            prefix, rest = self._prefix_of_array(ids[:cut]) if cut else b"", ids[cut:].tolist()
        try:
            suffix = array("I", msgspec.convert((rest,), self._plain_ids).ids).tobytes()
        except msgspec.ValidationError:  # it has a bad id, or integers of other types
            suffix = self._pack_context(rest)
        if self._placeholders:
            self._refuse_placeholders(prefix[-TOKEN_BYTES:] + suffix, _NAME)
        if len(prefix) + len(suffix) != length * TOKEN_BYTES:
            raise ValueError("the context changed its length while it was being read")
        return Tokens(prefix, suffix, length)

    def pack_text(self, ids: TokenIds, name: str) -> bytes:
        """Check and pack tokens that the model will read, without looking for a prefix."""
        packed = pack_counted(ids, name, self._limit)
        self._refuse_placeholders(packed, name)
        return packed

    def check_suffixes(self, contexts: list[Tokens]) -> None:
        """Refuse ids above the vocabulary but below `FIRST_INPUT_ID`, in all contexts at once."""
        ids = unpack(b"".join([context.suffix for context in contexts]))
        if len(wrong := ids[(ids >= self._limit) & (ids < FIRST_INPUT_ID)]):
            pack_counted(wrong, _NAME, self._limit)

    def _pack_context(self, ids: TokenIds) -> bytes:
        packed = pack_counted(ids, _NAME, self._limit, self._on_input is not None)
        if self._on_input and self._plain_ids is not _ANY_IDS and up_to_last_input(packed):
            self._on_input()
            self._plain_ids = _ANY_IDS
        return packed

    def _new_prefix(self, known: bytes, added: TokenIds) -> bytes:
        packed = self._pack_context(added)
        # Its last token is judged with what follows it.
        self._refuse_placeholders(known[-TOKEN_BYTES:] + packed + pack_one(FIRST_INPUT_ID), _NAME)
        return self._shared(known + packed)

    def _refuse_placeholders(self, packed: bytes, name: str) -> None:
        """Raise if the ids hold a placeholder, the token that stands for an image or a sound.

        One is allowed right before an input, since Gemma 3's processor leaves its own there.
        """
        for needle in self._placeholders:
            if needle not in packed:  # which is quick, but may match across two ids
                continue
            ids, (token,) = unpack(packed + needle), unpack(needle)
            if ((ids[:-1] == token) & (ids[1:] < FIRST_INPUT_ID)).any():
                raise ValueError(
                    f"{name} holds the token {token}, which stands for an image, a video or a "
                    "sound; get a prompt with images from lm.add_images, and leave out video and "
                    "sound. If a sampler drew that token, keep it from doing so with allowed or "
                    "logit_bias"
                )

    def _prefix_of_array(self, ids: NDArray[np.integer]) -> bytes:
        seen, ids = self._last_array, np.ascontiguousarray(ids)
        if (
            seen is not None
            and seen.dtype == ids.dtype
            and len(seen.given) == ids.nbytes
            and seen.given.startswith(ids.data)
        ):
            return seen.prefix
        given = ids.tobytes()
        key = ids.dtype, len(given), outline(given)
        seen = self._arrays.get(key)
        if seen is None or seen.given != given:
            prefix = self._new_prefix(b"", np.frombuffer(given, ids.dtype))
            seen = _Array(prefix, prefix if given == prefix else given, ids.dtype)
            self._arrays.put(key, seen, len(prefix) + (seen.given is not prefix) * len(given))
        self._last_array = seen
        return seen.prefix

    def _prefix_of_list(self, ids: list[int], cut: int) -> bytes:
        """Return `ids[:cut]` packed. It keeps the caller's int objects, which compare fastest."""
        seen = self._last_list
        if (
            seen is not None
            and seen.given is not None
            and len(seen.prefix) == cut * TOKEN_BYTES
            and seen.sample[-1] is ids[cut - 1]
            and _starts_alike(ids, seen.given, cut)
        ):
            return seen.prefix
        sample = _sample(ids, cut)
        key = cut, *map(id, sample)
        seen = self._last_list = self._lists.get(key)
        if seen is not None and seen.given is not None and _starts_alike(ids, seen.given, cut):
            return seen.prefix
        prefix, known = self._shorter_prefix(ids, cut - PREFIX_UNIT)
        added = ids[len(known) : cut]
        prefix = self._new_prefix(prefix, added)
        is_in_use = known or (seen is not None and seen.prefix == prefix)
        if is_in_use and _cannot_change(added):
            size = len(prefix) + _POINTER_BYTES * cut + _INT_BYTES * len(added)
            self._lists.put(key, _List(prefix, sample, known + added), size)
        else:
            self._lists.put(key, _List(prefix, sample, None), len(prefix))
        return prefix

    def _shorter_prefix(self, ids: list[int], cut: int) -> tuple[bytes, list[int]]:
        """The prefix that a context has just outgrown, and its ids. Both are empty if it is new."""
        seen = self._lists.get((cut, *map(id, _sample(ids, cut))))
        if seen is not None and seen.given is not None and _starts_alike(ids, seen.given, cut):
            return seen.prefix, seen.given[:cut]
        return b"", []

    def _shared(self, prefix: bytes) -> bytes:
        """Return the one `bytes` object that all contexts with this prefix share."""
        kept = self._prefixes.get(prefix)
        if kept is None:
            self._prefixes.put(prefix, kept := prefix, len(prefix))
        return kept


def _as_list_or_integer_array(ids: TokenIds) -> list[int] | NDArray[np.integer]:
    if type(ids) is np.ndarray and ids.dtype.kind in "iu":
        return ids
    if isinstance(ids, torch.Tensor) and ids.dtype in _INTEGER_TENSORS:
        return ids.cpu().numpy()
    return ids.tolist() if isinstance(ids, np.ndarray | torch.Tensor) else list(ids)


def _sample(ids: list[int], cut: int) -> list[int]:
    return ids[: cut : cut // _SAMPLED + 1] + ids[max(cut - _SAMPLED, 0) : cut]


def _starts_alike(ids: list[int], ours: list[int], length: int) -> bool:
    """Whether two lists agree in their first `length` items. This changes the rest of `ours`.

    Giving both the same rest is faster than slicing them, which touches each item. If another
    thread changes the rest meanwhile, the lists merely differ.
    """
    ours[length:] = ids[length:]
    try:
        return ours == ids
    except (ValueError, RuntimeError):  # an item is an array, which packing will refuse
        return False


def _cannot_change(ids: list[int]) -> bool:
    """Whether all ids are immutable. A tensor could take another value and still equal itself."""
    return all(issubclass(kind, int | np.integer) for kind in set(map(type, ids)))
