"""Gathers the calls of any number of loops and threads into waves, and hands back the answers."""

import asyncio
import concurrent.futures
import contextlib
import copy
import functools
import os
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from .._seam.engine import Engine, Wave
from .._seam.jobs import ROW, Answer, Query, merge_into_jobs
from ..errors import BackendError, EngineDeadError, ModelClosedError, QueryResetError
from .row_cache import RowCache, RowKey

# A loop's calls are admitted once it has gone round this often without adding one. Tasks that were
# woken together reach us a few rounds apart when their chains of awaits differ in depth.
_QUIET_ROUNDS = 3
_MAX_ROUNDS = 32

_Loop = asyncio.AbstractEventLoop


class _Call:
    """One caller's queries, and the answers that it owns."""

    __slots__ = ("answers", "entries", "future", "loop", "missing", "queries")

    def __init__(self, queries: list[Query], out: Answer | None, loop: _Loop | None) -> None:
        self.queries = queries
        self.answers: Any = [None] * len(queries) if out is None else out
        self.missing = len(queries)
        self.entries: list[_Entry] = []
        self.loop = loop
        self.future: asyncio.Future[None] | concurrent.futures.Future[None] = (
            loop.create_future() if loop else concurrent.futures.Future()
        )

    def fill(self, index: int, answer: Answer) -> None:
        self.answers[index] = answer.copy() if isinstance(self.answers, list) else answer
        self.missing -= 1


class _Entry:
    """A distinct query, and the places in each call where its answer goes."""

    __slots__ = ("key", "query", "waiters")

    def __init__(self, key: Hashable, query: Query) -> None:
        self.key = key
        self.query = query
        self.waiters: dict[_Call, list[int]] = {}


_Outcome = tuple[_Call, Exception | None]


