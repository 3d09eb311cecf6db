"""A bounded map for what is known of the prefixes and masks that are in use."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

_LOOKUPS = 1 << 13  # twice the queries that an engine holds
_BYTES = 64 << 20


class Recent(Generic[V]):
    """Keeps an entry while it is in use, and forgets it soon after.

    Time passes in periods, each of a number of lookups or of bytes used. An entry that goes unused
    for a whole period is passed to `on_forget`. Threads need no lock: a race only loses entries.
    """

    def __init__(
        self,
        on_forget: Callable[[Iterable[V]], object] = lambda values: None,
        period_bytes: int | None = None,
    ) -> None:
        self._on_forget, self._period_bytes = on_forget, period_bytes
        self._current: dict[Hashable, tuple[V, int]] = {}  # with each entry's bytes
        self._previous: dict[Hashable, tuple[V, int]] = {}
        self._lookups = self._bytes = 0

    def get(self, key: Hashable) -> V | None:
        self._lookups += 1
        if self._lookups > _LOOKUPS:
            self._begin_period()
        entry = self._current.get(key)
        if entry is None:
            entry = self._previous.pop(key, None)
            if entry is None:
                return None
            self.put(key, *entry)
        return entry[0]

    def get_all(self, keys: Sequence[K]) -> dict[K, V]:
        """The values of those keys that have one."""
        self._lookups += len(keys)
        if self._lookups > _LOOKUPS:
            self._begin_period()
        found = {key: entry[0] for key in keys if (entry := self._current.get(key))}
        older = [(key, *entry) for key in keys if (entry := self._previous.pop(key, None))]
        self.put_all(older)
        return found | {key: value for key, value, _ in older}

    def put(self, key: Hashable, value: V, size: int) -> None:
        """Set an entry that holds about `size` bytes.

        `get` its key first, or an older value for it may later be passed to `on_forget`.
        """
        self.put_all([(key, value, size)])

    def put_all(self, entries: Iterable[tuple[Hashable, V, int]]) -> None:
        for key, value, size in entries:
            if self._bytes + size > (self._period_bytes or _BYTES):
                self._begin_period()
            self._current[key] = value, size
            self._bytes += size

    def _begin_period(self) -> None:
        unused, self._previous, self._current = self._previous, self._current, {}
        self._lookups = self._bytes = 0
        self._on_forget([value for value, _ in unused.values()])
