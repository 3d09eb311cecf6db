"""Turns calls into jobs for the engine, and hands the engine's answers back to the calls.

It merges equal queries, and holds queries back while the engine is full. A *wave* is the calls that
arrived together, such as those of one `asyncio.gather`. Each wave is split into *callers* by kind of
call, and callers take turns, here and in the engine. All of this runs on the engine's thread.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable

from .._reduce.ops import ROW, Answer
from .._reduce.transfer import ACCELERATORS
from .._tokens import Tokens
from .backlog import USUAL_STEP_TOKENS
from .cached_answers import ONE_ROW_OPS, CachedRead, answer_from_rows, suit_an_accelerator
from .call import Call, CallEnd, wake
from .engine import MAX_QUERIES, SPARE_PLACES, Engine, Outcome, Waiter, max_rows
from .jobs import FEW_STEPS, Job, Query, make_job, merge_jobs
from .pacing import Pacer
from .row_cache import RowCache

RowKey = tuple[int, int, Tokens]  # a cache epoch, an adapter id and a context
Place = tuple[Call, int]  # a call, and the index of one of its queries

# The most tokens of a caller's strided windows in the engine, which holds a copy of each.
_WINDOW_TOKENS = 1 << 18


def row_key(call: Call, query: Query[object]) -> RowKey:
    return call.epoch, query.adapter_id, query.tokens


class _Entry:
    """A distinct query, and the places where its answer goes."""

    __slots__ = ("caller", "isolated", "key", "places", "query", "read_id")
    caller: "_Caller"  # the caller from which it went to the engine

    def __init__(self, key: RowKey | None, query: Query[object], isolated: bool) -> None:
        self.key = key  # only whole rows are shared; draws must not be
        self.query = query
        self.places: dict[Place, None] = {}
        self.read_id: int | None = None  # once the engine has it
        self.isolated = isolated


class _Caller:
    """The calls of one kind in a wave, and those of their entries that the engine has not got."""

    __slots__ = ("calls", "id", "key", "open_calls", "queued", "running", "wave")

    def __init__(self, caller_id: int, wave: int) -> None:
        self.id, self.wave = caller_id, wave
        self.key: Hashable = None
        self.calls = self.open_calls = 0
        self.queued: deque[_Entry] = deque()
        self.running = 0  # how many of its entries the engine has


def _next_wanted(caller: _Caller) -> _Entry | None:
    """A caller's first entry, after dropping those that are abandoned or already running."""
    while caller.queued:
        entry = caller.queued[0]
        if entry.places and entry.read_id is None:
            return entry
        caller.queued.popleft()
    return None


def _kind(call: Call) -> tuple[bool, bool, bool]:
    """Which caller of its wave a call takes. Large batches and generations get their own."""
    steps = call.queries[0].op.steps
    return len(call.queries) > SPARE_PLACES, steps > 1, steps > FEW_STEPS


def _headroom(caller: _Caller) -> int:
    """How much of the headroom a caller's next entry may use. Slower queries get less of it."""
    entry = _next_wanted(caller)
    if entry is None or caller.running >= SPARE_PLACES or entry.query.op.steps > FEW_STEPS:
        return 0
    query = entry.query
    if query.op.steps > 1:
        return SPARE_PLACES // 4
    if len(caller.queued) > SPARE_PLACES or query.tokens.length > USUAL_STEP_TOKENS:
        return SPARE_PLACES * 3 // 4
    return SPARE_PLACES


