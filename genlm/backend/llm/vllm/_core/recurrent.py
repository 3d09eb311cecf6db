"""The planner for models with recurrent layers, whose states it keeps as snapshots."""

from collections.abc import Iterable, Iterator, Sequence

from ..._schedule.backlog import Backlog
from ..._schedule.jobs import Job, Piece
from ..._schedule.snapshots import Key, PrefixMap, SnapshotPoints
from ..._tokens import NO_TOKENS
from .block_pool import Copies, Holder
from .guess import Claim, Guess
from .placement import Placement
from .planner import Limits, Planner, Room, owner_of


class _Snapshot(Holder):
    """The recurrent layers' state after some tokens. An open guess's key has no tokens yet."""

    __slots__ = ("index", "key")

    def __init__(self, index: PrefixMap["_Snapshot"], key: Key) -> None:
        self.index, self.key = index, key

    @property
    def length(self) -> int:
        return self.key[1].length

    def unlink(self) -> None:
        if self.length:
            self.index.remove(self.key)


class RecurrentPlanner(Planner):
    """Plans for models with recurrent layers. A step copies each state that a piece starts from.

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
        for _, snapshot in list(self._snapshots.prefixes(owner_of(job), job.tokens)):
            self._pool.free(snapshot)

    def plan(
        self, backlog: Backlog, guesses: Sequence[Guess] = ()
    ) -> tuple[list[Piece[Placement]], list[int], Copies]:
        self._points = SnapshotPoints(list(backlog))
        plan = super().plan(backlog, guesses)
        for snapshot in self._taken:
            self._index(snapshot)
        self._taken = []
        return plan

    def _holders(self) -> Iterator[Holder]:
        yield from super()._holders()
        yield from self._snapshots.values.values()

    def _cost(self, job: Job) -> int:
        return job.length - self._resume(job, job.first)[0]

    def _resume(self, job: Job, latest: int) -> tuple[int, _Snapshot | None]:
        """Find the job's longest snapshot of at most `latest` tokens, and return its length too."""
        return next(
            self._snapshots.prefixes(owner_of(job), job.tokens.truncated(latest)), (0, None)
        )

    def _place(self, job: Job, max_tokens: int) -> Piece[Placement] | None:
        owner, tree = owner_of(job), self._tree
        match = tree.match(owner, job.tokens, job.first, False) if self._attends else None
        known = min(match.known, job.first) if match else job.first
        start, source = self._resume(job, known)
        end = self._points.choose(job, start, known)
        if end is None:
            return None
        end = min(end, start + max_tokens)
        if source is not None:
            self._pool.pin([source])
        needed = self._states + (tree.blocks_needed(match, end) if match else 0)
        if not self._pool.make_room(needed):
            return None
        last = tree.place(match, start, end)[1] if match else None
        snapshot = self._take_snapshot((owner, job.tokens.truncated(end)), source)
        self._taken.append(snapshot)
        anchor = match.anchor if match else None
        return Piece(job, start, end, Placement(self._recurrent, anchor, last, snapshot.ids))

    def _seat(self, guesses: Iterable[Guess], room: Room) -> list[Guess]:
        states = self._snapshots.values
        sources = {g: s for g in guesses if (s := states.get((g.adapter_id, g.tokens)))}
        seated = super()._seat(sources, room)
        self._pool.pin(map(sources.__getitem__, seated))
        return seated

    def _place_guesses(self, guesses: Sequence[Guess], evicting: Claim, spare: int = 0) -> None:
        for guess in guesses:
            if self._has_room(self._states, guess.claim >= evicting):
                super()._place_guesses([guess], evicting, self._states)
            if guess.placement is not None:
                source = self._snapshots.values[guess.adapter_id, guess.tokens]
                snapshot = self._take_snapshot((guess.adapter_id, NO_TOKENS), source)
                self._add_loose(guess, snapshot)
                guess.placement.states = snapshot.ids

    def _keep_loose(self, guess: Guess) -> None:
        snapshot = guess.loose[-1]
        assert isinstance(snapshot, _Snapshot)
        if snapshot.ids:
            snapshot.key = guess.key
            self._index(snapshot)

    def _take_snapshot(self, key: Key, source: _Snapshot | None) -> _Snapshot:
        """Allocate the snapshot in whose blocks a piece runs, starting from `source`'s state."""
        snapshot = _Snapshot(self._snapshots, key)
        self._pool.allocate(snapshot, self._states, source)
        if source is not None and source.ids == source.origin:
            source.ids, snapshot.ids = snapshot.ids, source.ids
        return snapshot

    def _index(self, snapshot: _Snapshot) -> None:
        if (older := self._snapshots.values.get(snapshot.key)) is not None:
            self._pool.free(older)
        self._snapshots.add(snapshot.key, snapshot)
