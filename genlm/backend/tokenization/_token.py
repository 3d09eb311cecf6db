"""A byte string that knows its token id."""

import operator
from collections.abc import Callable
from typing import Any, Self


def _comparison(name: str) -> Callable[["Token", object], bool]:
    by_id, by_content = getattr(operator, name), getattr(bytes, name)

    def compare(self: "Token", other: object) -> bool:
        if isinstance(other, Token):
            return by_id(self.token_id, other.token_id)
        return by_content(self, other)

    return compare


class Token(bytes):
    """The bytes of one vocabulary entry, together with its id.

    Two tokens compare by id, since distinct ids may have equal bytes. A token and plain bytes
    compare by content. The hash is that of the id, so plain bytes do not find a token in a
    dict or set.

    Args:
        token_id: The token's index in the vocabulary.
        byte_string: The bytes that the token stands for.

    Attributes:
        token_id: The token's index in the vocabulary.

    Raises:
        TypeError: If `token_id` is not an `int` or `byte_string` is not `bytes`.
    """

    token_id: int

    def __new__(cls, token_id: int, byte_string: bytes) -> Self:
        if not isinstance(token_id, int):
            raise TypeError(f"token_id must be an int, got {type(token_id).__name__}")
        if not isinstance(byte_string, bytes):
            raise TypeError(f"byte_string must be bytes, got {type(byte_string).__name__}")
        token = bytes.__new__(cls, byte_string)
        token.token_id = token_id
        return token

    @property
    def byte_string(self) -> bytes:
        """The content as plain `bytes`."""
        return self[:]

    @staticmethod
    def as_bytes(x: Any) -> Any:
        """Return a token's content as plain `bytes`, and anything else unchanged."""
        return x.byte_string if isinstance(x, Token) else x

    @staticmethod
    def is_plain_bytes(x: object) -> bool:
        """Return whether `x` is `bytes` but not a token."""
        return isinstance(x, bytes) and not isinstance(x, Token)

    def __repr__(self) -> str:
        return f"Token(token_id={self.token_id}, byte_string={self.byte_string!r})"

    def __reduce__(self) -> tuple[type[Self], tuple[int, bytes]]:
        return type(self), (self.token_id, self.byte_string)

    def __hash__(self) -> int:
        return hash(self.token_id)

    __eq__, __ne__ = _comparison("__eq__"), _comparison("__ne__")
    __lt__, __le__ = _comparison("__lt__"), _comparison("__le__")
    __gt__, __ge__ = _comparison("__gt__"), _comparison("__ge__")
