"""The bytes and text behind each token id."""

from ._token import Token
from ._vocab import decode_vocab

__all__ = ["Token", "decode_vocab"]
