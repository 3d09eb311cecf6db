"""Tells the workers which queries read which rows, and matches their answers to the jobs."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from ..._batch import Answer, Answers
from ..._reduce.reduce import AnyStep
from ..._schedule.backlog import Result
from ..._schedule.jobs import Job, Piece
from ..._schedule.steps import in_chunks, step_of
from .._messages import Reading, StepPlan
from .guess import Guess

Due = list[tuple[Reading, list[Job]]]  # with each query's job, and earlier positions first


def steps_in(plan: StepPlan) -> list[AnyStep]:
    """All that the workers reduce while they carry out a plan."""
    kept = plan.overlap.kept.values() if plan.overlap else ()
    return [reading.step for reading in (*kept, *plan.inner, plan.last) if reading is not None]


def match(due: Due, answers: Mapping[int, Answers[Answer]]) -> tuple[list[Result], set[Job]]:
    """The results of a step, and the jobs whose logits never came."""
    results = [(r.step, jobs, answers[r.number]) for r, jobs in due if r.number in answers]
    return results, {job for r, jobs in due if r.number not in answers for job in jobs}


class Readings:
    """Adds its readings to each step's plan, before the step's jobs advance."""

    def __init__(self, width: int, device: str) -> None:
        self._width, self._device = width, device
        self._numbers = itertools.count()
        # Of an overlapped step, for the next: its inner readings, and its last rows' by its number.
        self._inner: Due = []
        self._last: dict[int, tuple[AnyStep, list[Job], list[str]]] = {}

    def add(
        self, plan: StepPlan, pieces: Mapping[str, Piece], answered: Sequence[Piece[Guess]]
    ) -> Due:
        """Returns the readings whose answers will be in this step's result.

        If the step overlaps, those of its own pieces come with the next.
        """
        due, self._inner = self._inner, []
        kept, self._last = self._last, {}
        by_step: defaultdict[int, list[tuple[str, Job, int]]] = defaultdict(list)
        for job, _, end, guess in answered:
            by_step[guess.step].append((guess.request_id, job, end))
        for number, ends in by_step.items():
            more = _last_rows(ends)
            before = kept.get(number)
            kept[number] = tuple(map(operator.add, before, more)) if before else more
        for number, (step, jobs, requests) in kept.items():
            assert plan.overlap is not None
            plan.overlap.kept[number] = reading = Reading(next(self._numbers), step, requests)
            due.append((reading, jobs))

        inner = self._inner_rows(pieces)
        plan.inner = [reading for reading, _ in inner]
        ends = [(i, job, end) for i, (job, _, end, _) in pieces.items() if end > job.first]
        step, jobs, requests = last = _last_rows(ends)
        if plan.overlap is not None:
            plan.overlap.asks_if_late = bool(answered)
            self._inner, self._last = inner, {plan.overlap.number: last} if jobs else {}
            return due
        if jobs:
            plan.last = Reading(next(self._numbers), step, requests)
            inner.append((plan.last, jobs))
        return due + inner

    def _inner_rows(self, pieces: Mapping[str, Piece]) -> Due:
        """The readings of the wanted positions before each piece's last, in chunks."""
        long = {
            job: (request_id, start, end)
            for request_id, (job, start, end, _) in pieces.items()
            if end - 1 > start and end - 1 > job.first
        }
        wanted = [
            (job, max(start, job.first), np.arange(max(start, job.first), end - 1))
            for job, (_, start, end) in long.items()
        ]
        due = []
        for chunk in in_chunks(wanted, self._width, self._device)[1]:
            runs = [
                (long[job][0], start - long[job][1], end - start, job.adapter_id)
                for job, start, end, _ in chunk
            ]
            step, jobs = step_of(chunk)
            if jobs:
                due.append((Reading(next(self._numbers), step, runs=runs), jobs))
        return due


def _last_rows(ends: Sequence[tuple[str, Job, int]]) -> tuple[AnyStep, list[Job], list[str]]:
    """The queries of the row before each end: their step, their jobs and their request ids."""
    step, jobs = step_of([(job, end - 1, end, None) for _, job, end in ends])
    return step, jobs, [ends[row][0] for row in step.rows]
