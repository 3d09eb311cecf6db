"""Decides which of a step's pieces continue a request that the model runner already has.

The runner copies in every token of a new request. To save that, a piece that adds one token to a
piece of the last step continues that piece's request, and the worker appends the token.
A fork starts a new request. Either way the runner ends up with the same tokens and blocks.
"""

import itertools

from .placement import Placement


class Requests:
    """The requests of the last step. Without `may_continue`, every piece gets a new one."""

    def __init__(self, may_continue: bool) -> None:
        self._may_continue = may_continue
        self._ids = map(str, itertools.count())
        self._last: list[Placement] = []

    def assign(self, placements: list[Placement], in_order: bool) -> set[str]:
        """Give each placement a request id, and return the last step's ids that do not continue.

        With `in_order`, requests continue only if the pieces follow the last step's one for one. On
        a CPU, rows that are in order go straight into shared memory, which saves more time.
        """
        is_reordered = in_order and [each.parent for each in placements] != self._last
        may_continue, left = self._may_continue and not is_reordered, set(self._last)
        for new in placements:
            parent, last = new.parent, new.last
            if (
                may_continue
                and parent is not None
                and parent in left
                and new.states == parent.states  # it must keep all of the parent's blocks
                and (last is parent.last or (last is not None and last.parent is parent.last))
            ):
                left.remove(parent)
                new.request_id, new.added = parent.request_id, parent.added + 1
            else:
                new.request_id = next(self._ids)
        self._last = placements
        return {each.request_id for each in left}
