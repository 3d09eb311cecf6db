"""Tells how tokens leave the last character of a text: whole, or lacking bytes.

A *state* is b"" between characters. Inside one, it is a first byte that asks for the same rest.
"""

import codecs
import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_LACKING = {1: b"\xc2", 2: b"\xe1", 3: b"\xf1"}
_NARROW = b"\xe0", b"\xed", b"\xf0", b"\xf4"  # these allow fewer second bytes


def state_after(state: bytes, text: bytes) -> bytes | None:
    """The state after more bytes, or None if that is no UTF-8."""
    if not state and text.isascii():
        return b""
    text = state + text
    try:
        rest = text[codecs.utf_8_decode(text, "strict", False)[1] :]
    except UnicodeDecodeError:
        return None
    if not rest or rest in _NARROW:
        return rest
    is_surrogate = rest[0] == 0xED and rest[1] >= 0xA0  # the decoder waits for its third byte
    return None if is_surrogate else _LACKING[_lacking(rest)]


def _lacking(start: bytes) -> int:
    return 2 + (start[0] >= 0xE0) + (start[0] >= 0xF0) - len(start)


class Characters:
    """What a vocabulary's tokens do to a state."""

    def __init__(self, texts: Sequence[bytes]) -> None:
        self._texts = texts
        self.continuing = [i for i, text in enumerate(texts) if b"\x80" <= text < b"\xc0"]
        states = [state_after(b"", text) if text else None for text in texts]
        self.is_whole: NDArray[np.bool_] = np.array([state == b"" for state in states])
        self.unfinished = [i for i, state in enumerate(states) if state]
        self.can_finish = functools.cache(self._can_finish)

    def _can_finish(self, state: bytes, count: int) -> bool:
        """Whether this many tokens, or fewer, can end between characters."""
        if not state or count >= _lacking(state):
            return True
        states = {state_after(state, self._texts[i]) for i in self.continuing if count}
        return any(each is not None and self.can_finish(each, count - 1) for each in states)
