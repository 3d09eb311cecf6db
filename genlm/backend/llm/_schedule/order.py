"""Orders an engine's waiting jobs for each step, so that no caller starves.

A step takes jobs from the front until it runs out of something: tokens, sequences, adapters or KV
memory. Only the first job is sure of a place, so short jobs and the oldest take turns there.
"""

import operator
from collections import Counter
from collections.abc import Callable, Iterable

from .jobs import FEW_STEPS, Job, only_generate

_OLDEST_SHARE = 4  # the oldest job is due at least one in this many of a step's tokens
_first_serial = operator.attrgetter("first_serial")


class FairOrder:
    """Gives each caller an equal number of tokens, and takes a caller's cheapest jobs first.

    A job is *short* if it fits in one step and generates at most `FEW_STEPS` tokens. There are
    two exceptions to that order:

    - A short job whose caller is waiting for an answer is *hurried*: it goes to the front. If that
      leaves other jobs out of a step, nothing is hurried in the next.
    - In a step with no hurried job, the oldest job goes first if it got less than its share of the
      last step, or if its KV has been evicted.
    """

    def __init__(self) -> None:
        self.leader: Job | None = None  # the first job, if one of the exceptions put it there
        self._steps = 0
        self._newest_offered = 0  # the serial of the newest job that a step could have taken
        self._answered: dict[int, int] = {}  # by caller: the step that last gave it an answer
        self._evicted: Job | None = None  # an oldest job that has had to compute tokens again
        self._passed_over: Job | None = None  # a short job that later ones last went ahead of
        # Of the last step:
        self._hurried: list[Job] = []
        self.oldest: Job | None = None
        self._oldest_gain: int | None = None  # how much further it got. None if it was left out.
        self._tokens = 0

    def arrange(self, jobs: list[Job], estimate: Callable[[Job], int], budget: int) -> list[Job]:
        """Order the jobs, given in order of arrival, for a step of about `budget` tokens."""
        left_over = jobs[0].serial <= self._newest_offered
        self._newest_offered = jobs[-1].serial
        if not left_over and len({job.caller for job in jobs}) == 1:
            self._answered = {}
            oldest = min(jobs, key=_first_serial)
            self._begin_step(oldest, None, [])
            return _with_first(oldest, jobs)  # a sampler's usual step, which needs no estimates
        self._answered = {job.caller: self._answered.get(job.caller, 0) for job in jobs}
        jobs = _by_turns(jobs, estimate)
        oldest, gain = min(jobs, key=_first_serial), self._oldest_gain
        # Jobs that don't fit in the KV room together would evict each other at every turn.
        is_owed = oldest is self._evicted or (
            oldest is self.oldest and (not gain or gain * _OLDEST_SHARE < self._tokens)
        )
        # While the oldest job recomputes evicted tokens, short jobs must not evict it again.
        is_recovering = gain == 0 and oldest is self.oldest is self.leader
        may_hurry = not (is_recovering or (left_over and self._hurried))
        if may_hurry and (short := self._short_jobs(jobs, budget, oldest)):
            self._begin_step(oldest, short[0], short)
            return short + [job for job in jobs if not job.hurried]
        self._begin_step(oldest, oldest if is_owed else None, [])
        return _with_first(oldest, jobs) if is_owed else jobs

    def rest(self) -> None:
        """Take note of a step for which no job is waiting."""
        self._answered = {}

    def oldest_advances(self, start: int, end: int) -> None:
        """Record this step's piece of `oldest`. Call it before updating that job's progress."""
        assert self.oldest is not None
        self._oldest_gain = max(0, end - self.oldest.done)
        if self._oldest_gain < end - start:
            self._evicted = self.oldest

    def count_tokens(self, computed: int) -> None:
        self._tokens += computed

    def answered(self, callers: Iterable[int]) -> None:
        self._answered.update(dict.fromkeys(callers, self._steps))

    def _begin_step(self, oldest: Job, leader: Job | None, hurried: list[Job]) -> None:
        for job in self._hurried:
            job.hurried = False
        for job in hurried:
            job.hurried = True
        self.leader, self._hurried = leader, hurried
        self.oldest, self._oldest_gain, self._tokens = oldest, None, 0
        self._steps += 1

    def _short_jobs(self, jobs: list[Job], budget: int, oldest: Job) -> list[Job]:
        """The jobs to hurry: those of fewest steps first, then those whose caller waited longest.

        A generation is hurried only until its caller's first answer. Otherwise generations would
        keep evicting each other's KV. Streams, which generate one token at a time, come last.
        """
        ranks = {}
        for job in jobs:
            if job.steps <= FEW_STEPS and _cost(job) <= budget:
                answered = self._answered[job.caller]
                if not answered or (job.steps == 1 and answered < self._steps):
                    ranks[job] = job.steps, answered, only_generate([job])
        if not ranks or (len(ranks) == len(jobs) and len(set(ranks.values())) == 1):
            return []  # there is nobody to hurry, or to overtake
        short = sorted(ranks, key=ranks.__getitem__)
        # A sampler can bring a cheaper job for every step, so the earliest gets a turn too.
        earliest = min(short, key=lambda job: (ranks[job][:2], job.first_serial))
        if earliest is self._passed_over:
            _with_first(earliest, short)
        self._passed_over = None if earliest in (short[0], oldest) else earliest
        return short


def _by_turns(jobs: list[Job], estimate: Callable[[Job], int]) -> list[Job]:
    """Interleave the callers' jobs, so that each caller advances by about as many tokens."""
    for job in jobs:
        if job.cost is None:
            job.cost = estimate(job)
    # Only roughly by cost, so that jobs with a common prefix stay together.
    jobs.sort(key=lambda job: (_cost(job).bit_length(), job.first_serial))
    totals: Counter[int] = Counter()
    turns = {}
    for job in jobs:
        totals[job.caller] += _cost(job)
        turns[job] = totals[job.caller]
    return sorted(jobs, key=turns.__getitem__)


def _with_first(job: Job, jobs: list[Job]) -> list[Job]:
    jobs.insert(0, jobs.pop(jobs.index(job)))
    return jobs


def _cost(job: Job) -> int:
    return job.cost or 1
