"""Decides which of a step's pieces go on in a request that the runner has. Knows nothing of vLLM.

The runner takes in a new request token by token. So a piece that adds one token to a piece of the
last step takes over that one's request, and the worker puts its token in place of the sampled one.
Either way the runner ends up with the same tokens and blocks.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from .planner import Placement


class Request(NamedTuple):
    id: str
    tokens: bytes  # up to the end of its piece
    tables: list[list[int]]
    added: int  # how many tokens it has gained since it was new
    new_blocks: list[list[int]] | None  # by layer group, if it has gained any in this step


class Requests:
    """`rows_in_order` keeps a step with whole rows in the order of their slots: on a CPU they are
    then normalised straight into them, which saves more than requests that go on would."""

    def __init__(self, may_go_on: bool, rows_in_order: bool) -> None:
        self._may_go_on = may_go_on
        self._rows_in_order = rows_in_order
        self._ids = map(str, itertools.count())
        self._last: list[Request] = []
        self._by_tokens: dict[tuple[int, bytes], Request] = {}  # of those; the int is an adapter

    def assign(self, placements: Sequence[Placement]) -> tuple[list[Request], set[str]]:
        """A request for each placement, and the ids of the last step's that have ended."""
        earlier = [self._take_earlier(placement) for placement in placements]
        if self._rows_in_order and _has_slots(placements) and earlier != self._last:
            earlier = [None] * len(placements)
        requests, self._by_tokens = [], {}
        for (job, _, stop, tables), before in zip(placements, earlier, strict=True):
            tokens = job.slice(0, stop)
            if before is None:
                request = Request(next(self._ids), tokens, tables, 0, None)
            else:
                gained = None
                if tables != before.tables:
                    gained = [t[len(old) :] for t, old in zip(tables, before.tables, strict=True)]
                request = Request(before.id, tokens, tables, before.added + 1, gained)
            requests.append(request)
            self._by_tokens[job.adapter_id, tokens] = request
        ended = {r.id for r in self._last}.difference(r.id for r in requests)
        self._last = requests
        return requests, ended

    def _take_earlier(self, placement: Placement) -> Request | None:
        job, start, stop, tables = placement
        if stop != start + 1 or not self._may_go_on:
            return None
        key = job.adapter_id, job.slice(0, start)
        before = self._by_tokens.get(key)
        if before is None or (
            tables != before.tables
            and any(t[: len(old)] != old for t, old in zip(tables, before.tables, strict=True))
        ):
            return None
        return self._by_tokens.pop(key)


def _has_slots(placements: Sequence[Placement]) -> bool:
    return any(read.slot is not None for placement in placements for read in placement.job.reads)
