"""Decides which data-parallel engine gets each job."""

from bisect import bisect_left
from collections import deque
from typing import NamedTuple

from .._seam.jobs import Job
from .._seam.tokens import Tokens, common_length, unpack

_REMEMBERED = 4096
_TOLERATED_EXCESS = 1.25  # moving a context costs a prefill, so loads need not be quite even
_STRIDE = 16  # stems are compared by one in this many tokens. A mistake only costs a prefill.


class _Key(NamedTuple):
    """A context in brief."""

    adapter_id: int
    sample: bytes  # of the stem
    tip: bytes

    @staticmethod
    def of(adapter_id: int, tokens: Tokens) -> "_Key":
        return _Key(adapter_id, unpack(tokens.stem)[_STRIDE - 1 :: _STRIDE].tobytes(), tokens.tip)

    def shared_with(self, other: "_Key") -> int:
        """About how many leading tokens the contexts share."""
        if self.adapter_id != other.adapter_id:
            return 0
        in_stem = _STRIDE * common_length(self.sample, other.sample)
        short, long = sorted((self, other), key=lambda key: len(key.sample))
        if short.sample == long.sample:
            return in_stem + common_length(short.tip, long.tip)
        if long.sample.startswith(short.sample):
            tip = unpack(short.tip)[_STRIDE - 1 :: _STRIDE].tobytes()
            return in_stem + _STRIDE * common_length(tip, long.sample[len(short.sample) :])
        return in_stem


class Router:
    """Sends a job to the engine that has most of its prefix, unless that one is overloaded."""

    def __init__(self, engines: int) -> None:
        self._loads = [0] * engines  # reads in flight
        self._engines: dict[int, int] = {}  # by read id, if there are several engines
        self._homes: dict[_Key, int] = {}  # the engine that last got each recent context
        self._sorted: list[_Key] = []
        self._by_age: deque[_Key] = deque()

    def assign(self, jobs: list[Job]) -> dict[int, list[Job]]:
        """The jobs for each engine."""
        loads = self._loads
        if len(loads) == 1:
            return {0: jobs}
        total = sum(loads) + sum(len(job.reads) for job in jobs)
        limit = _TOLERATED_EXCESS * total / len(loads) + 1
        keys = [_Key.of(job.adapter_id, job.tokens) for job in jobs]
        homes = [self._home(key, job.tokens) for key, job in zip(keys, jobs, strict=True)]
        shares: dict[int, list[Job]] = {}
        # Place jobs that have a home first; the rest go to the emptiest engine.
        for i in sorted(range(len(jobs)), key=lambda i: homes[i] is None):
            engine = homes[i]
            if engine is None or loads[engine] + 1 > limit:
                engine = loads.index(min(loads))
            loads[engine] += len(jobs[i].reads)
            self._engines.update((read.id, engine) for read in jobs[i].reads)
            shares.setdefault(engine, []).append(jobs[i])
            self._remember(keys[i], engine)
        return shares

    def engine_of(self, read_id: int) -> int:
        return self._engines.get(read_id, 0)

    def release(self, read_id: int) -> int:
        """Record that a read has ended, and return its engine."""
        if read_id not in self._engines:
            return 0
        engine = self._engines.pop(read_id)
        self._loads[engine] -= 1
        return engine

    def _home(self, key: _Key, tokens: Tokens) -> int | None:
        parent = _Key.of(key.adapter_id, tokens.prefix(tokens.length - 1))
        if (engine := self._homes.get(key, self._homes.get(parent))) is not None:
            return engine
        index = bisect_left(self._sorted, key)
        # On a tie the earlier wins: an ancestor sorts before its extensions.
        neighbours = self._sorted[max(index - 1, 0) : index + 1]
        closest = max(neighbours, key=key.shared_with, default=None)
        if closest is None or 2 * key.shared_with(closest) < tokens.length:
            return None
        return self._homes[closest]

    def _remember(self, key: _Key, engine: int) -> None:
        if key not in self._homes:
            self._sorted.insert(bisect_left(self._sorted, key), key)
            self._by_age.append(key)
        self._homes[key] = engine
        if len(self._by_age) > _REMEMBERED:
            oldest = self._by_age.popleft()
            del self._homes[oldest], self._sorted[bisect_left(self._sorted, oldest)]
