"""Judges from callers' past calls whether they will go on from the tokens that they draw."""

import operator
from collections import deque
from collections.abc import Mapping, Sequence

from ..._reduce.ops import Drawing
from ..._schedule.jobs import Job
from ..._schedule.snapshots import Key
from .guess import Guess
from .hits import Hits

PROVEN = 3  # the streak, or the credit, that earns a guess
# A wasted guess costs about three times what a good one gains.
_MISS, _MAX_CREDIT = 3, 6
_STEPS = 8  # a context is expected for this many steps that end a call's draws

_streak = operator.attrgetter("streak")


class Uptake:
    """Tracks whether callers continue from the tokens that they draw, which earns them guesses.

    After a draw, its context plus the drawn token is *expected*, whether or not it was guessed. A
    caller's *streak* counts its calls in a row that asked only about expected contexts. One other
    context ends the streak, since that takes a step of its own anyway.

    *Credit* is one score for all callers together. It rises when a call extends a streak, and falls
    when a call draws from a context that was not expected.
    """

    def __init__(self) -> None:
        self._credit = _MAX_CREDIT
        self._expected: dict[Key, int] = {}  # by context: its caller's streak so far
        self._by_step: deque[dict[Key, int]] = deque()

    def expect(self, streaks: dict[Key, int]) -> None:
        """Expect these contexts, which no guess covers. Each maps to its caller's streak."""
        self._by_step.append(streaks)
        if len(self._by_step) > _STEPS:
            for key in self._by_step.popleft():
                self._expected.pop(key, None)
        self._expected |= streaks

    def rate_jobs(self, jobs: Sequence[Job], guessed: Mapping[Key, Guess]) -> None:
        """Give the jobs of a message their streaks, before they go to the backlog."""
        drawing = {job.caller for job in jobs if isinstance(job.reads[-1].op, Drawing)}
        streaks = dict.fromkeys(drawing, 0)  # by caller
        if guessed or self._expected:
            streaks = self._streaks(jobs, guessed)
            for job in jobs:
                job.streak = streaks[job.caller]
        for caller, streak in streaks.items():
            self._add_credit(1 if streak else -_MISS * (caller in drawing))

    def rate_hits(self, hits: Sequence[Hits]) -> None:
        """Give the hits of a message their streaks."""
        for each in hits:
            each.streak = min(map(_streak, each.guesses)) + 1
        self._add_credit(len({each.batch.caller for each in hits}))

    @property
    def has_credit(self) -> bool:
        """Whether a caller without a streak of its own may get a guess."""
        return self._credit >= PROVEN

    def _add_credit(self, change: int) -> None:
        self._credit = min(max(self._credit + change, 0), _MAX_CREDIT)

    def _streaks(self, jobs: Sequence[Job], guessed: Mapping[Key, Guess]) -> dict[int, int]:
        """For each caller, the shortest streak that any of its contexts makes."""
        streaks: dict[int, int] = {}
        for job in jobs:
            tokens, end = job.tokens, job.first + 1
            key = job.adapter_id, tokens if end == tokens.length else tokens.truncated(end)
            if (guess := guessed.get(key)) is not None and guess.is_open:
                streak = guess.streak + 1
            elif isinstance(job.reads[-1].op, Drawing):
                streak = self._expected.pop(key, -1) + 1  # a second draw from it is a retry
            else:
                streak = self._expected.get(key, -1) + 1
            if streak <= streaks.get(job.caller, streak):
                streaks[job.caller] = streak
        return streaks
