"""Remembers which masks an engine's workers hold, so that each is sent once."""

import itertools
from collections import Counter, OrderedDict

MaskChanges = dict[int, bytes | None]  # new masks by id; None tells the workers to drop one

_KEPT = 256  # besides those in use


class MaskLedger:
    def __init__(self) -> None:
        self._ids: OrderedDict[bytes, int] = OrderedDict()  # least recently used first
        self._uses: Counter[int] = Counter()  # by reads in flight
        self._next_id = itertools.count()

    def acquire(self, mask: bytes, changes: MaskChanges) -> int:
        """The mask's id. What the workers have to be told is added to `changes`."""
        if mask not in self._ids:
            while len(self._ids) >= _KEPT + len(self._uses):
                unused = next(m for m, i in self._ids.items() if i not in self._uses)
                changes[self._ids.pop(unused)] = None
            self._ids[mask] = next(self._next_id)
            changes[self._ids[mask]] = mask
        self._ids.move_to_end(mask)
        self._uses[self._ids[mask]] += 1
        return self._ids[mask]

    def release(self, mask_id: int) -> None:
        self._uses[mask_id] -= 1
        if not self._uses[mask_id]:
            del self._uses[mask_id]
