"""Decides how long the next forward pass waits for the callers that the last one answered.

Without a wait, callers that once miss each other take turns for ever: each group comes back just
after the other's pass has begun.
"""

import time

# Each limit is a share of the last pass's duration, kept within a range of seconds.
_SILENCE = (1 / 8, 0.003, 0.010)  # since anyone last came back
_TOTAL = (1 / 3, 0.003, 0.050)


class Pacer:
    def __init__(self) -> None:
        self._pass_began = self._pass_ended = self._last_return = time.monotonic()
        self._seconds = 0.0
        self._calls_due = 0

    def pass_began(self) -> None:
        self._pass_began = time.monotonic()

    def pass_ended(self, waves: int, calls: int) -> None:
        """Note that a pass has finished this many waves, of this many calls."""
        now = time.monotonic()
        self._seconds = now - self._pass_began
        self._pass_began = self._pass_ended = self._last_return = now
        # One wave may be a lone caller's, which is back with its first call, however many follow.
        self._calls_due = calls if waves > 1 else waves

    def arrived(self, calls: int, made_at: float) -> None:
        """Count a new wave as callers coming back, unless it is older than their answers."""
        if made_at >= self._pass_ended:
            self._last_return = time.monotonic()
            self._calls_due -= calls

    def delay(self) -> float:
        """The seconds left to wait."""
        if self._calls_due <= 0:
            return 0
        silence, total = (
            min(max(s * self._seconds, low), high) for s, low, high in (_SILENCE, _TOTAL)
        )
        return max(0, min(self._last_return + silence, self._pass_ended + total) - time.monotonic())
