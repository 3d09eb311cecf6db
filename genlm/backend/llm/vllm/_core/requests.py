"""Decides which of a step's pieces continue a request that the model runner already has.

The runner copies in every token of a new request. To save that, a piece that adds one token to a
piece of the last step continues that piece's request, and the worker replaces the sampled token
with ours. Either way the runner ends up with the same tokens and blocks.
"""

import itertools
from collections.abc import Sequence

import msgspec

from ..._schedule.jobs import Piece
from .block_pool import Tables
from .placement import Placement


class RunnerRequest(msgspec.Struct, eq=False, gc=False):
    id: str
    added: int  # how many tokens it has gained since it was new
    new_blocks: Tables | None  # by layer group, if it has gained any in this step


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
        self._last: dict[Placement, RunnerRequest] = {}  # in order

    def assign(self, pieces: Sequence[Piece[Placement]]) -> tuple[list[RunnerRequest], set[str]]:
        """A request for each piece, and the ids of the last step's that have ended."""
        left = self._last.copy() if self._may_continue else {}
        earlier = [
            left.pop(new.parent, None) if new.parent and new.continues_parent() else None
            for _, _, _, new in pieces
        ]
        if self._rows_in_order and _has_buffers(pieces) and earlier != [*self._last.values()]:
            earlier = [None] * len(pieces)
        requests = {}
        for (_, _, _, placement), before in zip(pieces, earlier, strict=True):
            if before is None:
                requests[placement] = RunnerRequest(next(self._ids), 0, None)
            else:
                requests[placement] = RunnerRequest(before.id, before.added + 1, placement.gained())
        ended = {request.id for request in set(self._last.values()).difference(earlier)}
        self._last = requests
        return list(requests.values()), ended


def _has_buffers(pieces: Sequence[Piece[Placement]]) -> bool:
    return any(read.buffer is not None for piece in pieces for read in piece.job.reads)
