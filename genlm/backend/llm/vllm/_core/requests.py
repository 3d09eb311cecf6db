"""Decides which of a step's pieces continue a request that the model runner already has.

The runner copies in every token of a new request. To save that, a piece that adds one token to a
piece of the last step continues that piece's request, and the worker replaces the sampled token
with ours. Either way the runner ends up with the same tokens and blocks.
"""

import itertools
from collections.abc import Sequence

import msgspec

from ..._seam.jobs import Piece
from ..._seam.tokens import Tokens
from .block_pool import Tables
from .placement import Placement


class RunnerRequest(msgspec.Struct, eq=False, gc=False):
    id: str
    tokens: Tokens  # up to the end of its piece
    placement: Placement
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
        self._last: list[RunnerRequest] = []
        self._by_tokens: dict[tuple[int, Tokens], RunnerRequest] = {}  # by adapter id and tokens

    def assign(self, pieces: Sequence[Piece[Placement]]) -> tuple[list[RunnerRequest], set[str]]:
        """A request for each piece, and the ids of the last step's that have ended."""
        earlier = [self._take_earlier(piece) for piece in pieces]
        if self._rows_in_order and _has_buffers(pieces) and earlier != self._last:
            earlier = [None] * len(pieces)
        requests, self._by_tokens = [], {}
        for (job, _, end, placement), before in zip(pieces, earlier, strict=True):
            tokens = job.tokens.prefix(end)
            if before is None:
                request = RunnerRequest(next(self._ids), tokens, placement, 0, None)
            else:
                gained = placement.gained_since(before.placement)
                request = RunnerRequest(before.id, tokens, placement, before.added + 1, gained)
            requests.append(request)
            self._by_tokens[job.adapter_id, tokens] = request
        ended = {r.id for r in self._last}.difference(r.id for r in requests)
        self._last = requests
        return requests, ended

    def _take_earlier(self, piece: Piece[Placement]) -> RunnerRequest | None:
        job, start, end, placement = piece
        if end != start + 1 or not self._may_continue:
            return None
        key = job.adapter_id, job.tokens.prefix(start)
        before = self._by_tokens.get(key)
        if before is None or not placement.continues(before.placement):
            return None
        return self._by_tokens.pop(key)


def _has_buffers(pieces: Sequence[Piece[Placement]]) -> bool:
    return any(read.buffer is not None for piece in pieces for read in piece.job.reads)
