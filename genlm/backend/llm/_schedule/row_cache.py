"""A least-recently-used cache of rows."""

import contextlib
from collections import OrderedDict
from collections.abc import Hashable

from .._reduce.ops import Answer

_DEFAULT_BYTES = 256 << 20
_DEFAULT_MAX_ROWS = 4096  # keys take memory too, which matters when rows are small


def default_capacity(width: int) -> int:
    return min(_DEFAULT_BYTES // (4 * width), _DEFAULT_MAX_ROWS)


class RowCache:
    """Any thread may `get`, with no lock: rows never change, and only one thread adds them."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._rows: OrderedDict[Hashable, Answer] = OrderedDict()

    def __len__(self) -> int:
        return len(self._rows)

    def get(self, key: Hashable) -> Answer | None:
        row = self._rows.get(key)
        if row is not None:
            with contextlib.suppress(KeyError):  # it has just been evicted
                self._rows.move_to_end(key)
        return row

    def put(self, key: Hashable, row: Answer) -> None:
        rows = self._rows
        rows[key] = row
        if len(rows) > self._capacity:
            rows.popitem(last=False)

    def clear(self) -> None:
        self._rows = OrderedDict()
