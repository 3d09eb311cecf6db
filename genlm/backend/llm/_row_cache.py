"""A least-recently-used cache of rows."""

from collections import OrderedDict

import numpy as np

from ._queries import Answer

_DEFAULT_BYTES = 256 << 20
_DEFAULT_MAX_ROWS = 4096  # keys take memory too, which matters when rows are small

RowKey = tuple[int, bytes]  # adapter id, tokens


class RowCache:
    """Not thread-safe. A row from `get` is borrowed: a later `put` may overwrite it."""

    def __init__(self, capacity: int | None, width: int) -> None:
        if capacity is None:
            capacity = min(_DEFAULT_BYTES // (4 * width), _DEFAULT_MAX_ROWS)
        self._capacity = capacity
        self._rows: OrderedDict[RowKey, Answer] = OrderedDict()

    def get(self, key: RowKey) -> Answer | None:
        row = self._rows.get(key)
        if row is not None:
            self._rows.move_to_end(key)
        return row

    def put(self, key: RowKey, row: Answer) -> None:
        if not self._capacity:
            return
        full = len(self._rows) >= self._capacity
        buffer = self._rows.popitem(last=False)[1] if full else np.empty_like(row)
        buffer[:] = row
        self._rows[key] = buffer

    def clear(self) -> None:
        self._rows.clear()
