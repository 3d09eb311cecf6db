"""A least-recently-used cache of rows."""

from collections import OrderedDict
from collections.abc import Iterable

import numpy as np

from .._seam.jobs import Answer

_DEFAULT_BYTES = 256 << 20
_DEFAULT_MAX_ROWS = 4096  # keys take memory too, which matters when rows are small
_SLAB_BYTES = 32 << 20  # NumPy asks for huge pages for large arrays, which spares most page faults

RowKey = tuple[int, bytes]  # adapter id, tokens


def default_capacity(width: int) -> int:
    return min(_DEFAULT_BYTES // (4 * width), _DEFAULT_MAX_ROWS)


class RowCache:
    """Not thread-safe. A row from `get` is good until the next `put` or `copy_borrowed`."""

    def __init__(self, capacity: int | None, width: int) -> None:
        self._capacity = default_capacity(width) if capacity is None else capacity
        self._width = width
        self._unused: list[Answer] = []
        self._rows: OrderedDict[RowKey, Answer] = OrderedDict()
        self._borrowed: set[RowKey] = set()

    def get(self, key: RowKey) -> Answer | None:
        row = self._rows.get(key)
        if row is not None:
            self._rows.move_to_end(key)
        return row

    def put(self, key: RowKey, row: Answer) -> None:
        """Add a new key. `row` is borrowed, and must not change before `copy_borrowed`."""
        self._rows[key] = row
        self._borrowed.add(key)
        if len(self._rows) > self._capacity:
            oldest, buffer = self._rows.popitem(last=False)
            if oldest in self._borrowed:
                self._borrowed.remove(oldest)
            else:
                self._unused.append(buffer)

    def copy_borrowed(self, keys: Iterable[RowKey]) -> None:
        for key in self._borrowed.intersection(keys):
            if not self._unused:
                room = self._capacity - len(self._rows) + len(self._borrowed)
                count = min(room, _SLAB_BYTES // (4 * self._width) + 1)
                self._unused = list(np.empty((count, self._width), dtype=np.float32))[::-1]
            self._borrowed.remove(key)
            buffer = self._unused.pop()
            buffer[:] = self._rows[key]
            self._rows[key] = buffer

    def clear(self) -> None:
        self._rows.clear()
        self._borrowed.clear()
        self._unused.clear()
