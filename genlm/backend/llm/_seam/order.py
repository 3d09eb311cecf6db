"""Decides in which order each pass is offered an engine's jobs.

A pass takes jobs from the front until it runs out of something: tokens, sequences, adapter slots or
KV room. Only the front is sure of a place, so short jobs and the oldest job take turns there.
"""

from collections import Counter
from collections.abc import Callable

from .jobs import FEW_STEPS, Job

_OLDEST_SHARE = 4  # the oldest job is due at least one in this many of a pass's tokens


class FairOrder:
    """Each wave offers its cheapest jobs first, and waves advance by equal numbers of tokens.

    Two kinds of job go ahead of that. Short jobs whose wave is waiting for an answer are *hurried*,
    though never at the others' expense twice in a row. In any other pass the oldest job goes first,
    if the last pass gave it less than its share, or if it has lost KV to others.
    """

    def __init__(self) -> None:
        self.leader: Job | None = None  # the job at the front, if it is hurried or owed that place
        self._passes = 0
        self._newest_offered = 0  # the serial of the newest job that a pass could have taken
        self._answered: dict[int, int] = {}  # by wave: the pass that last gave it an answer
        self._evicted: Job | None = None  # an oldest job that has had to compute tokens again
        self._passed_over: Job | None = None  # a short job that later ones last went ahead of
        # Of the last pass:
        self._hurried: list[Job] = []
        self._oldest: Job | None = None
        self._oldest_gain: int | None = None  # how much further it got. None if it was left out.
        self._tokens = 0

    def arrange(self, jobs: list[Job], estimate: Callable[[Job], int], budget: int) -> list[Job]:
        """Order jobs, given as they arrived, for a pass of about `budget` tokens."""
        left_over = jobs[0].serial <= self._newest_offered
        self._newest_offered = jobs[-1].serial
        if not left_over and all(job.wave == jobs[0].wave for job in jobs):
            self._answered = {}
            oldest = min(jobs, key=_age)
            self._begin_pass(oldest, None, [])
            return _with_first(oldest, jobs)  # a sampler's usual step, which needs no estimates
        self._answered = {job.wave: self._answered.get(job.wave, 0) for job in jobs}
        jobs = _by_turns(jobs, estimate)
        oldest, gain = min(jobs, key=_age), self._oldest_gain
        # Jobs that don't fit in the KV room together would evict each other at every turn.
        is_owed = oldest is self._evicted or (
            oldest is self._oldest and (not gain or gain * _OLDEST_SHARE < self._tokens)
        )
        # Short jobs may still evict it, but not before it has got further than it was.
        is_recovering = gain == 0 and oldest is self._oldest is self.leader
        may_hurry = not (is_recovering or (left_over and self._hurried))
        if may_hurry and (short := self._short_jobs(jobs, budget, oldest)):
            self._begin_pass(oldest, short[0], short)
            return short + [job for job in jobs if not job.hurried]
        self._begin_pass(oldest, oldest if is_owed else None, [])
        return _with_first(oldest, jobs) if is_owed else jobs

    def advancing(self, job: Job, stop: int, computed: int) -> None:
        """Note that the pass is taking a job on from `job.done` to `stop`."""
        self._tokens += computed
        if job is self._oldest:
            self._oldest_gain = max(0, stop - job.done)
            if self._oldest_gain < computed:
                self._evicted = job

    def answered(self, job: Job) -> None:
        self._answered[job.wave] = self._passes

    def _begin_pass(self, oldest: Job, leader: Job | None, hurried: list[Job]) -> None:
        for job in self._hurried:
            job.hurried = False
        for job in hurried:
            job.hurried = True
        self.leader, self._hurried = leader, hurried
        self._oldest, self._oldest_gain, self._tokens = oldest, None, 0
        self._passes += 1

    def _short_jobs(self, jobs: list[Job], budget: int, oldest: Job) -> list[Job]:
        """The jobs to hurry: those of fewest steps first, then those whose wave has waited longest.

        A generation is hurried only until its wave's first answer, so that waves of them do not
        keep taking each other's KV. A stream's step is a generation of one token, and comes after
        other calls.
        """
        ranks = {}
        for job in jobs:
            if job.steps <= FEW_STEPS and _cost(job) <= budget:
                answered = self._answered[job.wave]
                if not answered or (job.steps == 1 and answered < self._passes):
                    ranks[job] = job.steps, answered, job.only_generates
        if not ranks or (len(ranks) == len(jobs) and len(set(ranks.values())) == 1):
            return []  # there is nobody to hurry, or to pass
        short = sorted(ranks, key=ranks.__getitem__)
        # A sampler can bring a cheaper job for every pass, so the earliest gets a turn too.
        earliest = min(short, key=lambda job: (ranks[job][:2], job.age))
        if earliest is self._passed_over:
            _with_first(earliest, short)
        self._passed_over = None if earliest in (short[0], oldest) else earliest
        return short


def _by_turns(jobs: list[Job], estimate: Callable[[Job], int]) -> list[Job]:
    for job in jobs:
        if job.cost is None:
            job.cost = estimate(job)
    # Only roughly by cost, so that jobs with a common prefix stay together.
    jobs.sort(key=lambda job: (_cost(job).bit_length(), job.age))
    totals: Counter[int] = Counter()
    turns = {}
    for job in jobs:
        totals[job.wave] += _cost(job)
        turns[job] = totals[job.wave]
    return sorted(jobs, key=turns.__getitem__)


def _with_first(job: Job, jobs: list[Job]) -> list[Job]:
    jobs.insert(0, jobs.pop(jobs.index(job)))
    return jobs


def _age(job: Job) -> int:
    return job.age


def _cost(job: Job) -> int:
    return job.cost or 1
