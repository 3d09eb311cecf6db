"""Decides how long an idle engine waits for the callers that its last step answered.

Without this wait, two groups of callers that once miss each other would get separate steps for
ever: each group comes back just after the other's step has begun.
"""

import time

# Each limit is a share of the last step's duration, kept within a range of seconds.
_SILENCE = (1 / 8, 0.003, 0.010)  # the longest wait since a caller last came back
_TOTAL = (1 / 3, 0.003, 0.050)  # the longest wait since the step ended
# How many times as long the shortest waits are for a server's clients, who are further away.
_FAR = 3


class Pacer:
    """Counts the callers that are expected back, and limits the time spent waiting for them."""

    def __init__(self) -> None:
        self._step_began = self._step_ended = self._last_return = time.monotonic()
        self._seconds = 0.0
        self._calls_due = 0
        self._stretch = 1

    def step_began(self) -> None:
        self._step_began = time.monotonic()

    def step_ended(self, arrivals: int, calls: int, has_far_callers: bool = False) -> None:
        """Note that a step has finished `calls` calls, which had come in `arrivals` groups."""
        self._stretch = _FAR if has_far_callers else 1
        now = time.monotonic()
        self._seconds = now - self._step_began
        self._step_began = self._step_ended = self._last_return = now
        # One group is probably one sampler, whose next calls come together. So wait for just one.
        self._calls_due = calls if arrivals > 1 else arrivals

    def arrived(self, calls: int, made_at: float) -> None:
        """Count new calls as callers coming back, unless they are older than the last answers."""
        if made_at >= self._step_ended:
            self._last_return = time.monotonic()
            self._calls_due -= calls

    def delay(self) -> float:
        """The seconds left to wait."""
        if self._calls_due <= 0:
            return 0
        silence, total = (
            min(max(s * self._seconds, self._stretch * low), high)
            for s, low, high in (_SILENCE, _TOTAL)
        )
        return max(0, min(self._last_return + silence, self._step_ended + total) - time.monotonic())
