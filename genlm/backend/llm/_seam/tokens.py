"""Token sequences as `bytes` of native int32, which hash, compare and travel at memcpy speed."""

import sys
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

TOKEN_BYTES = 4


def pack(ids: Sequence[int]) -> bytes:
    return np.array(ids, dtype=np.int32).tobytes()


def unpack(tokens: bytes) -> NDArray[np.int32]:
    """A read-only view of packed tokens."""
    return np.frombuffer(tokens, dtype=np.int32)


def appended(tokens: bytes, token: int) -> bytes:
    return tokens + token.to_bytes(TOKEN_BYTES, sys.byteorder)


def last_token(tokens: bytes) -> int:
    return int.from_bytes(tokens[-TOKEN_BYTES:], sys.byteorder)


def common_length(a: bytes, b: bytes) -> int:
    """How many leading tokens two packed sequences share."""
    size = min(len(a), len(b))
    difference = int.from_bytes(a[:size]) ^ int.from_bytes(b[:size])
    return (size - (difference.bit_length() + 7) // 8) // TOKEN_BYTES
