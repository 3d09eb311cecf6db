"""An engine's unfinished jobs: the order to serve them in, and their answers so far."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from .jobs import Job, Piece, Progress, Read, merge_jobs
from .ops import Answer, AnyOp
from .order import FairOrder
from .reduce import Part

USUAL_STEP_TOKENS = 512


@dataclass
class Work:
    """An engine's running totals. None of them ever falls."""

    forward_steps: int = 0
    tokens_computed: int = 0
    tokens_reused: int = 0


@dataclass(slots=True)
class _Open:
    """A read that has not had its whole answer."""

    job: Job
    read: Read
    earlier: list[Answer]  # for a generation, the answers of its earlier steps
    values: Answer | None = None
    filled: int = 0


class Backlog:
    """Holds the jobs that still have tokens to compute, and the reads that lack an answer.

    A job leaves as soon as its last token is in a step. Its reads stay open until that step ends.
    """

    def __init__(self, work: Work) -> None:
        self.work = work
        self.vocab: Sequence[bytes] = ()  # for stop strings
        self._jobs: dict[Job, None] = {}  # oldest first
        self._serials = itertools.count(1)
        self._order = FairOrder()
        self._open: dict[int, _Open] = {}  # by read id

    def __len__(self) -> int:
        return len(self._jobs)

    def __iter__(self) -> Iterator[Job]:
        return iter(self._jobs)

    def __contains__(self, job: Job) -> bool:
        return job in self._jobs

    @property
    def open_reads(self) -> int:
        return len(self._open)

    @property
    def leader(self) -> Job | None:
        """The first job of the last `in_fair_order`, if the step must take that one."""
        return self._order.leader

    def add(self, jobs: Iterable[Job]) -> None:
        """Add jobs. A read whose id is open already starts afresh in its new job."""
        for job in jobs:
            job.serial = next(self._serials)
            job.progress = Progress(job.progress.age or job.serial)
            self._jobs[job] = None
            for read in job.reads:
                before = self._open.get(read.id)
                self._open[read.id] = _Open(job, read, before.earlier if before else [])

    def drop(self, read_ids: Collection[int]) -> list[int]:
        """Close these reads, and return the ids of those that were open.

        Their jobs are shortened or removed, so that nothing is computed for them alone.
        """
        closed = {i: self._open.pop(i).job for i in read_ids if i in self._open}
        for job in self._jobs.keys() & closed.values():
            job.reads = [r for r in job.reads if r.id in self._open and r.end > job.first]
            first = max(job.first, min((read.position for read in job.reads), default=job.length))
            if first >= job.length:
                del self._jobs[job]
                continue
            job.tokens = job.tokens.prefix(max(read.end for read in job.reads))
            job.first, job.progress.cost = first, None
        return list(closed)

    def fail(self, jobs: Collection[Job]) -> list[int]:
        """Close all the reads of these jobs, and return the ids of those that were open."""
        return self.drop([entry.read.id for entry in self._open_in(jobs)])

    def separate(self, job: Job, isolated: bool) -> None:
        """Start each open read of a job again, in a job of its own."""
        self._jobs.pop(job, None)
        self.add(
            Job(
                job.tokens.prefix(e.read.end),
                job.adapter_id,
                e.read.position,
                [e.read],
                job.lane,
                isolated,
                _steps(e),
                progress=job.progress,
            )
            for e in self._open_in([job])
        )

    def after_nan(self, jobs: Collection[Job]) -> list[int]:
        """Retry the reads of jobs that gave NaN, each in an isolated job.

        The NaN may have come from another context's KV. If a job was isolated already, its reads
        are closed instead, and their ids are returned.
        """
        for job in jobs:
            if not job.isolated:
                self.separate(job, isolated=True)
        return self.fail(jobs)

    def in_fair_order(
        self, estimate_cost: Callable[[Job], int], budget: int = USUAL_STEP_TOKENS
    ) -> list[Job]:
        """The jobs, in the order in which the next step should take them. Ask once for each step.

        A job that costs more than `budget`, the tokens of a step, is not short.
        """
        return self._order.arrange(list(self._jobs), estimate_cost, budget) if self._jobs else []

    def advance(self, piece: Piece) -> None:
        """Record that a step computes this piece. Any tokens that it skips count as reused."""
        job, start, end, _ = piece
        progress = job.progress
        self._order.advancing(job, end, end - start)
        self.work.tokens_computed += end - start
        self.work.tokens_reused += max(0, start - progress.done)
        progress.done, progress.cost = max(progress.done, end), job.length - end
        job.first = max(job.first, end)
        if end >= job.length:
            self._jobs.pop(job, None)

    def collect(self, parts: Iterable[Part]) -> list[tuple[int, Answer]]:
        """Take in a step's parts, and return the read id and answer of each read that is finished.

        A generation that has not ended gets a new job for its next token. Answers share no memory
        with `parts`.
        """
        answers, following = [], []
        for serial, read_id, offset, size, values in parts:
            entry = self._open.get(read_id)
            if entry is None or entry.job.serial != serial:
                continue
            if len(values) == size:
                entry.values = values.copy()
            else:
                if entry.values is None:
                    entry.values = np.empty(size, np.float32)
                entry.values[offset : offset + len(values)] = values
                entry.filled += len(values)
                if entry.filled < size:
                    continue
            if (step := entry.read.op.follow(entry.values, self.vocab)) is not None:
                following.append(_next_job(entry, *step))
                entry.earlier.append(entry.values)
                continue
            del self._open[read_id]
            self._order.answered(entry.job)
            whole = (
                np.concatenate([*entry.earlier, entry.values]) if entry.earlier else entry.values
            )
            answers.append((read_id, whole))
        self.add(merge_jobs(following))
        return answers

    def _open_in(self, jobs: Collection[Job]) -> list[_Open]:
        return [entry for entry in self._open.values() if entry.job in jobs] if jobs else []


def _next_job(entry: _Open, token: int, op: AnyOp) -> Job:
    job, position = entry.job, entry.read.end
    read = msgspec.structs.replace(entry.read, position=position, op=op)
    tokens = job.tokens.prefix(position).appended(token)
    return Job(
        tokens,
        job.adapter_id,
        position,
        [read],
        job.lane,
        steps=_steps(entry),
        progress=job.progress,
    )


def _steps(entry: _Open) -> int:
    return len(entry.earlier) + entry.read.op.steps
