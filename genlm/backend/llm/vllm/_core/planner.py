"""Chooses what each step computes when KV is reused by token. Knows nothing of vLLM.

A piece holds its place in the batch, and its blocks, for one step only. So nothing is ever
preempted, and nothing stays occupied between a caller's queries.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ..._schedule.backlog import Backlog
from ..._schedule.jobs import Job, Piece, Progress
from ..._schedule.snapshots import Key
from ..._tokens import TOKEN_BYTES
from .block_pool import BlockPool, Copies, Holder
from .block_tree import BlockTree, Case
from .guess import Claim, Guess
from .placement import Placement


class Limits(NamedTuple):
    """The most that one step may hold."""

    sequences: int
    tokens: int
    adapters: int


class _Room:
    """What is left of a step's limits."""

    def __init__(self, limits: Limits) -> None:
        self.sequences, self.tokens, self._max_adapters = limits
        self._adapters: set[int] = set()

    def has_slot_for(self, adapter_id: int) -> bool:
        return adapter_id in self._adapters or len(self._adapters) < self._max_adapters

    def take(self, adapter_id: int, tokens: int) -> None:
        self.sequences -= 1
        self.tokens -= tokens
        if adapter_id:
            self._adapters.add(adapter_id)


def owner_of(job: Job) -> Hashable:
    return (job.adapter_id, job.serial) if job.isolated else job.adapter_id


def _stand_in(job: Job) -> Job:
    """What a generation's next job will be to the order of work."""
    progress = Progress(job.progress.age)
    progress.cost = 1
    return Job(job.tokens, job.adapter_id, 0, [], job.caller, steps=job.steps, progress=progress)


