"""Estimates the memory of a compiled grammar, which llguidance does not report.

The source's length says little: 80 bytes can grow to hundreds of megabytes. But compiling and
growing a lexer both fill memory at a fairly steady rate, so their CPU time is a measure of it.
"""

import re
import time
from collections.abc import Callable

# These were measured against the allocator's own count, on llguidance 1.7 and 1.9.
_LEAST_BYTES = 32 << 10
_COMPILING_RATE, _GROWING_RATE = 150 << 20, 300 << 20  # bytes for each second
_BYTES_PER_FUEL = 200  # most lexers take a tenth of this
_UNSEEN_SHARE = 1 / 32  # of the time; states that only combine known ones take no fuel
_BYTES_PER_TOKEN, _BYTES_PER_ITEM = 300, 8

_LONGEST_INTERVAL = 0.05  # seconds of work between two looks at the counters
_COUNTER = re.compile(r'"(rows|all_items|lexer_cost)": *(\d+)')


class Footprint:
    """About how many bytes a compilation holds, and each token adds to one of its matchers."""

    def __init__(self, compile_seconds: float = 0) -> None:
        self.compiled = _LEAST_BYTES + int(compile_seconds * _COMPILING_RATE)
        self.grown = 0  # what its lexer has gained since
        self.per_token = _BYTES_PER_TOKEN
        self.uncounted = 0.0  # the CPU seconds of matching since `update`; the engine adds to this
        self.interval = 0.0  # `update` is due after this many
        self._seconds = 0.0
        self._fuel = 0

    def update(self, read_counters: Callable[[], str]) -> None:
        """Count the latest work as growth, as far as the lexer has burnt fuel for new states.

        If the counters cannot be read, all the work counts.
        """
        seconds, self.uncounted = self.uncounted, 0.0
        start = time.thread_time()
        counters = {name: int(count) for name, count in _COUNTER.findall(read_counters())}
        growth = seconds * _GROWING_RATE
        if len(counters) == 3:
            burnt = max(0, counters["lexer_cost"] - self._fuel)
            self._fuel += burnt
            growth = max(min(growth, burnt * _BYTES_PER_FUEL), growth * _UNSEEN_SHARE)
            items = counters["all_items"] // max(1, counters["rows"])
            self.per_token = max(self.per_token, _BYTES_PER_TOKEN + _BYTES_PER_ITEM * items)
        self.grown += int(growth)
        self._seconds += seconds
        own_cost = time.thread_time() - start
        self.interval = max(min(self._seconds / 2, _LONGEST_INTERVAL), 50 * own_cost)