class CallQueue:
    """The engine's `Client`. Only `fill_from_cache` may be called from other threads."""

    def __init__(self, engine: Engine, width: int, cache_size: int) -> None:
        self.cache = RowCache(cache_size)
        self.epoch = 0  # goes up when the row cache is cleared
        self.rows_served = 0
        self.cache_hits = 0
        self._engine = engine
        self._max_rows = max_rows(width)
        self._pacer = Pacer()
        self._calls: dict[Call, tuple[_Caller, dict[int, _Entry]]] = {}  # entries by index
        self._row_entries: dict[Hashable, _Entry] = {}
        self._callers: deque[_Caller] = deque()  # those with queued entries, next turn first
        self._keyed_callers: dict[Hashable, _Caller] = {}  # those with a key and open calls
        self._running: dict[int, _Entry] = {}  # by read id
        self._in_headroom: set[int] = set()  # of those read ids
        self._rows_running = 0  # outside the headroom
        self._unwanted: dict[int, _Entry] = {}  # to drop; they keep their adapters loaded till then
        self._held: list[Call] | None = None  # the calls that have arrived during a pause
        self._drained: Waiter[None] | None = None
        # Waves that `defer_waves` keeps waiting. Unlike held calls, they come before a pause.
        self._deferred: list[list[Call]] | None = None
        self._weights_epoch = 0  # calls of earlier epochs may hold rows of older weights

    def fill_from_cache(self, call: Call, index: int, key: RowKey) -> bool:
        """Answer a query from the row cache, if it is there. Any thread may call this."""
        row = self.cache.get(key)
        if row is not None:
            call.fill(index, row)
            self.rows_served += 1
            self._count_hit(call)
        return row is not None

    def admit(self, calls: list[Call], made_at: float) -> None:
        """Queue the unanswered queries of some calls, as one wave."""
        if self._held is not None:
            self._held += self._new(calls)
        elif self._deferred is not None:
            self._deferred.append(calls)
        else:
            self._admit(calls, made_at)

    def pause(self, calls: list[Call], drained: Waiter[None]) -> None:
        """Admit these calls and then no more. `drained` is told when all have been answered."""
        self.admit(calls, 0)
        self._held, self._drained = [], drained

    def resume(self) -> None:
        """Continue after a pause, in which the weights may have changed."""
        held, self._held, self._drained = self._held or [], None, None
        self._weights_epoch = self.epoch
        self.admit(list(dict.fromkeys(held)), 0)

    @property
    def has_queued(self) -> bool:
        """Whether an admitted call has a query that the engine has not got."""
        return any(map(_next_wanted, self._callers))

    def defer_waves(self) -> None:
        """Keep new calls waiting until `admit_deferred`, so that the queue runs empty."""
        self._deferred = self._deferred or []

    def admit_deferred(self) -> bool:
        """Returns whether any wave has waited."""
        waves, self._deferred = self._deferred or [], None
        for calls in waves:
            self._admit(calls, 0)
        return bool(waves)

    def stop_sharing_rows(self) -> None:
        """Let no later call share a query with the calls admitted so far."""
        self._row_entries.clear()

    def withdraw(self, call: Call) -> None:
        """Forget a call, and cancel those of its queries that no other call is waiting for."""
        if call not in self._calls:
            return
        caller, entries = self._calls.pop(call)
        caller.open_calls -= 1
        if caller.key is not None and not caller.open_calls:
            del self._keyed_callers[caller.key]
        for index, entry in entries.items():
            entry.places.pop((call, index), None)
            if not entry.places:
                self._row_entries.pop(entry.key, None)
                if entry.read_id is not None:
                    self._unwanted[entry.read_id] = self._take_running(entry.read_id)

    def poll(self) -> float | None:
        if self._unwanted:
            self._engine.drop(list(self._unwanted))
            self._unwanted.clear()
        if self._drained is not None and not self._calls and not self._deferred:
            self._drained.succeed(None)
            self._drained = None
        if not self._callers or not self._engine.accepts_jobs:
            return None
        if not self._running:
            if delay := self._pacer.delay():
                return delay
            self._pacer.step_began()
        jobs, cached = self._split_off_cached(self._take_jobs())
        if jobs:
            self._engine.submit(merge_jobs(jobs))
        if not cached:
            return None
        self.receive(answer_from_rows(cached))
        return 0  # no step may follow, and more entries or a pause may be waiting

    def receive(self, outcomes: Iterable[Outcome]) -> None:
        endings: list[CallEnd] = []
        errors: dict[Call, Exception | None] = {}  # of the calls that end
        callers = set()
        for read_id, answer in outcomes:
            if read_id not in self._running:
                continue
            entry = self._take_running(read_id)
            if entry.key is not None:
                self._row_entries.pop(entry.key, None)
                if entry.key[0] == self.epoch and not isinstance(answer, Exception):
                    self.cache.put(entry.key, answer)
            for call, index in entry.places:
                del self._calls[call][1][index]
                error = answer if isinstance(answer, Exception) else self._fill(call, index, answer)
                if error is not None or not call.missing:
                    errors.setdefault(call, error)
            entry.places.clear()
        for call, error in errors.items():
            callers.add(self._calls[call][0])
            self._end(call, error, endings)
        finished = [caller for caller in callers if not caller.open_calls]
        waves = {caller.wave for caller in finished}
        has_far_callers = any(caller.key is not None for caller in finished)
        self._pacer.step_ended(
            len(waves), sum(caller.calls for caller in finished), has_far_callers
        )
        wake(endings)

    def audit(self) -> None:
        self.poll()
        assert not (self._calls or self._row_entries or self._running or self._rows_running)
        assert not (self._in_headroom or self._keyed_callers)
        assert not any(entry.places for caller in self._callers for entry in caller.queued)

    def _new(self, calls: list[Call]) -> list[Call]:
        return [call for call in calls if not call.ended and call not in self._calls]

    def _admit(self, calls: list[Call], made_at: float) -> None:
        calls = self._new(calls)
        wave = next(self._engine.ids)
        callers: dict[Hashable, _Caller] = defaultdict(
            lambda: _Caller(next(self._engine.ids), wave)
        )
        endings: list[CallEnd] = []
        for call in calls:
            if call.epoch < self._weights_epoch:
                call.restart(self.epoch)
            if (key := call.caller_key) is None:
                caller = callers[_kind(call)]
            else:
                caller = callers[key] = self._keyed_callers.get(key) or callers[key]
                self._keyed_callers[key], caller.key = caller, key
            caller.calls += 1
            caller.open_calls += 1
            self._calls[call] = caller, {}
            try:
                self._enqueue(call)
            except MemoryError as error:
                self._end(call, error, endings)
            if not call.missing:
                self._end(call, None, endings)
        in_turn = set(self._callers) if self._keyed_callers else ()
        self._callers.extend(
            caller for caller in callers.values() if caller.queued and caller not in in_turn
        )
        self._pacer.arrived(len(calls), made_at)
        wake(endings)

    def _enqueue(self, call: Call) -> None:
        caller, entries = self._calls[call]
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
            entries[index] = entry
            entry.places[call, index] = None
            if entry.read_id is None:
                caller.queued.append(entry)  # also if another caller has it, far back in its queue
            else:
                call.unsent -= 1

    def _take_jobs(self) -> list[Job]:
        """Take one entry from each caller in turn while the engine has room. Then use headroom."""
        jobs = []
        blocked = []
        while self._callers:
            caller = self._callers.popleft()
            if (entry := _next_wanted(caller)) is None:
                continue
            if self._has_room(caller, entry):
                jobs.append(self._start(caller))
                self._rows_running += entry.key is not None
                self._callers.append(caller)
            else:
                blocked.append(caller)
        for caller in sorted(blocked, key=lambda caller: len(caller.queued)):
            if len(self._in_headroom) == SPARE_PLACES:
                break
            while len(self._in_headroom) < _headroom(caller):
                jobs.append(self._start(caller))
                self._in_headroom.add(jobs[-1].reads[0].id)
        self._callers.extend(caller for caller in blocked if caller.queued)
        return jobs

    def _split_off_cached(self, jobs: list[Job]) -> tuple[list[Job], list[CachedRead]]:
        """The jobs that need the model, and the reads of the others, which a cached row answers."""
        if not self.cache:
            return jobs, []
        cached: dict[Job, CachedRead] = {}
        for job in jobs:
            read = job.reads[0]
            if type(read.op) in ONE_ROW_OPS and not job.isolated:
                # An older call's row is that of the same weights, since updates wait for calls.
                row = self.cache.get((self.epoch, job.adapter_id, job.tokens))
                if row is not None:
                    cached[job] = CachedRead(read.id, read.op, row)  # type: ignore[arg-type]
        if not cached:
            return jobs, []
        if self._engine.info.device.startswith(ACCELERATORS) and suit_an_accelerator(
            cached.values()
        ):
            return jobs, []
        for read_id, _, _ in cached.values():
            for call, _index in self._running[read_id].places:
                self._count_hit(call)
        return [job for job in jobs if job not in cached], list(cached.values())

    def _count_hit(self, call: Call) -> None:
        self.cache_hits += 1
        call.cache_hits += 1

    def _has_room(self, caller: _Caller, entry: _Entry) -> bool:
        if (window := entry.query.window) and caller.running * len(window) >= _WINDOW_TOKENS:
            return False
        return len(self._running) - len(self._in_headroom) < MAX_QUERIES and (
            entry.key is None or self._rows_running < self._max_rows
        )

    def _start(self, caller: _Caller) -> Job:
        """The job for a caller's next entry, which now counts as running."""
        entry = caller.queued.popleft()
        entry.read_id, entry.caller = next(self._engine.ids), caller
        caller.running += 1
        self._running[entry.read_id] = entry
        for call, _ in entry.places:
            call.unsent -= 1
        return make_job(entry.read_id, entry.query, caller.id, entry.isolated)

    def _take_running(self, read_id: int) -> _Entry:
        entry = self._running.pop(read_id)
        entry.caller.running -= 1
        if read_id in self._in_headroom:
            self._in_headroom.remove(read_id)
        else:
            self._rows_running -= entry.key is not None
        return entry

    def _fill(self, call: Call, index: int, answer: Answer) -> Exception | None:
        try:
            call.fill(index, answer)
        except MemoryError as error:
            return error
        self.rows_served += call.queries[index].op.rows_read(answer)
        return None

    def _end(self, call: Call, error: Exception | None, endings: list[CallEnd]) -> None:
        self.withdraw(call)
        if not call.ended:  # a reset has already failed it otherwise
            call.ended = True
            endings.append((call, error))
