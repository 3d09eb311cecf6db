"""Judges from callers' past calls whether they will go on from the tokens that they draw."""

from collections import deque
from collections.abc import Iterable

from ..._reduce.ops import Drawing
from ..._schedule.jobs import Job, Progress
from ..._schedule.snapshots import Key
from .guess import Claim

_PROVEN = 3  # the streak, or the credit, that earns a guess
# A wasted guess costs about three times what a good one gains.
_MISS, _MAX_CREDIT = 3, 6
_STEPS = 8  # a context is expected for this many steps that end a call's draws


def draws(job: Job) -> bool:
    """Whether a job's last read is a draw or a generation."""
    return bool(job.reads) and isinstance(job.reads[-1].op, Drawing)


class Uptake:
    """Expects each context that a call has drawn from, with its token, whether guessed or not.

    A caller whose contexts are all expected lengthens its streak, and adds to the credit of the
    traffic as a whole. One other context ends the streak, since it takes a step of its own anyway.
    """

    def __init__(self) -> None:
        self._credit = _MAX_CREDIT
        self._expected: dict[Key, int] = {}  # the streak that each would make
        self._by_step: deque[dict[Key, int]] = deque()

    def expect(self, streaks: dict[Key, int]) -> None:
        """Take in the contexts that a step has made for callers, with those callers' streaks."""
        self._by_step.append(streaks)
        if len(self._by_step) > _STEPS:
            for key in self._by_step.popleft():
                self._expected.pop(key, None)
        self._expected |= streaks

    def rate(self, jobs: Iterable[Job]) -> None:
        """Give the jobs of a message their streaks, before they go to the backlog."""
        callers: dict[int, Progress] = {}
        drawing = set()
        for job in jobs:
            key = job.adapter_id, job.tokens.truncated(job.first + 1)
            if draws(job):
                drawing.add(job.caller)
                streak = self._expected.pop(key, -1) + 1  # to draw from it again is to reject
            else:
                streak = self._expected.get(key, -1) + 1
            if (caller := callers.get(job.caller)) is None:
                caller = callers[job.caller] = Progress(streak=streak)
            elif streak < caller.streak:
                caller.streak = streak
            job.progress = caller
        for caller_id, caller in callers.items():
            change = 1 if caller.streak else -_MISS * (caller_id in drawing)
            self._credit = min(max(self._credit + change, 0), _MAX_CREDIT)

    def claim(self, job: Job) -> Claim | None:
        """That of a guess after a job whose caller decides what follows. None for no guess."""
        if job.progress.streak >= _PROVEN:
            return Claim.LIKELY
        return Claim.HOPED if self._credit >= _PROVEN else None
