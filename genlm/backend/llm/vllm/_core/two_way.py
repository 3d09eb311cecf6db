"""Keeps a piece from ending inside an image whose positions all attend to each other.

A piece may start inside one, since the KV state before it was then computed with the whole image.
"""

from ..._schedule.jobs import Job
from ..._tokens import unpack
from .block_pool import BlockPool
from .block_tree import BlockMatch, BlockTree, Case


class TwoWayRuns:
    """Knows the ids of the *two-way* images, in which each position attends to all the others."""

    def __init__(self, tree: BlockTree, pool: BlockPool, block_tokens: int, groups: int) -> None:
        self._tree, self._pool = tree, pool
        self._block_tokens, self._groups = block_tokens, groups
        self.ids: list[range] = []  # of each such image

    def limit(self, job: Job, match: BlockMatch, start: int, end: int, leads: bool) -> int:
        """Return the latest end, up to `end`, that has blocks and is not inside an image.

        If the step's first piece (`leads`) can't advance, a block is evicted for its next try.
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
