"""Merges duplicate queries, shares the engine's room among waves, and hands out the answers.

A wave is the calls that arrived together. All of this runs on the engine's thread.
"""

from collections import deque
from collections.abc import Hashable, Iterable
from typing import Any

from .._seam.engine import HEADROOM, MAX_QUERIES, Engine, Outcome, Waiter, max_rows
from .._seam.jobs import Job, Query, make_job, merge_jobs
from .._seam.ops import ROW, Answer
from .call import Call, Ending, wake
from .pacing import Pacer
from .row_cache import RowCache

RowKey = tuple[int, int, bytes]


def row_key(call: Call, query: Query[Any]) -> RowKey:
    return call.epoch, query.adapter_id, query.tokens


class _Entry:
    """A distinct query, and the places in each call where its answer goes."""

    __slots__ = ("isolated", "key", "query", "read_id", "waiters")

    def __init__(self, key: RowKey | None, query: Query[Any], isolated: bool) -> None:
        self.key = key  # only whole rows are shared; draws must not be
        self.query = query
        self.waiters: dict[Call, list[int]] = {}
        self.read_id: int | None = None  # once the engine has it
        self.isolated = isolated


class _Wave:
    __slots__ = ("id", "open_calls", "queued", "short", "size")

    def __init__(self, wave_id: int) -> None:
        self.id = wave_id
        self.queued: deque[_Entry] = deque()
        self.short = True  # if so, it may use the engine's headroom
        self.size = self.open_calls = 0


