"""Searches of a whole vocabulary. Each takes milliseconds, so all grammars share the results."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.intp]

_MAX_KEPT = 32  # results of each kind


class Searches:
    """Any thread may use it. Nobody may change a result."""

    def __init__(self, texts: Sequence[bytes]) -> None:
        self._texts = texts
        kept = functools.lru_cache(_MAX_KEPT)
        self.completing = kept(self._completing)
        self.agreeing = kept(self._agreeing)
        self.holding = kept(self._holding)

    def _completing(self, until: bytes, before: bytes, after: bytes) -> list[int]:
        """The tokens that make `until` appear, when they stand between two texts."""
        return [i for i, text in enumerate(self._texts) if until and until in before + text + after]

    def _agreeing(self, rest: bytes) -> list[int]:
        """The tokens that start with a text, or that it starts with."""
        return [i for i, t in enumerate(self._texts) if t.startswith(rest) or rest.startswith(t)]

    def _holding(self, some: bytes) -> tuple[list[bytes], Ids]:
        """The tokens that have one of some bytes before their last, sorted, and their ids."""
        lacks = frozenset(some).isdisjoint
        pairs = sorted(
            (text, i)
            for i, text in enumerate(self._texts)
            if not lacks(text[:-1]) and 0xFF not in text
        )
        return [text for text, _ in pairs], np.array([i for _, i in pairs], np.intp)
