"""Where a piece's KV state is, in a form that costs the same for a context of any length."""

from collections.abc import Sequence

import msgspec

from .block_pool import Ids, Tables
from .block_tree import Anchor, Block


class Placement(msgspec.Struct, eq=False, gc=False):
    """Says which blocks hold a piece's KV. Call its methods only while its step is planned."""

    recurrent: Sequence[bool]  # by layer group
    anchor: Anchor | None  # this and `last` are None if no layer attends
    last: Block | None
    states: Ids = ()  # the block of each recurrent group
    # If the piece adds one token to a piece of the last step: that piece's placement.
    parent: "Placement | None" = None
    request_id: str = ""  # in the model runner
    added: int = 0  # how many tokens that request has gained since it was new

    def tables(self) -> Tables:
        attention = self.anchor.tables_to(self.last) if self.anchor and self.last else []
        return self._by_group(attention, [[state] for state in self.states])

    def gained(self) -> Tables:
        """Each group's new block, for a placement that goes on after its parent's last block."""
        assert self.last is not None
        return self._by_group([[block] for block in self.last.ids], [[] for _ in self.states])

    def _by_group(self, attention: Tables, states: Tables) -> Tables:
        if not states:
            return attention
        kinds = iter(attention), iter(states)
        return [next(kinds[is_recurrent]) for is_recurrent in self.recurrent]
