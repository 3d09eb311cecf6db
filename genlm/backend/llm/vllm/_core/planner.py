"""Chooses what each step computes when KV is reused by token. Knows nothing of vLLM.

A piece holds its place in the batch, and its blocks, for one step only. So nothing is ever
preempted, and nothing stays occupied between a caller's queries.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ..._batch import BASE_MODEL
from ..._schedule.backlog import Backlog
from ..._schedule.jobs import Job, Piece, as_piece
from ..._schedule.snapshots import Key
from ..._tokens import TOKEN_BYTES, Tokens, each_appended, pack_each
from .block_pool import BlockPool, Copies, Holder
from .block_tree import Block, BlockTree, Case
from .guess import Claim, Guess
from .placement import Placement
from .two_way import TwoWayRuns


class Limits(NamedTuple):
    """The most that one step may hold."""

    sequences: int
    tokens: int
    adapters: int


class Room:
    """What is left of a step's limits."""

    def __init__(self, limits: Limits) -> None:
        self.sequences, self.tokens = limits.sequences, limits.tokens
        self.adapters = {BASE_MODEL}  # those in the step
        self.max_adapters = limits.adapters + 1


def owner_of(job: Job) -> Hashable:
    """Return the key of the tree that holds a job's KV. An isolated job has a tree to itself."""
    return (job.adapter_id, job.serial) if job.isolated else job.adapter_id


def _stand_in(job: Job) -> Job:
    """Make a dummy of a generation's next job, which holds its guess's place in the order."""
    return Job(
        job.tokens,
        job.adapter_id,
        0,
        [],
        job.caller,
        steps=job.steps,
        first_serial=job.first_serial,
        cost=1,
    )


