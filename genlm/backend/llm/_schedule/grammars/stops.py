"""What stop ids and stop strings mean under a grammar.

A stop ends a generation if the grammar's text is complete just before it, or else just after it.
Any other is text like the rest. Wherever the text is complete between two tokens, a stop may begin.
"""

import bisect
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._grammars.matcher import Matcher
from ..._tokens import unpack

Bits = NDArray[np.uint8]  # a packed mask, which may be shared

_MAX_KEPT_MASKS = 256


class Spellings:
    """Finds a model's tokens by their bytes, from any thread. Only stop strings need its index."""

    def __init__(self, vocab: Sequence[bytes], readable: int) -> None:
        self.vocab, self.readable = vocab, readable
        self._masks: dict[tuple[frozenset[bytes], bytes | None], Bits] = {}

    @functools.cached_property
    def longest(self) -> int:
        """The most bytes that a token has."""
        return max(map(len, self.vocab))

    def beginning(self, texts: frozenset[bytes], allowed: bytes | None) -> Bits:
        """The tokens with which the allowed ones can begin to write one of these texts."""
        if (bits := self._masks.get((texts, allowed))) is None:
            is_allowed = np.ones(len(self.vocab), np.bool_)
            if allowed is not None:
                is_allowed = np.unpackbits(np.frombuffer(allowed, np.uint8), bitorder="little") > 0
            mask = np.zeros(len(self.vocab), np.bool_)
            for text in texts:
                mask[self._first_tokens(text[: self.longest + 1], is_allowed)] = True
            if len(self._masks) >= _MAX_KEPT_MASKS:
                self._masks.clear()
            bits = self._masks[texts, allowed] = np.packbits(mask, bitorder="little")
        return bits

    def spell(self, text: bytes) -> list[int] | None:
        """Tokens for a short text, the longest first, or None if they leave a part of it."""
        tokens = []
        while text:
            size = next((n for n in range(len(text), 0, -1) if self._find(text[:n])), 0)
            if not size:
                return None
            tokens.append(self._find(text[:size])[0])
            text = text[size:]
        return tokens

    def _first_tokens(self, text: bytes, is_allowed: NDArray[np.bool_]) -> list[int]:
        """The first of each series of tokens that writes a text. The last may reach past it."""
        starts: list[int] = []  # from which allowed tokens can write the rest, the nearest last

        def options(start: int) -> Iterator[list[int]]:
            yield from (self._find(text[start:end]) for end in reversed(starts))
            yield self._find(text[start:], or_longer=True)

        for start in range(len(text) - 1, 0, -1):
            if any(ids and is_allowed[ids].any() for ids in options(start)):
                starts.append(start)
        return list(itertools.chain(*options(0)))

    @functools.cached_property
    def _sorted(self) -> tuple[list[bytes], list[int]]:
        """The readable tokens' bytes in order, and their ids."""
        texts = [token[:] for token in self.vocab[: self.readable]]  # a `Token` compares by its id
        ids = sorted(range(len(texts)), key=texts.__getitem__)
        return [texts[i] for i in ids], ids

    def _find(self, text: bytes, or_longer: bool = False) -> list[int]:
        texts, ids = self._sorted
        last = text + b"\xff" * self.longest if or_longer else text
        return ids[bisect.bisect_left(texts, text) : bisect.bisect_right(texts, last)]


class Place(NamedTuple):
    """Where a generation is after its held tokens."""

    matcher: Matcher | None  # which has taken them all, if the grammar has them as text
    taken: int = 0  # how many of them it has as text
    rests: frozenset[bytes] = frozenset()  # of the stop strings begun after a complete text
    cut: int | None = None  # if a stop has ended it, how many of the last bytes are not text


class Stops:
    """One generation's stops.

    Its last tokens are *held* back from its matcher while they may be part of a stop. So all here
    follows from the tokens alone, wherever calls began and ended.
    """

    def __init__(self, ids: bytes, strings: tuple[bytes, ...], spellings: Spellings) -> None:
        self.ids, self.id_bits = _as_set_and_bits(ids, len(spellings.vocab))
        self.strings = frozenset(strings)
        self._spellings, self._vocab = spellings, spellings.vocab

    def count_held(self, tokens: Sequence[int]) -> int:
        """How many of the last of these tokens are to be held."""
        count = int(tokens[-1] in self.ids)
        if not self.strings:
            return count
        pieces = [self._vocab[token] for token in tokens[-max(map(len, self.strings)) :]]
        text = b"".join(pieces)
        first = min((start for start, _ in self._matches(text, pieces[-1])), default=len(text))
        ends = itertools.accumulate(map(len, pieces))
        return max(count, sum(end > first for end in ends))

    def place_after(self, matcher: Matcher, held: Sequence[int]) -> Place:
        """Follow the held tokens from a matcher that has all before them, and stays as it is."""
        pieces = [self._vocab[token] for token in held]
        text = b"".join(pieces)
        # By position in `text`: where a whole stop begins or ends, and where part of one begins.
        edges = {len(text) - len(pieces[-1]), len(text)} if held[-1] in self.ids else set()
        begun: defaultdict[int, list[bytes]] = defaultdict(list)
        for start, stop in self._matches(text, pieces[-1]):
            if (size := len(text) - start) >= len(stop):
                edges |= {start, start + len(stop)}
            else:  # `Spellings.beginning` looks no further
                begun[start].append(stop[size : size + self._spellings.longest + 1])

        rests: set[bytes] = set()
        offset = 0
        for index, (token, piece) in enumerate(zip(held, pieces, strict=True)):
            for at in range(offset, offset + max(len(piece), 1)):
                if (at in edges or at in begun) and self._completes(matcher, text[offset:at]):
                    if at in edges:
                        return Place(None, cut=len(text) - at)
                    rests.update(begun[at])
            matcher = matcher if index else matcher.copy()
            if not matcher.take(token):
                return Place(None, index, frozenset(rests))
            offset += len(piece)
        if offset in edges and matcher.is_complete:
            return Place(None, cut=0)
        return Place(matcher, len(held), frozenset(rests))

    def _matches(self, text: bytes, last: bytes) -> Iterator[tuple[int, bytes]]:
        """Each start of a stop string that reaches into the text's last token, or on past it."""
        for stop in self.strings:
            start = max(len(text) - len(last) - len(stop), -1)
            while (start := text.find(stop[:1], start + 1)) >= 0:
                if stop.startswith(text[start : start + len(stop)]):
                    yield start, stop

    def _completes(self, matcher: Matcher, part: bytes) -> bool:
        """Whether the text is complete after the first part of a token."""
        if not part:
            return matcher.is_complete
        tokens, matcher = self._spellings.spell(part), matcher.copy()
        return tokens is not None and all(map(matcher.take, tokens)) and matcher.is_complete


@functools.lru_cache(maxsize=64)
def _as_set_and_bits(ids: bytes, width: int) -> tuple[frozenset[int], Bits]:
    mask = np.zeros(width, np.bool_)
    mask[unpack(ids)] = True
    return frozenset(unpack(ids).tolist()), np.packbits(mask, bitorder="little")
