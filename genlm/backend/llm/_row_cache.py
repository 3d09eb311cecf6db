"""A least-recently-used cache of rows."""

from collections import OrderedDict

import numpy as np

from ._queries import Answer

_DEFAULT_BYTES = 256 << 20
_DEFAULT_MAX_ROWS = 4096  # keys take memory too, which matters when rows are small
_SLAB_BYTES = 32 << 20  # NumPy asks for huge pages for large arrays, which spares most page faults

RowKey = tuple[int, bytes]  # adapter id, tokens


class RowCache:
    """Not thread-safe. A row from `get` is borrowed: a later `put` may overwrite it."""

    def __init__(self, capacity: int | None, width: int) -> None:
        if capacity is None:
            capacity = min(_DEFAULT_BYTES // (4 * width), _DEFAULT_MAX_ROWS)
        self._capacity = capacity
        self._width = width
        self._unused: list[Answer] = []
        self._rows: OrderedDict[RowKey, Answer] = OrderedDict()

    def get(self, key: RowKey) -> Answer | None:
        row = self._rows.get(key)
        if row is not None:
            self._rows.move_to_end(key)
        return row

    def put(self, key: RowKey, row: Answer) -> None:
        if not self._capacity:
            return
        buffer = self._buffer()
        buffer[:] = row
        self._rows[key] = buffer

    def clear(self) -> None:
        self._rows.clear()
        self._unused.clear()

    def _buffer(self) -> Answer:
        room = self._capacity - len(self._rows)
        if not room:
            return self._rows.popitem(last=False)[1]
        if not self._unused:
            count = min(room, _SLAB_BYTES // (4 * self._width) + 1)
            self._unused = list(np.empty((count, self._width), dtype=np.float32))[::-1]
        return self._unused.pop()