class Batcher:
    """Has no thread of its own: callers' threads and the engine's take turns under one lock."""

    def __init__(self, engine: Engine, cache: RowCache) -> None:
        self.rows_served = 0
        self.cache_hits = 0
        self._engine = engine
        self._cache = cache
        self._pid = os.getpid()
        # Each list belongs to its loop's thread, so a stalled loop holds up nobody else.
        self._staged: dict[_Loop, list[_Call]] = {}
        self._lock = threading.Lock()
        self._queued: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._running: dict[Hashable, _Entry] = {}
        self._waves_running = 0
        self._failure: BackendError | None = None

    async def ask(self, queries: list[Query], out: Answer | None = None) -> Any:
        """One answer per query: a list of arrays, or `out` with its rows filled."""
        self.check_alive()
        loop = asyncio.get_running_loop()
        call = _Call(queries, out, loop)
        staged = self._staged.get(loop)
        if staged is None:
            staged = self._staged[loop] = []
            loop.call_soon(self._admit_when_quiet, loop, [])
        staged.append(call)
        try:
            await call.future  # type: ignore[misc]
        except asyncio.CancelledError:
            self._withdraw(call)
            raise
        return call.answers

    def ask_sync(self, queries: list[Query], out: Answer | None = None) -> Any:
        self.check_alive()
        call = _Call(queries, out, None)
        self._admit([call])
        try:
            call.future.result()
        except KeyboardInterrupt:
            self._withdraw(call)
            raise
        return call.answers

    def check_alive(self) -> None:
        if self._failure is not None:
            raise _own_copy(self._failure)
        if os.getpid() != self._pid:
            raise BackendError("a model does not survive a fork; load it in the child process")

    def clear_rows(self) -> None:
        with self._lock:
            self._cache.clear()

    def reset(self) -> None:
        """Fail the calls that wait for something which the engine has not been given."""
        with self._lock:
            outcomes = self._fail(self._queued.values(), QueryResetError("the query was reset"))
        _settle(outcomes)

    def close(self) -> None:
        with self._lock:
            outcomes = self._fail_all(ModelClosedError("the model has been cleaned up"))
        _settle(outcomes)

    def _admit_when_quiet(self, loop: _Loop, counts: list[int]) -> None:
        counts.append(len(self._staged[loop]))
        quiet = len(counts) >= _QUIET_ROUNDS and counts[-_QUIET_ROUNDS] == counts[-1]
        if not quiet and len(counts) < _MAX_ROUNDS:
            loop.call_soon(self._admit_when_quiet, loop, counts)
            return
        self._admit(self._staged.pop(loop))
        for other in list(self._staged):
            if other.is_closed():
                self._staged.pop(other, None)

    def _admit(self, calls: list[_Call]) -> None:
        outcomes: list[_Outcome] = []
        with self._lock:
            for call in calls:
                if call.future.done() or call.missing < 0:  # cancelled or reset while staged
                    continue
                if self._failure is None:
                    self._enqueue(call)
                if self._failure is not None or not call.missing:
                    outcomes.append((call, self._failure))
            self._submit()
        _settle(outcomes)

    def _enqueue(self, call: _Call) -> None:
        for index, query in enumerate(call.queries):
            key: Hashable = (call, index)  # only whole rows are shared; draws must not be
            if query.op is ROW:
                key = (query.adapter_id, query.tokens)
                row = self._cache.get(key)
                if row is not None:
                    call.fill(index, row)
                    self.rows_served += 1
                    self.cache_hits += 1
                    continue
            elif not query.op.span:
                call.fill(index, np.empty(0, dtype=np.float32))
                continue
            entry = self._running.get(key) or self._queued.get(key)
            if entry is None:
                entry = self._queued[key] = _Entry(key, query)
            entry.waiters.setdefault(call, []).append(index)
            call.entries.append(entry)

    def _submit(self) -> None:
        """Give the engine a wave if anything waits and it has room. Holds the lock."""
        room = min(self._engine.max_queries - len(self._running), len(self._queued))
        if not room or self._waves_running >= self._engine.max_waves:
            return
        entries = [self._queued.popitem(last=False)[1] for _ in range(room)]
        self._running.update((entry.key, entry) for entry in entries)
        self._waves_running += 1
        jobs = merge_into_jobs([entry.query for entry in entries])
        finish = functools.partial(self._finish, entries)
        keys: list[Any] = [entry.key for entry in entries if entry.query.op is ROW]
        self._engine.submit(Wave(jobs, room, finish, functools.partial(self._recall, keys)))

    def _recall(self, keys: list[RowKey]) -> None:
        with self._lock:
            self._cache.copy_borrowed(keys)

    def _finish(self, entries: list[_Entry], answers: Sequence[Answer | Exception]) -> None:
        """Runs on the engine's thread."""
        outcomes: list[_Outcome] = []
        with self._lock:
            for entry, answer in zip(entries, answers, strict=True):
                if self._failure is not None:
                    break
                if isinstance(answer, EngineDeadError):
                    outcomes += self._fail_all(answer)
                    break
                del self._running[entry.key]
                if isinstance(answer, Exception):
                    outcomes += [self._drop(call, answer) for call in list(entry.waiters)]
                else:
                    self._deliver(entry, answer, outcomes)
            self._waves_running -= 1
            self._submit()
        _settle(outcomes)

    def _deliver(self, entry: _Entry, answer: Answer, outcomes: list[_Outcome]) -> None:
        query = entry.query
        if query.op is ROW:
            self._cache.put((query.adapter_id, query.tokens), answer)
        for call, indices in entry.waiters.items():
            for index in indices:
                call.fill(index, answer)
            self.rows_served += len(indices) * query.op.span
            if not call.missing:
                call.entries.clear()  # a cycle would keep the answers until the next collection
                outcomes.append((call, None))

    def _withdraw(self, call: _Call) -> None:
        with self._lock:
            self._drop(call, None)

    def _drop(self, call: _Call, error: Exception | None) -> _Outcome:
        """Take a call off its entries, and unqueue those that nobody else wants."""
        for entry in call.entries:
            entry.waiters.pop(call, None)
            if not entry.waiters and self._queued.get(entry.key) is entry:
                del self._queued[entry.key]
        call.entries.clear()
        call.missing = -1
        return call, error

    def _fail(self, entries: Iterable[_Entry], error: Exception) -> list[_Outcome]:
        """Drop the callers of `entries`, and all staged calls."""
        calls = {call for entry in entries for call in entry.waiters}
        calls.update(call for staged in list(self._staged.values()) for call in list(staged))
        return [self._drop(call, error) for call in calls]

    def _fail_all(self, error: BackendError) -> list[_Outcome]:
        self._failure = error
        outcomes = self._fail([*self._queued.values(), *self._running.values()], error)
        self._running.clear()
        self._cache.clear()
        return outcomes


def _settle(outcomes: list[_Outcome]) -> None:
    """Wake the callers, each loop's in one callback so that they come back together."""
    by_loop: defaultdict[_Loop | None, list[_Outcome]] = defaultdict(list)
    for outcome in outcomes:
        by_loop[outcome[0].loop].append(outcome)
    for loop, group in by_loop.items():
        if loop is None:
            _resolve(group)
        else:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(_resolve, group)


def _resolve(outcomes: list[_Outcome]) -> None:
    for call, error in outcomes:
        if call.future.done():
            continue
        if error is None:
            call.future.set_result(None)
        else:
            call.future.set_exception(_own_copy(error))


def _own_copy(error: Exception) -> Exception:
    """Raising one object in many callers would chain all their frames onto it."""
    if not isinstance(error, BackendError):
        return error
    twin = copy.copy(error)
    twin.__cause__ = error.__cause__
    return twin
