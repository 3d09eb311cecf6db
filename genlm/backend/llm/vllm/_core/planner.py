"""Chooses what each step computes when KV is reused by token. Knows nothing of vLLM.

A piece holds its place in the batch, and its blocks, for one step only. So nothing is ever
preempted, and nothing stays occupied between a caller's queries.
"""

from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from ..._seam.backlog import Backlog
from ..._seam.jobs import Job, Piece
from ..._seam.snapshots import Key, PrefixMap, SnapshotPoints
from .block_pool import BlockPool, Copies, Holder
from .block_tree import BlockTree, Case
from .placement import Placement


class Limits(NamedTuple):
    """The most that one step may hold."""

    sequences: int
    tokens: int
    adapters: int


def _owner(job: Job) -> Hashable:
    return (job.adapter_id, job.serial) if job.isolated else job.adapter_id


class Planner:
    """For models whose layers all keep KV for each token."""

    def __init__(
        self, block_ids: Iterable[int], block_tokens: int, groups: int, limits: Limits
    ) -> None:
        self._pool = BlockPool(block_ids)
        self._tree = BlockTree(self._pool, block_tokens, groups)
        self._recurrent = [False] * groups  # by layer group
        self._limits = limits
        self._waited: set[Job] = set()  # in the last step. A job waits for a copy only once.
        self._ended: dict[Key, Placement] = {}  # of the jobs that the last step finished

    def clear(self) -> None:
        self._pool.clear()
        self._tree.clear()
        self._ended = {}

    def discard(self, job: Job) -> None:
        """Free all that a job may have read or written."""
        self._tree.discard(_owner(job), job.tokens)

    def take_evicted(self) -> int:
        evicted, self._pool.evicted = self._pool.evicted, 0
        return evicted

    def lost_blocks(self) -> int:
        return self._pool.lost_blocks(self._holders())

    def plan(self, backlog: Backlog) -> tuple[list[Piece[Placement]], list[int], Copies]:
        """Choose a step's pieces. Also returns the blocks to zero and the copies to make."""
        pieces: list[Piece[Placement]] = []
        adapters: set[int] = set()
        waiting: set[Job] = set()
        ended: dict[Key, Placement] = {}
        seats, budget, max_adapters = self._limits
        for job in self._ordered_jobs(backlog):
            if not budget or len(pieces) == seats:
                break
            if job.adapter_id and len({*adapters, job.adapter_id}) > max_adapters:
                continue
            owner, tokens = _owner(job), job.tokens
            is_one_row = job.first == tokens.length - 1
            parent = self._ended.get((owner, tokens.prefix(job.first))) if is_one_row else None
            piece = (parent and self._extend(job, parent)) or self._place(job, budget)
            if piece is None:
                waiting.add(job)
                continue
            _, start, end, placement = piece
            if end == tokens.length:
                ended[owner, tokens] = placement
                placement.parent = parent if start == job.first else None
            pieces.append(piece)
            budget -= end - start
            if job.adapter_id:
                adapters.add(job.adapter_id)
        for placement in self._ended.values():
            placement.parent = None  # or each would keep all of its ancestors
        self._waited, self._ended = waiting, ended
        self._tree.end_step()
        return pieces, *self._pool.end_step()

    def _ordered_jobs(self, backlog: Backlog) -> list[Job]:
        return backlog.in_fair_order(self._cost, self._limits.tokens)

    def _holders(self) -> Iterator[Holder]:
        return self._tree.blocks()

    def _cost(self, job: Job) -> int:
        return job.length - min(job.first, self._tree.cached(_owner(job), job.tokens))

    def _extend(self, job: Job, parent: Placement) -> Piece[Placement] | None:
        """The usual piece, which needs no search: one more token in its parent's last block."""
        if parent.last is None or not self._tree.append_last(parent.last, job.tokens):
            return None
        placement = Placement(self._recurrent, parent.anchor, parent.last)
        return Piece(job, job.first, job.first + 1, placement)

    def _place(self, job: Job, max_tokens: int) -> Piece[Placement] | None:
        match = self._tree.match(_owner(job), job.tokens, job.first, job not in self._waited)
        if match.case is Case.WAIT:
            return None
        start = min(match.known, job.first)
        end, last = self._tree.place(match, start, min(job.tokens.length, start + max_tokens))
        if end <= start:
            return None
        return Piece(job, start, end, Placement(self._recurrent, match.anchor, last))