class Planner:
    """Fills each step with pieces and guesses, for models whose layers all keep KV per token."""

    def __init__(
        self, block_ids: Iterable[int], block_tokens: int, groups: int, limits: Limits
    ) -> None:
        self._pool = BlockPool(block_ids)
        self._tree = BlockTree(self._pool, block_tokens, groups)
        self._block_tokens, self._groups = block_tokens, groups
        self._recurrent = [False] * groups  # by layer group
        self._limits = limits
        self.two_way = TwoWayRuns(self._tree, self._pool, block_tokens, groups)
        self._waited: set[Job] = set()  # in the last step. A job waits for a copy only once.
        self._ended: dict[Key, Placement] = {}  # of the jobs that the last step finished
        self._loose: set[Holder] = set()  # see `Guess.loose`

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
        appended: dict[Block, bytes] = {}  # new contents, which the tree gets before any search
        room, may_append = Room(self._limits), not any(self._recurrent)
        due = {}
        if backlog:
            due = {_stand_in(g.job): g for g in guesses if g.job and g.claim is Claim.DUE}
        for job in backlog.in_fair_order(self._cost, self._limits.tokens, due):
            if not (room.tokens and room.sequences):
                break
            if due and job in due:
                seated += self._seat([due[job]], room)
                continue
            if job.adapter_id not in room.adapters and len(room.adapters) == room.max_adapters:
                continue
            tokens, first, parent = job.tokens, job.first, None
            owner = owner_of(job) if job.isolated else job.adapter_id
            if first == tokens.length - 1:
                rest = tokens.suffix[:-TOKEN_BYTES]
                before = Tokens(tokens.prefix, rest, first) if rest else tokens.truncated(first)
                parent = self._ended.get((owner, before))
            piece: Piece[Placement] | None
            if (
                parent is not None
                and may_append
                and (last := parent.last) is not None
                and last.ids
                and len(last.tokens) == first % self._block_tokens * TOKEN_BYTES
                and last not in appended
            ):  # the usual piece, which needs no search: one more token in its parent's last block
                appended[last] = last.tokens + tokens.suffix[-TOKEN_BYTES:]
                placement = Placement(self._recurrent, parent.anchor, last)
                piece = as_piece((job, first, first + 1, placement))
            else:
                self._append(appended)
                if (piece := self._place(job, room.tokens)) is None:
                    waiting.add(job)
                    continue
            _, start, end, placement = piece
            if end == tokens.length:
                ended[owner, tokens] = placement
                placement.parent = parent if start == first else None
            pieces.append(piece)
            room.sequences -= 1
            room.tokens -= end - start
            room.adapters.add(job.adapter_id)
        self._append(appended)
        if guesses:
            seated += self._seat(
                [g for g in guesses if g.claim is not Claim.DUE] if due else guesses, room
            )
            # After all the jobs, so that none of those meets a token that is not known.
            self._place_guesses(seated, Claim.DUE if waiting else Claim.LIKELY)
        for placement in self._ended.values():
            placement.parent = None  # or each would keep all of its ancestors
        self._waited, self._ended = waiting, ended
        self._tree.end_step()
        return pieces, *self._pool.end_step()

    def resolve(self, guesses: Sequence[Guess], tokens: Sequence[int]) -> None:
        """Take in the tokens of the guesses that were placed. Call it before the next `plan`."""
        contexts = each_appended([guess.tokens for guess in guesses], tokens)
        hoped = []
        for guess, context, token in zip(guesses, contexts, pack_each(tokens), strict=True):
            placement = guess.placement
            assert placement is not None
            guess.key, placement.parent = (guess.adapter_id, context), None
            if placement.last is not None:
                placement.last.guessed = token
            if guess.loose and guess.claim is Claim.HOPED:
                hoped.append(guess)
        self.demote(hoped)

    def demote(self, guesses: Iterable[Guess]) -> None:
        """Put these guesses' loose blocks next in line for eviction. Call it between steps."""
        for guess in guesses:
            for holder in guess.loose:
                if holder.ids:
                    self._pool.evict_first(holder)

    def adopt(self, guesses: Sequence[Guess]) -> None:
        """Keep the KV of guesses that are wanted. One whose KV is lost loses its `placement`."""
        attending = [
            (last, guess.placement.last, guess.key[1])
            for guess in guesses
            if (last := guess.source.last) and guess.placement and guess.placement.last
        ]
        holders = iter(self._tree.adopt(attending))
        for guess in guesses:
            guess.is_open, placement = False, guess.placement
            if placement and placement.last and (last := next(holders)) is not placement.last:
                placement = Placement(self._recurrent, placement.anchor, last) if last else None
                guess.placement = placement
            if placement is not None:
                self._ended[guess.key] = placement
            if guess.loose:
                self._keep_loose(guess)
                self.abandon([guess])

    def abandon(self, guesses: Iterable[Guess]) -> None:
        """Free these guesses' loose blocks, except those that `adopt` has kept."""
        for guess in guesses:
            for holder in guess.loose:
                self._loose.remove(holder)
                if holder.ids and not holder.length:
                    self._pool.free(holder)
            guess.loose = ()

    def _holders(self) -> Iterator[Holder]:
        return self._tree.blocks()

    def _cost(self, job: Job) -> int:
        return job.length - min(job.first, self._tree.cached(owner_of(job), job.tokens))

    def _append(self, contents: dict[Block, bytes]) -> None:
        """Pin blocks and give them their new contents, which leaves `contents` empty."""
        if contents:
            self._pool.pin(contents)
            self._tree.fill(contents)
            contents.clear()

    def _place(self, job: Job, max_tokens: int) -> Piece[Placement] | None:
        """Find a job's cached KV, and give its next piece blocks. None means that it must wait."""
        match = self._tree.match(owner_of(job), job.tokens, job.first, job not in self._waited)
        if match.case is Case.WAIT:
            return None
        start = min(match.known, job.first)
        end, leads = min(job.tokens.length, start + max_tokens), max_tokens == self._limits.tokens
        if self.two_way.ids and (end := self.two_way.limit(job, match, start, end, leads)) <= start:
            return None
        end, last = self._tree.place(match, start, end)
        if end <= start:
            return None
        return Piece(job, start, end, Placement(self._recurrent, match.anchor, last))

    def _seat(self, guesses: Iterable[Guess], room: Room) -> list[Guess]:
        """Give guesses *seats*, places in the step, while `room` lasts. Pin their sources' KV."""
        seated: list[Guess] = []
        adapters, seats = room.adapters, min(room.tokens, room.sequences)
        for guess in guesses:
            if len(seated) == seats:
                break
            adapter_id, last = guess.adapter_id, guess.source.last
            has_slot = adapter_id in adapters or len(adapters) < room.max_adapters
            if has_slot and (last is None or last.ids):
                seated.append(guess)
                adapters.add(adapter_id)
        room.sequences -= len(seated)
        room.tokens -= len(seated)
        self._pool.pin([guess.source.last for guess in seated if guess.source.last])
        return seated

    def _place_guesses(self, guesses: Sequence[Guess], evicting: Claim, spare: int = 0) -> None:
        """Give each seated guess a slot for its KV, if that leaves `spare` blocks free.

        Only a guess whose claim is at least `evicting` may evict other KV to get one.
        """
        tree = self._tree
        slots = tree.reserve_slots([(g.source.last, g.tokens.length) for g in guesses])
        for guess, has_slot in zip(guesses, slots, strict=True):
            anchor, last = guess.source.anchor, guess.source.last
            if last is not None and not has_slot:
                if not self._has_room(self._groups + spare, guess.claim >= evicting):
                    continue
                last = tree.reserve_block(last, guess.tokens.length)
                anchor = tree.anchor(guess.adapter_id, guess.tokens.prefix)
                self._add_loose(guess, last)
            guess.placement = Placement(self._recurrent, anchor, last, (), guess.source)

    def _has_room(self, blocks: int, may_evict: bool) -> bool:
        return self._pool.make_room(blocks) if may_evict else self._pool.free_blocks >= blocks

    def _add_loose(self, guess: Guess, holder: Holder) -> None:
        guess.loose += (holder,)
        self._loose.add(holder)

    def _keep_loose(self, guess: Guess) -> None:
        """Keep an adopted guess's snapshot. Only `RecurrentPlanner` has any."""
