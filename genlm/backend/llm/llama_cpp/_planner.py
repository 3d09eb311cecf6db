"""Chooses the jobs of a step, the sequence that each extends, and what to evict for them."""

from .._schedule.jobs import Job, Piece
from .._schedule.snapshots import MIN_SAVING, SnapshotPoints
from ._context import Context
from ._sequences import Sequence, SequenceMatch, Sequences

# llama.cpp's attention goes over every cell in use, so a dead sequence slows all later steps.
_MAX_IDLE_STEPS = 512
_MAX_RESAMPLED_CELLS = 64
_MAX_DISPLACED = 32  # generations that lose their sequences to short jobs in one step


class StepPlanner:
    """Plans one step. The constructor forks and evicts sequences, and `commit` records the step."""

    def __init__(
        self, context: Context, sequences: Sequences, number: int, jobs: list[Job]
    ) -> None:
        self.pieces: list[Piece[Sequence]] = []
        self._context = context
        self._sequences = sequences
        self._number = number
        self._tokens_left = context.max_tokens
        self._reserved = 0  # cells that the chosen jobs need, up to their ends
        self._busy: set[Sequence] = set()
        self._expire()
        self._matches = {job: sequences.find(job.tokens.slice(0, job.first)) for job in jobs}
        self._wanted = {match.source for match in self._matches.values()}
        self._victims: list[Sequence] | None = None
        self._fewest_steps = jobs[0].steps  # of the hurried jobs, if there are any
        self._displaceable = self._find_displaceable(jobs)
        points = SnapshotPoints(jobs)
        crowded_out = []
        for job in jobs:
            if not self._tokens_left:
                break
            if (end := points.choose(job, self._matches[job].length)) is not None:
                end = job.length if context.can_rewind else end
                if not self._add(job, end, may_cut=False):
                    crowded_out.append((job, end))
        for job, end in crowded_out:
            if self._tokens_left:
                self._add(job, end, may_cut=True)

    def commit(self) -> None:
        decoded = {}
        for job, start, end, sequence in self.pieces:
            sequence.favoured = job.favoured and end == job.length
            decoded[sequence] = job.tokens.slice(start, end)
        self._sequences.append(decoded)

    def _add(self, job: Job, end: int, may_cut: bool) -> bool:
        """Add a job to the step if there is room. The first job evicts whatever it must."""
        match = source, start = self._matches[job]
        if source is not None and source not in self._sequences.live:
            return False  # it will find another in the next step
        is_first = not self.pieces
        needed = self._reserved + job.length - start
        if not is_first and not self._free_cells(needed, job):
            return False
        if (sequence := self._take_sequence(job, match, may_cut, is_first)) is None:
            return False
        self._busy.add(sequence)
        sequence.used = self._number
        while is_first and not self._free_cells(needed, job):
            self._sequences.evict(min(self._idle(), key=self._worth))
        reached = min(end, start + self._tokens_left)
        sequence.is_snapshot = (
            not self._context.can_rewind and reached == end and reached - start >= MIN_SAVING
        )
        self.pieces.append(Piece(job, start, reached, sequence))
        self._reserved = needed
        self._tokens_left -= reached - start
        return True

    def _take_sequence(
        self, job: Job, match: SequenceMatch, may_cut: bool, is_first: bool
    ) -> Sequence | None:
        """A sequence that holds just the matched tokens, and that no other job extends."""
        sequences = self._sequences
        source, length = match
        if source is not None and length == source.length:
            if source in self._busy:
                self._drop_resampled(source)
            elif not (source.favoured or source.is_snapshot):
                return source
        if not sequences.free_ids and not self._evict(job):
            others = [each for each in self._idle() if each is not source] if is_first else []
            if others:
                sequences.evict(min(others, key=self._worth))
            elif source is None or source in self._busy:
                return None
            elif is_first or (may_cut and not source.favoured):
                return sequences.cut(source, length)
            else:
                return None
        if source is not None:
            source.used = self._number
        return sequences.fork(match)

    def _drop_resampled(self, parent: Sequence) -> None:
        """Free the sequence of a particle that resampling has probably dropped.

        `parent` has just got a second child. So another context of the last step, of the same
        length and with no child, is unlikely to be extended.
        """
        for sequence in self._unwanted():
            if (
                sequence.used == self._number - 1
                and not sequence.is_snapshot
                and sequence.length == parent.length
                and self._sequences.own_cells(sequence) <= _MAX_RESAMPLED_CELLS
            ):
                self._unwanted().remove(sequence)
                self._sequences.remove(sequence)
                return

    def _free_cells(self, count: int, job: Job) -> bool:
        while len(self._sequences.free_cells) < count:
            if not self._evict(job):
                return False
        return True

    def _evict(self, job: Job) -> bool:
        """Remove the least recently used unwanted sequence, or else one that `job` may displace."""
        may_displace = job.hurried and job.steps == self._fewest_steps
        victims = self._unwanted() or (self._displaceable if may_displace else [])
        while victims:
            victim = victims.pop()
            if victim in self._sequences.live and victim not in self._busy:
                self._sequences.evict(victim)
                return True
        return False

    def _find_displaceable(self, jobs: list[Job]) -> list[Sequence]:
        """The sequences that short jobs may take from longer generations.

        A generation would keep its sequence until it ends, so short jobs can't wait for one. The
        list is in the order of the jobs, and is used from its end.
        """
        if not jobs[0].hurried:
            return []
        kept = {self._matches[job].source for job in jobs if job.steps <= self._fewest_steps}
        sources = dict.fromkeys(self._matches[job].source for job in jobs)
        return [s for s in sources if s and s not in kept and not s.favoured][-_MAX_DISPLACED:]

    def _unwanted(self) -> list[Sequence]:
        """The sequences that are not favoured and that no waiting job starts from, newest first."""
        if self._victims is None:
            victims = [s for s in self._idle() if not (s.favoured or s in self._wanted)]
            self._victims = sorted(victims, key=self._worth, reverse=True)
        return self._victims

    def _idle(self) -> list[Sequence]:
        return [each for each in self._sequences.live if each not in self._busy]

    def _worth(self, sequence: Sequence) -> tuple[bool, int]:
        return sequence.favoured, sequence.used

    def _expire(self) -> None:
        """Remove long-idle sequences, and keep the favoured ones within half of the cache."""
        cells, count = self._context.cells // 2, max(self._context.sequences // 2, 1)
        favoured = [each for each in self._sequences.live if each.favoured]
        for sequence in sorted(favoured, key=self._worth, reverse=True):
            cells, count = cells - sequence.length, count - 1
            sequence.favoured = cells >= 0 and count >= 0
        oldest = self._number - _MAX_IDLE_STEPS
        for sequence in [s for s in self._sequences.live if s.used < oldest and not s.favoured]:
            self._sequences.remove(sequence)
