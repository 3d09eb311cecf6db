"""Token sequences as `bytes` of native int32, which hash, compare and travel at memcpy speed."""

import struct
from collections.abc import Iterable, Iterator, Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

TOKEN_BYTES = 4
PREFIX_UNIT = 128  # tokens
_TOKEN = struct.Struct("i")
_OUTLINE_STRIDE = 16 * TOKEN_BYTES


def pack(ids: Sequence[int]) -> bytes:
    return np.array(ids, dtype=np.int32).tobytes()


def pack_one(token: int) -> bytes:
    return _TOKEN.pack(token)


def pack_each(tokens: Iterable[int]) -> Iterator[bytes]:
    return map(_TOKEN.pack, tokens)


def unpack(tokens: bytes) -> NDArray[np.int32]:
    """A read-only view of packed tokens."""
    return np.frombuffer(tokens, dtype=np.int32)


def common_length(a: bytes, b: bytes) -> int:
    """How many leading tokens two packed sequences share."""
    size = min(len(a), len(b))
    if size > PREFIX_UNIT * TOKEN_BYTES:  # NumPy takes longer to start, and is faster from there
        differs = unpack(a)[: size // TOKEN_BYTES] != unpack(b)[: size // TOKEN_BYTES]
        first = int(differs.argmax())
        return first if differs[first] else len(differs)
    difference = int.from_bytes(a[:size]) ^ int.from_bytes(b[:size])
    return (size - (difference.bit_length() + 7) // 8) // TOKEN_BYTES


def prefix_length(length: int) -> int:
    """How many tokens of a sequence of this length are in its prefix."""
    return (length - 1) // PREFIX_UNIT * PREFIX_UNIT if length else 0


def outline(packed: bytes) -> bytes:
    """Return a short sample of packed tokens, which tells most sequences apart."""
    return packed[::_OUTLINE_STRIDE] + packed[-_OUTLINE_STRIDE:]


class Tokens(msgspec.Struct, frozen=True, cache_hash=True, gc=False):
    """A token sequence in two packed parts, so that a step need not touch all of a long one.

    The *prefix* has a multiple of `PREFIX_UNIT` tokens, and the *suffix* has the other 1 to
    `PREFIX_UNIT`. So a context mostly has the prefix of its parent. If they hold the same `bytes`
    object, which keeps its hash, then hashing and comparing them reads only the suffixes. Equal
    copies work too, more slowly.
    """

    prefix: bytes
    suffix: bytes
    length: int

    @staticmethod
    def of(packed: bytes) -> "Tokens":
        length = len(packed) // TOKEN_BYTES
        cut = prefix_length(length) * TOKEN_BYTES
        return Tokens(packed[:cut], packed[cut:], length)

    @staticmethod
    def from_ids(ids: Sequence[int]) -> "Tokens":
        return Tokens.of(pack(ids))

    def packed(self) -> bytes:
        return self.prefix + self.suffix

    def slice(self, start: int, end: int) -> bytes:
        """The packed tokens at positions `start` to `end - 1`."""
        low, high, cut = start * TOKEN_BYTES, end * TOKEN_BYTES, len(self.prefix)
        if low >= cut:
            return self.suffix[low - cut : max(high - cut, 0)]
        return self.prefix[low:high] + self.suffix[: max(high - cut, 0)]

    def truncated(self, length: int) -> "Tokens":
        if length >= self.length:
            return self
        in_suffix = length * TOKEN_BYTES - len(self.prefix)
        if in_suffix > 0:
            return Tokens(self.prefix, self.suffix[:in_suffix], length)
        return Tokens.of(self.prefix[: length * TOKEN_BYTES])

    def extended(self, packed: bytes) -> "Tokens":
        suffix = self.suffix + packed
        if len(suffix) > PREFIX_UNIT * TOKEN_BYTES:
            return Tokens.of(self.prefix + suffix)
        return Tokens(self.prefix, suffix, self.length + len(packed) // TOKEN_BYTES)

    def appended(self, token: int) -> "Tokens":
        return self.extended(pack_one(token))


NO_TOKENS = Tokens.of(b"")


def each_appended(contexts: Iterable[Tokens], tokens: Iterable[int]) -> list[Tokens]:
    """Return each context with the corresponding token appended."""
    full = PREFIX_UNIT * TOKEN_BYTES
    return [
        Tokens(context.prefix, context.suffix + token, context.length + 1)
        if len(context.suffix) < full
        else context.extended(token)
        for context, token in zip(contexts, pack_each(tokens), strict=True)
    ]


def last_tokens(contexts: Iterable[Tokens]) -> list[int]:
    return unpack(b"".join([context.suffix[-TOKEN_BYTES:] for context in contexts])).tolist()


def in_order(adapter_ids: Iterable[int], contexts: Sequence[Tokens]) -> list[int]:
    """The indices of contexts, sorted so that those which start alike are side by side."""
    order = sorted(range(len(contexts)), key=[each.suffix for each in contexts].__getitem__)
    starts = list(zip(adapter_ids, [each.prefix for each in contexts], strict=True))
    if starts.count(starts[0]) < len(starts):
        # A sample of each prefix comes first, to spare comparing long ones.
        stride = _OUTLINE_STRIDE
        keys = sorted([(i, p[::stride] + p[-stride:], p) for i, p in set(starts)])
        ranks = {(i, prefix): rank for rank, (i, _, prefix) in enumerate(keys)}
        order.sort(key=list(map(ranks.__getitem__, starts)).__getitem__)
    return order
