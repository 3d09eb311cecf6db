"""An engine's unfinished jobs: the order to serve them in, and their answers so far."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from .jobs import Job, Read, merge_jobs
from .ops import Answer
from .order import FairOrder
from .reduce import Part
from .tokens import appended

USUAL_PASS_TOKENS = 512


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
    earlier: list[Answer]  # of the reads that it follows from
    values: Answer | None = None
    filled: int = 0


class Backlog:
    """A job leaves once its last token is in a pass. A read stays open until it has its answer."""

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
        """The first job of the last `in_fair_order`, if the pass must take that one."""
        return self._order.leader

    def add(self, jobs: Iterable[Job]) -> None:
        """Add jobs. A read whose id is open already starts afresh in its new job."""
        for job in jobs:
            job.serial = next(self._serials)
            job.age = job.age or job.serial
            self._jobs[job] = None
            for read in job.reads:
                before = self._open.get(read.id)
                self._open[read.id] = _Open(job, read, before.earlier if before else [])

    def drop(self, read_ids: Collection[int]) -> list[int]:
        """Close reads, and cut the jobs down to what the others need. Returns those it closed."""
        closed = {i: self._open.pop(i).job for i in read_ids if i in self._open}
        for job in self._jobs.keys() & closed.values():
            job.reads = [r for r in job.reads if r.id in self._open and r.stop > job.first]
            first = max(job.first, min((read.position for read in job.reads), default=job.length))
            if first >= job.length:
                del self._jobs[job]
                continue
            job.tokens = job.slice(0, max(read.stop for read in job.reads))
            job.first, job.cost = first, None
        return list(closed)

    def fail(self, jobs: Collection[Job]) -> list[int]:
        """Close all the reads of some jobs. Returns those that were open."""
        return self.drop([entry.read.id for entry in self._open_in(jobs)])

    def separate(self, job: Job, isolated: bool) -> None:
        """Start each open read of a job again, in a job of its own."""
        self._jobs.pop(job, None)
        self.add(
            Job(
                job.slice(0, e.read.stop),
                job.adapter_id,
                e.read.position,
                [e.read],
                job.wave,
                isolated,
                age=job.age,
                steps=_steps(e),
            )
            for e in self._open_in([job])
        )

    def after_nan(self, jobs: Collection[Job]) -> list[int]:
        """Close and return the reads whose NaN is their own. Try the others again, isolated."""
        for job in jobs:
            if not job.isolated:
                self.separate(job, isolated=True)
        return self.fail(jobs)

    def in_fair_order(
        self, estimate_cost: Callable[[Job], int], budget: int = USUAL_PASS_TOKENS
    ) -> list[Job]:
        """The jobs, in the order in which the next pass should take them. Ask once for each pass.

        A job that costs more than `budget`, the tokens of a pass, is not short.
        """
        return self._order.arrange(list(self._jobs), estimate_cost, budget) if self._jobs else []

    def advance(self, job: Job, stop: int, computed: int) -> None:
        """Record that a pass takes a job up to `stop`, by computing `computed` tokens."""
        self._order.advancing(job, stop, computed)
        self.work.tokens_computed += computed
        self.work.tokens_reused += max(0, stop - job.done - computed)
        job.done = max(job.done, stop)
        job.first = max(job.first, stop)
        job.cost = job.length - stop
        if stop >= job.length:
            self._jobs.pop(job, None)

    def collect(self, parts: Iterable[Part]) -> list[tuple[int, Answer]]:
        """The answers that these parts complete, by read. Each has memory of its own.

        An op that goes on gets a new job instead.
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


def _next_job(entry: _Open, token: int, op: Any) -> Job:
    job, position = entry.job, entry.read.stop
    read = msgspec.structs.replace(entry.read, position=position, op=op)
    tokens = appended(job.slice(0, position), token)
    return Job(tokens, job.adapter_id, position, [read], job.wave, age=job.age, steps=_steps(entry))


def _steps(entry: _Open) -> int:
    return len(entry.earlier) + entry.read.op.steps
