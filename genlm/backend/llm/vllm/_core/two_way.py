"""Keeps a piece from ending inside an image whose positions all attend to each other.

A piece may start inside one, since the KV state before it was then computed with the whole image.
"""

from ..._schedule.jobs import Job
from ..._tokens import unpack
from .block_pool import BlockPool
from .block_tree import BlockMatch, BlockTree, Case


class TwoWayRuns:
    def __init__(self, tree: BlockTree, pool: BlockPool, block_tokens: int, groups: int) -> None:
        self._tree, self._pool = tree, pool
        self._block_tokens, self._groups = block_tokens, groups
        self.ids: list[range] = []  # of each such image

    def limit(self, job: Job, match: BlockMatch, start: int, end: int, leads: bool) -> int:
        """Where a piece can end, at `end` at most, with blocks for all of it.

        A piece that `leads` its step and gets nowhere makes room for its next try.
        """
        if not self._pool.make_room(needed := self._tree.blocks_needed(match, end)):
            lacking = needed // self._groups - self._pool.free_blocks // self._groups
            end = (-(-end // self._block_tokens) - lacking) * self._block_tokens
        if start < end < job.tokens.length:
            following = int(unpack(job.tokens.slice(end, end + 1))[0])
            end -= next((following - ids.start for ids in self.ids if following in ids), 0)
        near = None if match.case is Case.APPEND else match.near
        if end <= start and leads and near is not None and near.ids and not near.children:
            self._pool.evict(near)
        return end
