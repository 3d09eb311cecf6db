"""Who has each slot of the shared rows: nobody, an order in the engine, or the row cache."""

from collections.abc import Callable, Iterable, Sequence


class Slots:
    def __init__(self, count: int) -> None:
        self.free = bytearray(b"\1" * count)
        self._lent: dict[Callable[[], None], list[int]] = {}

    def take(self, count: int) -> Sequence[int]:
        """Low slots are warm in the CPU's cache, and consecutive ones are written in one go."""
        run = b"\1" * count
        if run not in self.free:
            self.recall()
        if (start := self.free.find(run)) >= 0:
            self.free[start : start + count] = bytes(count)
            return range(start, start + count)
        slots = [slot for slot, free in enumerate(self.free) if free][:count]
        for slot in slots:
            self.free[slot] = False
        return slots

    def lend(self, slots: Iterable[int], recall: Callable[[], None]) -> None:
        """The engine writes to these no more, but they may be read until `recall` has run."""
        self._lent.setdefault(recall, []).extend(slots)

    def recall(self) -> None:
        while self._lent:
            recall, slots = self._lent.popitem()
            recall()
            for slot in slots:
                self.free[slot] = True
