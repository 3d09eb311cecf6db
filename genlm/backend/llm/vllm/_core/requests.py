"""Decides which of a step's pieces go on in a request that the runner has. Knows nothing of vLLM.

The runner takes in a new request token by token. So a piece that adds one token to a piece of the
last step takes over that one's request, and the worker puts its token in place of the sampled one.
Either way the runner ends up with the same tokens and blocks.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ..._seam.jobs import Piece
from .block_pool import Tables


class RunnerRequest(NamedTuple):
    id: str
    tokens: bytes  # up to the end of its piece
    tables: Tables
    added: int  # how many tokens it has gained since it was new
    new_blocks: Tables | None  # by layer group, if it has gained any in this step


class Requests:
    """`rows_in_order` keeps a step with whole rows in the order of their buffers: on a CPU they are
    then normalised straight into them, which saves more than requests that go on would."""

    def __init__(self, may_go_on: bool, rows_in_order: bool) -> None:
        self._may_go_on = may_go_on
        self._rows_in_order = rows_in_order
        self._ids = map(str, itertools.count())
        self._last: list[RunnerRequest] = []
        self._by_tokens: dict[
            tuple[int, bytes], RunnerRequest
        ] = {}  # of those; the int is an adapter

    def assign(self, pieces: Sequence[Piece[Tables]]) -> tuple[list[RunnerRequest], set[str]]:
        """A request for each piece, and the ids of the last step's that have ended."""
        earlier = [self._take_earlier(piece) for piece in pieces]
        if self._rows_in_order and _has_buffers(pieces) and earlier != self._last:
            earlier = [None] * len(pieces)
        requests, self._by_tokens = [], {}
        for (job, _, end, tables), before in zip(pieces, earlier, strict=True):
            tokens = job.slice(0, end)
            if before is None:
                request = RunnerRequest(next(self._ids), tokens, tables, 0, None)
            else:
                gained = None
                if tables != before.tables:
                    gained = [t[len(old) :] for t, old in zip(tables, before.tables, strict=True)]
                request = RunnerRequest(before.id, tokens, tables, before.added + 1, gained)
            requests.append(request)
            self._by_tokens[job.adapter_id, tokens] = request
        ended = {r.id for r in self._last}.difference(r.id for r in requests)
        self._last = requests
        return requests, ended

    def _take_earlier(self, piece: Piece[Tables]) -> RunnerRequest | None:
        job, start, end, tables = piece
        if end != start + 1 or not self._may_go_on:
            return None
        key = job.adapter_id, job.slice(0, start)
        before = self._by_tokens.get(key)
        if before is None or (
            tables != before.tables
            and any(t[: len(old)] != old for t, old in zip(tables, before.tables, strict=True))
        ):
            return None
        return self._by_tokens.pop(key)


def _has_buffers(pieces: Sequence[Piece[Tables]]) -> bool:
    return any(read.buffer is not None for piece in pieces for read in piece.job.reads)
