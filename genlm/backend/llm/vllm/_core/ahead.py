"""Runs ahead: launches each drawn token at once, and answers later jobs from the rows it gives.

A generation's next job is answered in just the same way as a caller's next query. So stops, masks
and resampling need no code here: they only decide which of the rows are asked for.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import msgspec

from ..._reduce.ops import Drawing
from ..._reduce.reduce import Part
from ..._schedule.backlog import Backlog
from ..._schedule.jobs import Job, Piece, Read
from ..._schedule.snapshots import Key
from .._messages import StepResult
from .guess import Claim, Guess
from .placement import Placement
from .planner import Planner
from .uptake import Uptake, draws

_KEPT_STEPS = 8  # how many later steps a step's rows may wait for their queries
_CHEAP_GUESSES = 32  # an accelerator computes this many tokens about as fast as one
_GUESSES_PER_ROW = 4  # the most that a caller may have on average, beyond those


class _GuessedRow(msgspec.Struct, gc=False):
    step: "_KeptStep"
    request_id: str
    guess: Guess | None  # until its first query
    placement: Placement | None = None  # from then on, unless its KV state was lost


class _KeptStep:
    """A step whose rows the workers keep on the device."""

    def __init__(self, number: int, size: int) -> None:
        self.number = number
        self.size = size  # all of its rows, guessed or not
        self.keys: list[Key] = []
        self.unasked = 0


class RunAhead:
    """Makes an engine's guesses, and knows which of their rows the workers hold.

    For each step, call `answer`, `guesses` and `launched`. Call `take_result` when it returns.

    Args:
        max_length: The most tokens that a context may have.
        max_rows: How many rows may stay on the device while a later step runs.
        seats: How many sequences a step may hold.
    """

    def __init__(
        self, backlog: Backlog, planner: Planner, max_length: int, max_rows: int, seats: int
    ) -> None:
        self._uptake = Uptake()
        self.number = 0  # of the last step that ran the model
        self._backlog, self._planner = backlog, planner
        self._max_length, self._max_rows, self._seats = max_length, max_rows, seats
        self._rows: dict[Key, _GuessedRow] = {}
        self._kept: list[_KeptStep] = []  # oldest first
        self._newest_job = 0  # the serial of the last that was looked up in `_rows`
        # The ends of jobs whose answers have not been read, with where their KV state is.
        self._sources: list[tuple[Job, Placement]] = []
        self._unresolved: Mapping[str, Guess] = {}  # by request id
        self._is_late = False  # the last queries for guessed rows came after the device was done
        self._postponed: list[Guess] = []  # for the next step, unless a message comes first

    @property
    def has_postponed(self) -> bool:
        return bool(self._postponed)

    @property
    def kept_steps(self) -> list[int]:
        return [step.number for step in self._kept]

    def take_jobs(self, jobs: Iterable[Job]) -> None:
        """Take note of a message with these jobs, if any, before they go to the backlog."""
        if self._postponed:  # it may have the jobs that they guess, or end their adapter
            self._postponed, self._is_late = [], False
        self._uptake.rate(jobs)

    def answer(self) -> dict[int, list[tuple[str, Piece]]]:
        """Take from the backlog what guessed rows answer. The result is `Overlap.answered`."""
        answered: dict[int, list[tuple[str, Piece]]] = {}
        if not (self._rows and (jobs := self._backlog.newer_than(self._newest_job))):
            return answered
        self._newest_job = jobs[-1].serial
        pieces: list[Piece] = []
        chosen_from: set[Job] = set()
        for job in jobs:
            end = job.first + 1
            row = self._rows.get((job.adapter_id, job.tokens.truncated(end)))
            # `cache_kv` wants the KV state itself, which a guess may have lost.
            if row is None or job.isolated or (not draws(job) and job.favoured):
                continue
            if row.guess is not None:
                chosen_from.add(row.guess.job)
                row.placement, row.guess = self._planner.adopt(row.guess), None
                row.step.unasked -= 1
            pieces.append(Piece(job, job.first, end))
            answered.setdefault(row.step.number, []).append((row.request_id, pieces[-1]))
            if row.placement is not None and end == job.tokens.length:
                self._sources.append((job, row.placement))
        self._backlog.skip(pieces)
        for step in self._kept:
            if step.unasked and step.number in answered:
                self._demote_siblings(step, chosen_from)
        return answered

    def guesses(self) -> list[Guess]:
        """The guesses that can follow the draws which are under way.

        If callers take longer than the device does, their answers are ready at once. Then those go
        out first, and the guesses are launched while the callers work.
        """
        sources, self._sources = self._sources, []
        if self._postponed:
            guesses, self._postponed = self._postponed, []
            return guesses
        guesses = list(self._guesses_after(sources))
        if self._is_late and not self._backlog and all(g.claim < Claim.DUE for g in guesses):
            self._postponed, guesses = guesses, []
        return guesses

    def will_guess_after(self, pieces: Iterable[Piece[Placement]]) -> bool:
        return any(self._guesses_after(_ends(pieces)))

    def launched(self, pieces: Sequence[Piece[Placement]], guesses: Mapping[str, Guess]) -> None:
        """Take note of a step that overlaps the last, with its guesses by request id."""
        self.make_room()
        self._sources, self._unresolved = list(_ends(pieces)), guesses
        if guesses:
            self._kept.append(_KeptStep(self.number, len(pieces) + len(guesses)))

    def make_room(self) -> None:
        """Drop the rows that are not worth their memory during another step."""
        self.number += 1
        kept, room = [], self._max_rows
        for step in reversed(self._kept):
            if step.unasked and step.size <= room and self.number - step.number <= _KEPT_STEPS:
                kept.append(step)
                room -= step.size
            else:
                self._drop(step)
        self._kept = kept[::-1]

    def take_result(self, result: StepResult) -> None:
        """Learn the tokens of the last step's guesses."""
        if result.is_late is not None:
            self._is_late = result.is_late
        guesses, self._unresolved = self._unresolved, {}
        for (request_id, guess), token in zip(guesses.items(), result.fed_tokens, strict=True):
            self._planner.resolve(guess, token)
            step, key = self._kept[-1], (guess.job.adapter_id, guess.tokens)
            if (twin := self._rows.get(key)) is not None:
                if twin.step is step:
                    self._waste(guess)
                    continue
                self._drop_row(key)
            self._rows[key] = _GuessedRow(step, request_id, guess)
            step.keys.append(key)
            step.unasked += 1

    def note_answers(
        self, jobs: Iterable[Job], parts: Iterable[Part], ended: Collection[int]
    ) -> None:
        """Expect callers back with the tokens that these jobs' reads have `ended` on."""
        if not (ended and (jobs := list(filter(draws, jobs)))):
            return
        last = {p.read_id: p.values for p in parts if p.offset + len(p.values) == p.size}
        streaks: dict[Key, int] = {
            (job.adapter_id, job.tokens.appended(int(last[read.id][-4]))): job.progress.streak
            for job in jobs
            for read in job.reads
            if read.id in ended and read.id in last and isinstance(read.op, Drawing)
        }
        if streaks:
            self._uptake.expect(streaks)

    def forget(self) -> None:
        """Drop all guessed rows, and make no guess from the draws that are under way."""
        for step in self._kept:
            self._drop(step)
        self._kept, self._sources, self._postponed = [], [], []

    def _guesses_after(self, sources: Iterable[tuple[Job, Placement]]) -> Iterator[Guess]:
        by_caller: defaultdict[int, list[Guess]] = defaultdict(list)
        for job, placement in sources:
            if job.isolated or job.tokens.length >= self._max_length:
                continue
            for read in job.reads if len(job.reads) == 1 else _distinct_last_reads(job):
                if (goes_on := self._backlog.goes_on(read)) is not None:
                    claim = Claim.DUE if goes_on else self._uptake.claim(job)
                    if claim is not None:
                        by_caller[job.caller].append(Guess(job, read.id, placement, claim))
        for guesses in by_caller.values():
            if not self._is_crowded(guesses):
                yield from guesses

    def _is_crowded(self, guesses: Sequence[Guess]) -> bool:
        """Whether a caller draws so often from each row that it should wait for its tokens.

        Such draws are mostly equal, or candidates of which few are kept. As jobs they then take far
        fewer seats than as guesses. Guessing only some would cost the rest a further step.
        """
        count, rows = len(guesses), len({guess.job for guess in guesses})
        return count > max(_CHEAP_GUESSES, _GUESSES_PER_ROW * rows) or rows < self._seats < count

    def _demote_siblings(self, step: _KeptStep, chosen_from: Collection[Job]) -> None:
        """Keep the draws that a caller has passed over from evicting other contexts."""
        for key in step.keys:
            if (row := self._rows.get(key)) and row.guess and row.guess.job in chosen_from:
                self._planner.demote(row.guess)

    def _drop(self, step: _KeptStep) -> None:
        for key in step.keys:
            if (row := self._rows.get(key)) is not None and row.step is step:
                self._drop_row(key)

    def _drop_row(self, key: Key) -> None:
        row = self._rows.pop(key)
        if row.guess is not None:
            row.step.unasked -= 1
            self._waste(row.guess)

    def _waste(self, guess: Guess) -> None:
        self._planner.abandon(guess)
        self._backlog.work.guesses_wasted += 1


def _ends(pieces: Iterable[Piece[Placement]]) -> Iterator[tuple[Job, Placement]]:
    return ((job, placement) for job, _, end, placement in pieces if end == job.tokens.length)


def _distinct_last_reads(job: Job) -> Iterable[Read]:
    """The reads of a job's last row, with only one of those that must draw the same token."""
    reads: dict[object, Read] = {}
    for read in job.reads:
        op = read.op
        if isinstance(op, Drawing) and read.end == job.tokens.length:
            is_fixed = op.temperature == 0 or op.seed is not None
            reads.setdefault((op, read.mask_id, read.bias_id) if is_fixed else read.id, read)
    return reads.values()
