"""A least-recently-used cache of rows."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence

from .._batch import Floats

_DEFAULT_BYTES = 256 << 20
_DEFAULT_MAX_ROWS = 4096  # keys take memory too, which matters when rows are small


def default_capacity(width: int) -> int:
    return min(_DEFAULT_BYTES // (4 * width), _DEFAULT_MAX_ROWS)


class RowCache:
    """Any thread may `get`, with no lock: rows never change, and only one thread adds them."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._rows: OrderedDict[Hashable, Floats] = OrderedDict()

    def __len__(self) -> int:
        return len(self._rows)

    def get(self, keys: Sequence[Hashable]) -> list[Floats | None]:
        """Each key's row, if it has one."""
        rows = self._rows
        found = list(map(rows.get, keys))
        for key, row in zip(keys, found, strict=True):
            if row is not None:
                try:  # noqa: SIM105 - `suppress` takes longer than all the rest
                    rows.move_to_end(key)
                except KeyError:
                    pass  # it has just been evicted
        return found

    def put(self, entries: Iterable[tuple[Hashable, Floats]]) -> None:
        rows = self._rows
        for key, row in entries:
            rows[key] = row
            if len(rows) > self._capacity:
                rows.popitem(last=False)

    def clear(self) -> None:
        self._rows = OrderedDict()