class _Snapshot(Holder):
    """The recurrent layers' state after some tokens."""

    __slots__ = ("index", "key")

    def __init__(self, index: PrefixMap["_Snapshot"], key: Key) -> None:
        self.index, self.key = index, key

    @property
    def length(self) -> int:
        return self.key[1].length

    def unlink(self) -> None:
        self.index.remove(self.key)


class RecurrentPlanner(Planner):
    """For models with recurrent layers. A step copies each state that a piece starts from.

    The first piece goes on in the original blocks, so that its request can continue, and leaves
    the copy to the snapshot. Any other runs on the copy.
    """

    def __init__(
        self, block_ids: Iterable[int], block_tokens: int, recurrent: list[bool], limits: Limits
    ) -> None:
        super().__init__(block_ids, block_tokens, recurrent.count(False), limits)
        self._recurrent = recurrent
        self._attends, self._states = not all(recurrent), sum(recurrent)
        self._snapshots: PrefixMap[_Snapshot] = PrefixMap()
        self._taken: list[_Snapshot] = []  # in this step, so not yet there to be copied

    def clear(self) -> None:
        super().clear()
        self._snapshots = PrefixMap()

    def discard(self, job: Job) -> None:
        super().discard(job)
        for _, snapshot in list(self._snapshots.prefixes(_owner(job), job.tokens)):
            self._pool.free(snapshot)

    def plan(self, backlog: Backlog) -> tuple[list[Piece[Placement]], list[int], Copies]:
        plan = super().plan(backlog)
        for snapshot in self._taken:
            if (older := self._snapshots.values.get(snapshot.key)) is not None:
                self._pool.free(older)
            self._snapshots.add(snapshot.key, snapshot)
        self._taken = []
        return plan

    def _ordered_jobs(self, backlog: Backlog) -> list[Job]:
        jobs = super()._ordered_jobs(backlog)
        self._points = SnapshotPoints(jobs)
        return jobs

    def _holders(self) -> Iterator[Holder]:
        yield from super()._holders()
        yield from self._snapshots.values.values()

    def _cost(self, job: Job) -> int:
        return job.length - self._resume(job, job.first)[0]

    def _extend(self, job: Job, parent: Placement) -> None:
        return None  # `_place` must find its state. Its request can still continue.

    def _resume(self, job: Job, latest: int) -> tuple[int, _Snapshot | None]:
        return next(self._snapshots.prefixes(_owner(job), job.tokens.prefix(latest)), (0, None))

    def _place(self, job: Job, max_tokens: int) -> Piece[Placement] | None:
        owner, tree = _owner(job), self._tree
        match = tree.match(owner, job.tokens, job.first, False) if self._attends else None
        known = min(match.known, job.first) if match else job.first
        start, source = self._resume(job, known)
        end = self._points.choose(job, start, known)
        if end is None:
            return None
        end = min(end, start + max_tokens)
        if source is not None:
            self._pool.pin(source)
        needed = self._states + (tree.blocks_needed(match, end) if match else 0)
        if not self._pool.make_room(needed):
            return None
        last = tree.place(match, start, end)[1] if match else None
        snapshot = _Snapshot(self._snapshots, (owner, job.tokens.prefix(end)))
        self._pool.allocate(snapshot, self._states, source)
        if source is not None and source.ids == source.origin:
            source.ids, snapshot.ids = snapshot.ids, source.ids
        self._taken.append(snapshot)
        anchor = match.anchor if match else None
        return Piece(job, start, end, Placement(self._recurrent, anchor, last, snapshot.ids))
