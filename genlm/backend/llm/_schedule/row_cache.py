"""A least-recently-used cache of rows."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence

from .._batch import Floats
from .._tokens import Tokens

# How often the cache had been cleared, an adapter id and a context.
RowKey = tuple[int, int, Tokens]

_DEFAULT_BYTES = 256 << 20
_DEFAULT_MAX_ROWS = 4096  # keys take memory too, which matters when rows are small


def default_capacity(width: int) -> int:
    return min(_DEFAULT_BYTES // (4 * width), _DEFAULT_MAX_ROWS)


class RowCache:
    """Holds recent rows. `get` needs no lock: rows never change, and only one thread adds them."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._rows: OrderedDict[Hashable, Floats] = OrderedDict()

    def __len__(self) -> int:
        return len(self._rows)

    def get(self, keys: Sequence[Hashable]) -> dict[int, Floats]:
        """The rows that it has, by the index of their key."""
        rows = self._rows
        found = {at: row for at, row in enumerate(map(rows.get, keys)) if row is not None}
        for at in found:
            try:  # noqa: SIM105 - `suppress` takes longer than all the rest
                rows.move_to_end(keys[at])
            except KeyError:
                pass  # it has just been evicted
        return found

    def put(self, entries: Iterable[tuple[Hashable, Floats]]) -> None:
        rows = self._rows
        rows.update(entries)
        for _ in range(len(rows) - self._capacity):
            rows.popitem(False)

    def clear(self) -> None:
        self._rows = OrderedDict()
