"""Decides which data-parallel engine gets each query."""

from bisect import bisect_left, insort
from collections import defaultdict, deque
from collections.abc import Iterable

from ..._schedule.engine import AnyBatch
from ..._schedule.jobs import jobs_of
from ..._tokens import TOKEN_BYTES, Tokens, common_length

_REMEMBERED = 4096
_TOLERATED_EXCESS = 1.25  # moving a context costs a prefill, so loads need not be quite even

_Key = tuple[int, Tokens]  # an adapter id and a context


def _packed(key: _Key) -> bytes:
    return b"".join((key[0].to_bytes(TOKEN_BYTES), key[1].prefix, key[1].suffix))


class Router:
    """Sends a job to the engine that has most of its prefix, unless that one is overloaded."""

    def __init__(self, engines: int) -> None:
        self.only: int | None = None  # if set, the engine that gets every job
        self._loads = [0] * engines  # queries in flight
        self._engines: dict[int, int] = {}  # by id, if there are several engines
        self._homes: dict[_Key, int] = {}  # the engine that last got each recent context
        self._sorted: list[_Key] = []  # those contexts, but for the ones in `_unsorted`
        self._unsorted: set[_Key] = set()  # a sampler's usual step needs no search, so no order
        self._by_age: deque[_Key] = deque()

    def assign(self, batches: list[AnyBatch]) -> dict[int, list[AnyBatch]]:
        """The queries for each engine. Those that one job answers stay together."""
        loads = self._loads
        if len(loads) == 1:
            return {0: batches}
        jobs = jobs_of(batches)
        total = sum(loads) + sum(len(job.reads) for job in jobs)
        limit = _TOLERATED_EXCESS * total / len(loads) + 1
        keys = [(job.adapter_id, job.tokens) for job in jobs]
        homes = [self._home(key) for key in keys]
        # Place jobs that have a home first; the rest go to the emptiest engine.
        for i in sorted(range(len(jobs)), key=lambda i: homes[i] is None):
            engine = homes[i]
            if self.only is not None:
                engine = self.only
            elif engine is None or loads[engine] + 1 > limit:
                engine = loads.index(min(loads))
            loads[engine] += len(jobs[i].reads)
            self._engines.update((read.id, engine) for read in jobs[i].reads)
            self._remember(keys[i], engine)
        shares = defaultdict(list)
        for batch in batches:
            engines = list(map(self._engines.__getitem__, batch.ids))
            for engine in set(engines):
                shares[engine].append(batch.take([i for i, e in enumerate(engines) if e == engine]))
        return shares

    def engine_of(self, query_id: int) -> int:
        return self._engines.get(query_id, 0)

    def release(self, ids: Iterable[int]) -> None:
        """Record that these queries have ended."""
        for query_id in self._engines.keys() & ids:
            self._loads[self._engines.pop(query_id)] -= 1

    def _home(self, key: _Key) -> int | None:
        adapter_id, tokens = key
        parent = adapter_id, tokens.truncated(tokens.length - 1)
        if (engine := self._homes.get(key, self._homes.get(parent))) is not None:
            return engine
        while self._unsorted:
            insort(self._sorted, self._unsorted.pop(), key=_packed)
        packed = _packed(key)
        index = bisect_left(self._sorted, packed, key=_packed)
        # On a tie the earlier wins: an ancestor sorts before its extensions.
        neighbours = self._sorted[max(index - 1, 0) : index + 1]
        shared = {other: common_length(packed, _packed(other)) for other in neighbours}
        closest = max(shared, key=shared.__getitem__, default=None)
        if closest is None or 2 * TOKEN_BYTES * shared[closest] <= len(packed):
            return None
        return self._homes[closest]

    def _remember(self, key: _Key, engine: int) -> None:
        if key not in self._homes:
            self._unsorted.add(key)
            self._by_age.append(key)
        self._homes[key] = engine
        if len(self._by_age) > _REMEMBERED:
            oldest = self._by_age.popleft()
            del self._homes[oldest]
            if oldest in self._unsorted:
                self._unsorted.remove(oldest)
            else:
                del self._sorted[bisect_left(self._sorted, _packed(oldest), key=_packed)]
