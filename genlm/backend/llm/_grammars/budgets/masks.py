"""The tokens that a reading allows. Most of that is worked out once for a grammar."""

import bisect
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from .readings import Inside, Outside, Reader, Reading
from .searches import Ids

Bits = NDArray[np.uint8]

_MAX_KEPT = 256  # masks
_PLENTY = 4  # tokens left, which is enough for any token and the rest of its last character


class Masks:
    """All texts in one grammar share it, on any thread. Nobody may change a mask."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self._texts = reader, reader.index.texts
        self._kept: dict[Reading, Bits] = {}
        self._entering: dict[tuple[int, bytes], Ids] = {}

    def of(self, reading: Reading) -> Bits:
        if isinstance(reading, Outside) and reading.cursor is not None:
            return self._outside(reading)
        if isinstance(reading, Inside) and reading.left > _PLENTY:
            reading = Inside(reading.number, _PLENTY, reading.begun, reading.state)
        if (mask := self._kept.get(reading)) is None:
            if isinstance(reading, Outside):
                mask = self._outside(reading)
            elif isinstance(reading, Inside):
                mask = self._inside(reading)
            else:
                mask = self._tried(reading, self._reader.searches.agreeing(reading.rest))
            if len(self._kept) >= _MAX_KEPT:
                self._kept = {}
            self._kept[reading] = mask
        return mask

    def _inside(self, reading: Inside) -> Bits:
        characters, budget = self._reader.characters, self._reader.budgets[reading.number]
        if reading.state:
            return self._tried(reading, characters.continuing)
        ending = self._reader.searches.completing(budget.until, reading.begun, budget.head)
        is_plain = characters.is_whole.copy()
        is_plain[ending] = False
        plain = np.packbits(is_plain, bitorder="little")
        return plain | self._tried(reading, [*ending, *characters.unfinished])

    def _tried(self, reading: Reading, ids: Iterable[int]) -> Bits:
        flags = np.zeros(len(self._texts), np.bool_)
        flags[[i for i in ids if self._texts[i] and self._takes(reading, self._texts[i])]] = True
        return np.packbits(flags, bitorder="little")

    def _takes(self, reading: Reading, text: bytes) -> bool:
        return next(self._reader.after([reading], text), None) is not None

    def _outside(self, reading: Outside) -> Bits:
        reader = self._reader
        cursor = reading.cursor or reader.cursor_of(reading).copy()
        mask = np.frombuffer(cursor.mask(), np.uint8, reader.index.mask_size)
        if not any(reader.next[reading.number].values()):
            return mask
        flags = np.unpackbits(mask, bitorder="little")
        for number in reader.next[reading.number]:
            for ids in self._spanning(reading, number, flags):
                flags[ids] = 1
        return np.packbits(flags, bitorder="little")

    def _spanning(self, reading: Outside, number: int, flags: Bits) -> Iterator[Ids]:
        """The tokens in which a free text starts, unless they are allowed anyway.

        It walks through the sorted tokens as through a trie, as far as the grammar allows.
        """
        reader, cursor = self._reader, self._reader.cursor_of(reading)
        last_bytes = reader.next[reading.number][number]
        texts, ids = reader.searches.holding(last_bytes)
        is_open = flags[ids] == 0
        inside = reader.enter(cursor, [], number)
        if inside and inside.left:  # that is another reading, whose tokens need no search
            is_open &= np.unpackbits(self.of(inside), bitorder="little")[ids] == 0
        next_open = is_open.tobytes().find
        left = [(b"", 0, len(texts))]  # a text, and the span of the longer tokens that start so
        while left:
            before, low, high = left.pop()
            while (low := next_open(1, low, high)) >= 0:
                start = texts[low][: len(before) + 1]
                first = bisect.bisect_right(texts, start)
                low = bisect.bisect_right(texts, start + b"\xff", low, high)
                tokens = reader.index.in_bytes(start)
                if first == low or cursor.count_allowed(tokens) < len(tokens):
                    continue
                left.append((start, first, low))
                if start[-1] in last_bytes and (inside := reader.enter(cursor, tokens, number)):
                    if (number, start) not in self._entering:
                        fits = [self._starts(inside, t[len(start) :]) for t in texts[first:low]]
                        self._entering[number, start] = ids[first:low][fits]
                    yield self._entering[number, start]

    def _starts(self, inside: Inside, text: bytes) -> bool:
        budget = self._reader.budgets[inside.number]
        is_plain = text.isascii() and not (budget.until and budget.until in text + budget.head)
        return bool(is_plain and inside.left) or self._takes(inside, text)