class Planner:
    """For models whose layers all keep KV for each token."""

    def __init__(
        self, block_ids: Iterable[int], block_tokens: int, groups: int, limits: Limits
    ) -> None:
        self._pool = BlockPool(block_ids)
        self._tree = BlockTree(self._pool, block_tokens, groups)
        self._groups = groups
        self._recurrent = [False] * groups  # by layer group
        self._limits = limits
        self._waited: set[Job] = set()  # in the last step. A job waits for a copy only once.
        self._ended: dict[Key, Placement] = {}  # of the jobs that the last step finished
        self._loose: set[Holder] = set()  # those of guesses

    def clear(self) -> None:
        """Forget all KV state. `abandon` the guesses first."""
        self._pool.clear()
        self._tree.clear()
        self._ended = {}

    def discard(self, job: Job) -> None:
        """Free all that a job may have read or written."""
        self._tree.discard(owner_of(job), job.tokens)

    def take_evicted(self) -> int:
        evicted, self._pool.evicted = self._pool.evicted, 0
        return evicted

    def lost_blocks(self) -> int:
        return self._pool.lost_blocks([*self._holders(), *self._loose])

    def plan(
        self, backlog: Backlog, guesses: Sequence[Guess] = ()
    ) -> tuple[list[Piece[Placement]], list[int], Copies]:
        """Choose a step's pieces. Also returns the blocks to zero and the copies to make.

        Those of the `guesses` for which there is room get their `placement`.
        """
        pieces: list[Piece[Placement]] = []
        seated: list[Guess] = []
        waiting: set[Job] = set()
        ended: dict[Key, Placement] = {}
        room = _Room(self._limits)
        due = {_stand_in(g.job): g for g in guesses if g.claim is Claim.DUE} if backlog else {}
        for job in backlog.in_fair_order(self._cost, self._limits.tokens, due):
            if not (room.tokens and room.sequences):
                break
            if job in due:
                self._seat(due[job], room, seated)
                continue
            if job.adapter_id and not room.has_slot_for(job.adapter_id):
                continue
            owner, tokens = owner_of(job), job.tokens
            is_one_row = job.first == tokens.length - 1
            parent = self._ended.get((owner, tokens.truncated(job.first))) if is_one_row else None
            piece = (parent and self._extend(job, parent)) or self._place(job, room.tokens)
            if piece is None:
                waiting.add(job)
                continue
            _, start, end, placement = piece
            if end == tokens.length:
                ended[owner, tokens] = placement
                placement.parent = parent if start == job.first else None
            pieces.append(piece)
            room.take(job.adapter_id, end - start)
        for guess in guesses:
            if room.tokens and room.sequences and not (due and guess.claim is Claim.DUE):
                self._seat(guess, room, seated)
        # After all the jobs, so that none of those meets a token that is not known.
        evicting = Claim.DUE if waiting else Claim.LIKELY
        for guess in seated:
            self._place_guess(guess, guess.claim >= evicting)
        for placement in self._ended.values():
            placement.parent = None  # or each would keep all of its ancestors
        self._waited, self._ended = waiting, ended
        self._tree.end_step()
        return pieces, *self._pool.end_step()

    def resolve(self, guess: Guess, token: int) -> None:
        """Take in the token of a guess that has been placed. Call it before the next `plan`."""
        placement = guess.placement
        assert placement is not None
        guess.tokens, placement.parent = guess.job.tokens.appended(token), None
        if placement.last is not None:
            placement.last.guessed = guess.tokens.suffix[-TOKEN_BYTES:]
        if guess.claim is Claim.HOPED:
            self.demote(guess)

    def demote(self, guess: Guess) -> None:
        """Put what a guess has taken next in line for eviction. Call it between steps."""
        for holder in guess.loose:
            if holder.ids:
                self._pool.evict_first(holder)

    def adopt(self, guess: Guess) -> Placement | None:
        """Keep the KV state of a guess that is wanted. Returns where it is, unless it is lost."""
        placement, tokens = guess.placement, guess.tokens
        assert placement is not None
        if (block := placement.last) is not None:
            assert guess.source.last is not None
            token = tokens.suffix[-TOKEN_BYTES:]
            last = self._tree.adopt(guess.source.last, tokens.length - 1, block, token)
            if last is not block:
                placement = Placement(self._recurrent, placement.anchor, last) if last else None
        if guess.loose:
            self._keep_loose(guess)
            self.abandon(guess)
        if placement is not None:
            self._ended[guess.job.adapter_id, tokens] = placement
        return placement

    def abandon(self, guess: Guess) -> None:
        """Free what a guess has taken, unless that has been adopted."""
        for holder in guess.loose:
            self._loose.remove(holder)
            if holder.ids and not holder.length:
                self._pool.free(holder)
        guess.loose = ()

    def _holders(self) -> Iterator[Holder]:
        return self._tree.blocks()

    def _cost(self, job: Job) -> int:
        return job.length - min(job.first, self._tree.cached(owner_of(job), job.tokens))

    def _extend(self, job: Job, parent: Placement) -> Piece[Placement] | None:
        """The usual piece, which needs no search: one more token in its parent's last block."""
        if parent.last is None or not self._tree.append_last(parent.last, job.tokens):
            return None
        placement = Placement(self._recurrent, parent.anchor, parent.last)
        return Piece(job, job.first, job.first + 1, placement)

    def _place(self, job: Job, max_tokens: int) -> Piece[Placement] | None:
        match = self._tree.match(owner_of(job), job.tokens, job.first, job not in self._waited)
        if match.case is Case.WAIT:
            return None
        start = min(match.known, job.first)
        end, last = self._tree.place(match, start, min(job.tokens.length, start + max_tokens))
        if end <= start:
            return None
        return Piece(job, start, end, Placement(self._recurrent, match.anchor, last))

    def _seat(self, guess: Guess, room: _Room, seated: list[Guess]) -> None:
        adapter_id = guess.job.adapter_id
        if (not adapter_id or room.has_slot_for(adapter_id)) and self._pin_source(guess):
            room.take(adapter_id, 1)
            seated.append(guess)

    def _pin_source(self, guess: Guess) -> bool:
        """Pin the state that a guess starts from. Returns whether that is still there."""
        if (last := guess.source.last) is not None:
            if not last.ids:
                return False
            self._tree.pin(last)
        return True

    def _place_guess(self, guess: Guess, may_evict: bool, spare_blocks: int = 0) -> None:
        """Give a guess its place in the layers that attend, if that leaves `spare_blocks` free."""
        job, source, tree = guess.job, guess.source, self._tree
        anchor, last = source.anchor, source.last
        is_in_place = last is None or tree.has_slot_after(last, job.tokens.length)
        if needed := spare_blocks + (0 if is_in_place else self._groups):
            pool = self._pool
            if not (pool.make_room(needed) if may_evict else pool.free_blocks >= needed):
                return
        if last is not None:
            last = tree.reserve(last, job.tokens.length)
            if not is_in_place:
                anchor = tree.anchor(job.adapter_id, job.tokens.prefix)
                self._add_loose(guess, last)
        guess.placement = Placement(self._recurrent, anchor, last, (), source)

    def _add_loose(self, guess: Guess, holder: Holder) -> None:
        guess.loose += (holder,)
        self._loose.add(holder)

    def _keep_loose(self, guess: Guess) -> None:
        """Index what an adopted guess has taken besides its block."""
