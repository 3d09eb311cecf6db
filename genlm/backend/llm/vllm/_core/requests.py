"""Decides which of a step's pieces continue a request that the model runner already has.

The runner copies in every token of a new request. To save that, a piece that adds one token to a
piece of the last step continues that piece's request, and the worker replaces the sampled token
with ours. Either way the runner ends up with the same tokens and blocks.
"""

import itertools
from collections.abc import Sequence

from .placement import Placement


class Requests:
    """The requests of the last step.

    Args:
        may_continue: If false, every piece gets a new request.
        rows_in_order: Start new requests if continuing old ones would reorder a step's whole rows.
            On a CPU, rows that are in order go straight into shared memory, which saves more.
    """

    def __init__(self, may_continue: bool, rows_in_order: bool) -> None:
        self._may_continue = may_continue
        self._rows_in_order = rows_in_order
        self._ids = map(str, itertools.count())
        self._last: list[Placement] = []

    def assign(self, placements: Sequence[Placement], has_whole_rows: bool) -> set[str]:
        """Give each piece's placement a request. Returns those of the last step that have ended."""
        left = set(self._last) if self._may_continue else set()
        earlier: list[Placement | None] = []
        for new in placements:
            parent, last = new.parent, new.last
            if (
                parent is not None
                and parent in left
                and new.states == parent.states  # it must keep all of the parent's blocks
                and (last is parent.last or (last is not None and last.parent is parent.last))
            ):
                left.remove(parent)
                earlier.append(parent)
            else:
                earlier.append(None)
        if self._rows_in_order and has_whole_rows and earlier != self._last:
            earlier = [None] * len(placements)
        for new, parent in zip(placements, earlier, strict=True):
            if parent is None:
                new.request_id = next(self._ids)
            else:
                new.request_id, new.added = parent.request_id, parent.added + 1
        ended = {each.request_id for each in set(self._last).difference(earlier)}
        self._last = list(placements)
        return ended
