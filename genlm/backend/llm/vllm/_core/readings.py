"""Tells the workers which queries read which rows, and matches their answers to the jobs."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from ..._batch import Answer, Answers
from ..._reduce.reduce import AnyStep
from ..._schedule.backlog import Backlog, Result
from ..._schedule.jobs import Job, Piece
from ..._schedule.steps import in_chunks, step_of
from .._messages import Reading, StepPlan
from .guess import Guess
from .hits import HitResult, Hits

Answered = tuple[list[Piece[Guess]], list[Hits]]  # by guessed rows
# The readings that a step's result will answer, earlier positions first. Each comes with the job
# of each of its first queries, and the hits that make up the rest.
DueReadings = list[tuple[Reading, list[Job], Sequence[Hits]]]
_LastRows = tuple[AnyStep, list[Job], list[str]]  # some queries, their jobs and their request ids


def steps_in(plan: StepPlan) -> list[AnyStep]:
    """Return all the `Step`s that the workers answer while they carry out a plan."""
    kept = plan.overlap.kept.values() if plan.overlap else ()
    return [reading.step for reading in (*kept, *plan.inner, plan.last) if reading is not None]


def match(
    due: DueReadings, answers: Mapping[int, Answers[Answer]], backlog: Backlog
) -> tuple[list[Result], list[HitResult], set[Job]]:
    """Pair answers with their jobs and hits. Also returns the jobs whose logits never came.

    If a reading has gone wrong, its hits become jobs of the backlog, to be retried or failed.
    """
    results, hit_results, missed = [], [], set()
    for reading, jobs, hits in due:
        found = answers.get(reading.number)
        if found is None or found.errors:
            backlog.add_running(added := [job for each in hits for job in each.jobs()])
            jobs, hits = jobs + added, ()
        if found is None:
            missed.update(jobs)
            continue
        start = len(jobs)
        for each in hits:
            end = start + len(each.guesses)
            hit_results.append((each, Answers(each.batch.ids, found.values[start:end])))
            start = end
        if jobs and hits:
            step = reading.step.take(range(len(jobs)))
            results.append((step, jobs, Answers(list(step.ids), found.values[: len(jobs)])))
        elif jobs:
            results.append((reading.step, jobs, found))
    return results, hit_results, missed


class Readings:
    """Writes the `Reading`s into each step's plan. Call `add` before the step's jobs advance."""

    def __init__(self, width: int, device: str) -> None:
        self._width, self._device = width, device
        self._numbers = itertools.count()
        # What an overlapped step leaves to the next: its inner readings and last rows' queries.
        self._inner: DueReadings = []
        self._last: dict[int, _LastRows] = {}

    def add(self, plan: StepPlan, pieces: Mapping[str, Piece], answered: Answered) -> DueReadings:
        """Add a step's readings to its plan, and return those that its result will answer.

        If the step overlaps, the answers for its own pieces come with the next step's result.
        """
        due, self._inner = self._inner, []
        kept, self._last = self._last, {}
        by_step: defaultdict[int, list[tuple[str, Job, int]]] = defaultdict(list)
        for job, _, end, guess in answered[0]:
            by_step[guess.step].append((guess.request_id, job, end))
        for number, ends in by_step.items():
            kept[number] = _joined(kept.get(number), _last_rows(ends))
        hits: defaultdict[int, list[Hits]] = defaultdict(list)
        for each in answered[1]:
            hits[number := each.guesses[0].step].append(each)
            kept[number] = _joined(kept.get(number), (each.step(), [], each.requests))
        for number, (step, jobs, requests) in kept.items():
            assert plan.overlap is not None
            plan.overlap.kept[number] = reading = Reading(next(self._numbers), step, requests)
            due.append((reading, jobs, hits[number]))

        inner = self._inner_rows(pieces)
        plan.inner = [reading for reading, _, _ in inner]
        ends = [(i, job, end) for i, (job, _, end, _) in pieces.items() if end > job.first]
        step, jobs, requests = last = _last_rows(ends)
        if plan.overlap is not None:
            plan.overlap.asks_if_late = any(answered)
            self._inner, self._last = inner, {plan.overlap.number: last} if jobs else {}
            return due
        if jobs:
            plan.last = Reading(next(self._numbers), step, requests)
            inner.append((plan.last, jobs, ()))
        return due + inner

    def _inner_rows(self, pieces: Mapping[str, Piece]) -> DueReadings:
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
        due: DueReadings = []
        for chunk in in_chunks(wanted, self._width, self._device)[1]:
            runs = [
                (long[job][0], start - long[job][1], end - start, job.adapter_id)
                for job, start, end, _ in chunk
            ]
            step, jobs = step_of(chunk)
            if jobs:
                due.append((Reading(next(self._numbers), step, runs=runs), jobs, ()))
        return due


def _last_rows(ends: Sequence[tuple[str, Job, int]]) -> _LastRows:
    """Collect the queries that read the last row of each (request id, job, end position)."""
    step, jobs = step_of([(job, end - 1, end, None) for _, job, end in ends])
    return step, jobs, [ends[row][0] for row in step.rows]


def _joined(before: _LastRows | None, more: _LastRows) -> _LastRows:
    return (before[0] + more[0], before[1] + more[1], before[2] + more[2]) if before else more