class Dispatcher:
    def __init__(self, engine: Engine, width: int, cache_size: int) -> None:
        self.cache = RowCache(cache_size)
        self.epoch = 0
        self.rows_served = 0
        self.cache_hits = 0
        self._engine = engine
        self._max_rows = max_rows(width)
        self._pacer = Pacer()
        self._calls: dict[Call, tuple[_Wave, list[_Entry]]] = {}
        self._row_entries: dict[Hashable, _Entry] = {}
        self._waves: deque[_Wave] = deque()  # those with queued entries, next turn first
        self._running: dict[int, _Entry] = {}  # by read id
        self._rows_running = 0
        self._unwanted: dict[int, _Entry] = {}  # keeps their adapters until the engine is told
        self._held: list[Call] | None = None  # during a pause
        self._drained: Waiter[None] | None = None
        self._weights_epoch = 0  # calls of earlier epochs may hold rows of older weights

    def fill_from_cache(self, call: Call, index: int, key: RowKey) -> bool:
        """Answer a query from the row cache, if it is there. Any thread may call this."""
        row = self.cache.get(key)
        if row is not None:
            call.fill(index, row)
            self.rows_served += 1
            self.cache_hits += 1
        return row is not None

    def admit(self, calls: list[Call], made_at: float) -> None:
        """Queue the unanswered queries of some calls, as one wave."""
        calls = [call for call in calls if not call.ended and call not in self._calls]
        if self._held is not None:
            self._held += calls
            return
        wave = _Wave(next(self._engine.ids))
        endings: list[Ending] = []
        for call in calls:
            if call.epoch < self._weights_epoch:
                call.restart(self.epoch)
            self._calls[call] = wave, []
            wave.open_calls += 1
            try:
                self._queue(call, wave)
            except MemoryError as error:
                self._end(call, error, endings)
            if not call.missing:
                self._end(call, None, endings)
        wave.size, wave.short = len(calls), len(wave.queued) <= HEADROOM
        if wave.queued:
            self._waves.append(wave)
        self._pacer.arrived(len(calls), made_at)
        wake(endings)

    def pause(self, calls: list[Call], drained: Waiter[None]) -> None:
        """Admit these calls and then no more. `drained` is told when all have been answered."""
        self.admit(calls, 0)
        self._held, self._drained = [], drained

    def resume(self) -> None:
        """Go on after a pause, in which the weights may have changed."""
        held, self._held, self._drained = self._held or [], None, None
        self._weights_epoch = self.epoch
        self.admit(list(dict.fromkeys(held)), 0)

    def withdraw(self, call: Call) -> None:
        """Take a call off its entries, and give up those that nobody else wants."""
        if call not in self._calls:
            return
        wave, entries = self._calls.pop(call)
        wave.open_calls -= 1
        for entry in entries:
            if entry.waiters.pop(call, None) and not entry.waiters:
                self._row_entries.pop(entry.key, None)
                if entry.read_id is not None:
                    self._unwanted[entry.read_id] = self._take_running(entry.read_id)

    def poll(self) -> float | None:
        if self._unwanted:
            self._engine.drop(list(self._unwanted))
            self._unwanted.clear()
        if self._drained is not None and not self._calls:
            self._drained.succeed(None)
            self._drained = None
        if not self._waves or not self._engine.accepts_jobs:
            return None
        if not self._running:
            if delay := self._pacer.delay():
                return delay
            self._pacer.pass_began()
        if jobs := self._take_jobs():
            self._engine.submit(merge_jobs(jobs))
        return None

    def receive(self, outcomes: Iterable[Outcome]) -> None:
        endings: list[Ending] = []
        waves = set()
        for read_id, answer in outcomes:
            if read_id not in self._running:
                continue
            entry = self._take_running(read_id)
            waiters, entry.waiters = entry.waiters, {}
            if entry.key is not None:
                del self._row_entries[entry.key]
                if entry.key[0] == self.epoch and not isinstance(answer, Exception):
                    self.cache.put(entry.key, answer)
            for call, indices in waiters.items():
                error = self._deliver(call, indices, answer)
                if error is not None or not call.missing:
                    waves.add(self._calls[call][0])
                    self._end(call, error, endings)
        finished = [wave.size for wave in waves if not wave.open_calls]
        self._pacer.pass_ended(len(finished), sum(finished))
        wake(endings)

    def audit(self) -> None:
        self.poll()
        assert not (self._calls or self._row_entries or self._running or self._rows_running)
        assert not any(entry.waiters for wave in self._waves for entry in wave.queued)

    def _queue(self, call: Call, wave: _Wave) -> None:
        entries = self._calls[call][1]
        for index in sorted(call.missing):
            query = call.queries[index]
            key = row_key(call, query) if query.op is ROW else None
            entry = self._row_entries.get(key)
            if entry is None:
                if key is not None and self.fill_from_cache(call, index, key):
                    call.unsent -= 1
                    continue
                entry = _Entry(key, query, call.isolated)
                if key is not None:
                    self._row_entries[key] = entry
            entry.waiters.setdefault(call, []).append(index)
            entries.append(entry)
            if entry.read_id is None:
                wave.queued.append(entry)  # also if another wave has it, far back in its queue
            else:
                call.unsent -= 1

    def _take_jobs(self) -> list[Job]:
        """Take one entry from each wave in turn, while the engine has room."""
        jobs = []
        blocked = []
        while self._waves:
            wave = self._waves.popleft()
            entry = wave.queued[0]
            if entry.waiters and entry.read_id is None:
                if not self._has_room(entry, HEADROOM if wave.short else 0):
                    blocked.append(wave)
                    continue
                entry.read_id = next(self._engine.ids)
                self._running[entry.read_id] = entry
                self._rows_running += entry.key is not None
                for call, indices in entry.waiters.items():
                    call.unsent -= len(indices)
                jobs.append(make_job(entry.read_id, entry.query, wave.id, entry.isolated))
            wave.queued.popleft()
            if wave.queued:
                self._waves.append(wave)
        self._waves.extend(blocked)
        return jobs

    def _has_room(self, entry: _Entry, headroom: int) -> bool:
        return len(self._running) < MAX_QUERIES + headroom and (
            entry.key is None or self._rows_running < self._max_rows + headroom
        )

    def _take_running(self, read_id: int) -> _Entry:
        entry = self._running.pop(read_id)
        self._rows_running -= entry.key is not None
        return entry

    def _deliver(
        self, call: Call, indices: list[int], answer: Answer | Exception
    ) -> Exception | None:
        if isinstance(answer, Exception):
            return answer
        try:
            for index in indices:
                call.fill(index, answer)
        except MemoryError as error:
            return error
        self.rows_served += len(indices) * call.queries[indices[0]].op.rows_read(answer)
        return None

    def _end(self, call: Call, error: Exception | None, endings: list[Ending]) -> None:
        self.withdraw(call)
        if not call.ended:  # a reset has already failed it otherwise
            call.ended = True
            endings.append((call, error))
