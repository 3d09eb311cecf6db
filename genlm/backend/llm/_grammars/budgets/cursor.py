"""A position in a grammar that has budgets."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable, Sequence

import numpy as np

from ..cursor import Cursor, MatcherError, special_at_start
from ..vocabulary import Index
from .header import Budget
from .masks import Masks
from .readings import Closing, Inside, Outside, Reader, Reading


class BudgetCursor:
    """Does what a `Cursor` does, for all the readings of a text."""

    def __init__(self, index: Index, budgets: Sequence[Budget], start: Cursor) -> None:
        self._reader = Reader(index, budgets, start)
        self._masks = Masks(self._reader)
        self._readings = self._settled(self._reader.after([Outside(0)], b""))

    @property
    def is_complete(self) -> bool:
        cursor_of = self._reader.cursor_of
        return any(isinstance(r, Outside) and cursor_of(r).is_complete for r in self._readings)

    @property
    def must_end(self) -> bool:
        cursor_of = self._reader.cursor_of
        return all(isinstance(r, Outside) and cursor_of(r).must_end for r in self._readings)

    def plainest(self) -> BudgetCursor | Cursor:
        """What to go on with: a plain cursor, once there is one reading and no budget ahead."""
        match self._readings:
            case [Outside(number, cursor) as only] if not self._reader.next[number]:
                return cursor or self._reader.cursor_of(only).copy()
        return self

    def copy(self) -> BudgetCursor:
        duplicate = copy.copy(self)
        duplicate._readings = [
            Outside(r.number, r.cursor.copy()) if isinstance(r, Outside) and r.cursor else r
            for r in self._readings
        ]
        return duplicate

    def take(self, token: int) -> bool:
        text = self._reader.index.texts[token]
        able = [each for each in self._readings if text or isinstance(each, Outside)]
        self._readings = self._settled(self._reader.after(able, text, token))
        return bool(self._readings)

    def take_allowed(self, tokens: Sequence[int]) -> None:
        if not all(map(self.take, tokens)):
            raise MatcherError("it rejects a token that it has forced")

    def forced_bytes(self) -> bytes:
        if any(isinstance(each, Inside) for each in self._readings):
            return b""
        forced = [self._forced_in(each) for each in self._readings] or [b""]
        low, high = min(forced), max(forced)  # what these start with, all do
        return low[: next((i for i, byte in enumerate(low) if byte != high[i]), None)]

    def first_allowed(self, text: bytes, tokens: Sequence[int], next_bytes: bytes) -> int | None:
        match self._readings:
            case [Outside(number) as only]:
                cursor, ahead = self._reader.cursor_of(only), self._reader.next[number]
                if not any(self._reader.enter(cursor, [*tokens], each) for each in ahead):
                    return cursor.first_allowed(text, tokens, next_bytes)  # which is faster
        allowed = (self._reader.allows(self._readings, text + bytes([b])) for b in next_bytes)
        return next((i for i, is_allowed in enumerate(allowed) if is_allowed), None)

    def mask(self) -> bytes:
        nothing = np.zeros(self._reader.index.mask_size, np.uint8)
        return functools.reduce(
            np.bitwise_or, map(self._masks.of, self._readings), nothing
        ).tobytes()

    def counters(self) -> str:
        outside = (each for each in self._readings if isinstance(each, Outside) and each.cursor)
        return self._reader.cursor_of(next(outside, Outside(0))).counters()

    def _forced_in(self, reading: Reading) -> bytes:
        if isinstance(reading, Outside):
            return self._reader.cursor_of(reading).forced_bytes()
        assert isinstance(reading, Closing)
        return reading.rest + self._forced_in(Outside(reading.number))

    def _settled(self, readings: Iterable[Reading]) -> list[Reading]:
        """Have the cursors take their tokens, and drop the readings that add nothing."""
        kept: list[Reading] = []
        roomiest: dict[tuple[int, bytes, bytes], Inside] = {}
        for reading in dict.fromkeys(readings):  # all are found before any cursor moves
            if isinstance(reading, Inside):
                key = reading.number, reading.begun, reading.state
                roomiest[key] = max(reading, roomiest.get(key, reading))
                continue
            if isinstance(reading, Outside):
                if reading.tokens:
                    cursor = reading.cursor or self._reader.cursor_of(reading).copy()
                    cursor.take_allowed(reading.tokens)
                    reading = Outside(reading.number, cursor)
                if self._reader.next[reading.number] and (
                    special_at_start(self._forced_in(reading)) in self._reader.index.marks
                ):
                    continue  # only free text can follow, which has its own reading
            kept.append(reading)
        return [*kept, *roomiest.values()]
