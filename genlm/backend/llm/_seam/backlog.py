"""An engine's unfinished jobs: the order to serve them in, and their answers so far."""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from .jobs import Job
from .ops import Answer
from .reduce import Part

_OLDEST_SHARE = 4  # the oldest job gets at least one in this many of a pass's tokens


@dataclass
class Work:
    """An engine's running totals. None of them ever falls."""

    forward_steps: int = 0
    tokens_computed: int = 0
    tokens_reused: int = 0


class Backlog:
    """A job leaves once its last token is in a pass. A read stays open until it has its answer."""

    def __init__(self, work: Work) -> None:
        self.work = work
        self._jobs: dict[Job, None] = {}  # oldest first
        self._serials = itertools.count(1)
        self._newest_offered = 0  # the serial of the newest job that a pass could have taken
        self._open: set[int] = set()
        self._partial: dict[int, tuple[Answer, int]] = {}  # by read: values, and how many are set

    def __len__(self) -> int:
        return len(self._jobs)

    def __iter__(self) -> Iterator[Job]:
        return iter(self._jobs)

    def __contains__(self, job: Job) -> bool:
        return job in self._jobs

    @property
    def open_reads(self) -> int:
        return len(self._open)

    def add(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            job.serial = next(self._serials)
            self._jobs[job] = None
            self._open.update(read.id for read in job.reads)

    def drop(self, read_ids: Collection[int]) -> list[int]:
        """Close reads, and cut the jobs down to what the others need. Returns those it closed."""
        closed = self._open.intersection(read_ids)
        self._open -= closed
        for read_id in closed:
            self._partial.pop(read_id, None)
        for job in [job for job in self._jobs if any(read.id in closed for read in job.reads)]:
            job.reads = [r for r in job.reads if r.id in self._open and r.stop > job.first]
            first = max(job.first, min((read.position for read in job.reads), default=job.length))
            if first >= job.length:
                del self._jobs[job]
                continue
            job.tokens = job.slice(0, max(read.stop for read in job.reads))
            job.first, job.cost = first, None
        return list(closed)

    def fail(self, jobs: Iterable[Job]) -> list[int]:
        """Close all the reads of some jobs. Returns those that were open."""
        read_ids = [read.id for job in jobs for read in job.reads]
        return self.drop(read_ids) if read_ids else []

    def in_fair_order(self, estimate_cost: Callable[[Job], int]) -> list[Job]:
        """The jobs, in the order in which the next pass should take them.

        Each wave offers its cheapest jobs first, and waves advance by equal numbers of tokens.
        """
        jobs = list(self._jobs)
        if not jobs:
            return jobs
        left_over = jobs[0].serial <= self._newest_offered
        self._newest_offered = jobs[-1].serial
        if not left_over and all(job.wave == jobs[0].wave for job in jobs):
            return jobs  # a sampler's usual step, which needs no estimates
        for job in jobs:
            if job.cost is None:
                job.cost = estimate_cost(job)
        # Only roughly by cost, so that jobs with a common prefix stay together.
        jobs.sort(key=lambda job: _cost(job).bit_length())
        totals: Counter[int] = Counter()
        turns = {}
        for job in jobs:
            totals[job.wave] += _cost(job)
            turns[job] = totals[job.wave]
        return sorted(jobs, key=turns.__getitem__)

    def advance(self, job: Job, stop: int, computed: int) -> None:
        """Record that a pass takes a job up to `stop`, by computing `computed` tokens."""
        self.work.tokens_computed += computed
        self.work.tokens_reused += max(0, stop - job.done - computed)
        job.done = max(job.done, stop)
        job.first = max(job.first, stop)
        job.cost = job.length - stop
        if stop >= job.length:
            self._jobs.pop(job, None)

    def collect(self, parts: Iterable[Part]) -> list[tuple[int, Answer]]:
        """The answers that these parts complete, by read. Each has memory of its own."""
        answers = []
        for read_id, offset, size, values in parts:
            if read_id not in self._open:
                continue
            whole, filled = self._partial.pop(read_id, (np.empty(size, np.float32), 0))
            whole[offset : offset + len(values)] = values
            filled += len(values)
            if filled < size:
                self._partial[read_id] = whole, filled
            else:
                self._open.remove(read_id)
                answers.append((read_id, whole))
        return answers


def put_oldest_first(jobs: list[Job], budget: int) -> int:
    """Move the oldest job to the front, and return how much of a pass's tokens it may take.

    So a long job advances under any stream of short ones, and still leaves them room.
    """
    index = min(range(len(jobs)), key=lambda i: jobs[i].serial)
    ahead = sum(map(_cost, jobs[:index]))
    jobs.insert(0, jobs.pop(index))
    return max(budget - ahead, budget // _OLDEST_SHARE, 1)


def _cost(job: Job) -> int:
    return job.cost or 1
