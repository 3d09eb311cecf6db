"""Who has each slot of the shared rows: nobody, an order in the engine, or the row cache."""

from collections import deque
from collections.abc import Callable, Sequence


class Slots:
    """The row cache keeps the newest `spare` rows where they are. By the time their slots are
    wanted back it has evicted most of them, so those are never copied."""

    def __init__(self, in_flight: int, spare: int) -> None:
        self.free = bytearray(b"\1" * (in_flight + spare))
        self.lent = 0
        self._spare = spare
        self._loans: deque[tuple[list[int], Callable[[], None]]] = deque()

    def take(self, count: int) -> Sequence[int]:
        """Consecutive slots where possible, since those are written in one go."""
        while (start := self.free.find(b"\1" * count)) < 0 and self._loans:
            self._recall_oldest()
        if start >= 0:
            self.free[start : start + count] = bytes(count)
            return range(start, start + count)
        slots = [slot for slot, free in enumerate(self.free) if free][:count]
        for slot in slots:
            self.free[slot] = False
        return slots

    def lend(self, slots: list[int], recall: Callable[[], None]) -> None:
        """The engine writes to these no more, but they may be read until `recall` has run."""
        if slots:
            self._loans.append((slots, recall))
            self.lent += len(slots)

    def recall_old(self) -> None:
        while self._loans and self.lent - len(self._loans[0][0]) >= self._spare:
            self._recall_oldest()

    def _recall_oldest(self) -> None:
        slots, recall = self._loans.popleft()
        recall()
        self.lent -= len(slots)
        for slot in slots:
            self.free[slot] = True
