"""Limits the CPU time that our own code spends on one grammar."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator

CPU_SECONDS = 10


class _Clock(threading.local):
    deadline = math.inf
    calls = 0
    lost = 0.0  # seconds that do not count

    def now(self) -> float:
        return time.thread_time() - self.lost


_clock = _Clock()


class TooSlowError(ValueError):
    """A grammar has taken all the time that it may."""


@contextlib.contextmanager
def time_limit() -> Iterator[None]:
    """Raise `ValueError` if the work inside takes too long, or overflows Python's stack."""
    outer = _clock.deadline
    _clock.deadline = min(outer, _clock.now() + CPU_SECONDS)
    try:
        yield
    except RecursionError:
        raise ValueError("the grammar is nested too deeply") from None
    finally:
        _clock.deadline = outer


@contextlib.contextmanager
def untimed() -> Iterator[None]:
    """Leave out of the limit work that is not the grammar's own, such as an import."""
    start = time.thread_time()
    yield
    _clock.lost += time.thread_time() - start


def check_time() -> None:
    """Call this often in any loop that a small grammar can make long."""
    _clock.calls += 1
    if not _clock.calls & 63 and _clock.now() > _clock.deadline:
        raise TooSlowError(f"the grammar takes more than {CPU_SECONDS} s to compile")
