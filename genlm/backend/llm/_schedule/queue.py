"""The queue in which calls wait for the engine. It also hands the engine's answers back to them.

It joins calls into batches, asks once for equal rows, holds queries back while the engine is full,
and drops those that nobody wants any more. Calls of one kind that arrive together, such as those of
one `asyncio.gather`, count as one *caller*. Callers take turns, here and in the engine. All of this
runs on the engine's thread.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable

from .._batch import Adapter, Answer, Answers, Batch, Floats
from .._reduce.ops import Generate, floats
from .._reduce.transfer import ACCELERATORS
from .._tokens import Tokens
from .backlog import USUAL_STEP_TOKENS
from .cached_answers import ONE_ROW_OPS, answer_from_rows, suit_an_accelerator
from .call import Call, CallEnd, wake
from .engine import MAX_QUERIES, SPARE_PLACES, AnyBatch, Engine, Waiter, max_rows
from .jobs import FEW_STEPS
from .pacing import Pacer
from .row_cache import RowCache

RowKey = tuple[int, int, Tokens]  # a cache epoch, an adapter id and a context
Place = tuple[Call, int]  # a call, and the index of one of its queries

# The most tokens of a caller's strided windows in the engine, which holds a copy of each.
_WINDOW_TOKENS = 1 << 18


class _Caller:
    """Some calls that share their turns."""

    def __init__(self, caller_id: int, arrival: int) -> None:
        self.id, self.arrival = caller_id, arrival
        self.key: Hashable = None
        self.calls = self.open_calls = 0
        self.queued: deque[Call] = deque()
        self.unsent = 0  # queries
        self.sent: set[int] = set()  # the ids of its queries in the engine, and of some earlier

    def first_call(self) -> Call:
        """The first that has unsent queries. There must be one."""
        while not self.queued[0].unsent:
            self.queued.popleft()
        return self.queued[0]

    def take(self, most: int) -> list[Place]:
        """Take its next queries, as far as they can be one batch. Windows come a call at a time."""
        first = self.first_call()
        places: list[Place] = []
        kind = first.wants_rows, first.batch.adapter, first.batch.isolated
        for call in self.queued:
            is_alike = (call.wants_rows, call.batch.adapter, call.batch.isolated) == kind
            if call is not first and (not is_alike or call.windows or first.windows):
                break
            places += zip(itertools.repeat(call), call.unsent[:most])
            count, most = most, most - len(call.unsent)
            del call.unsent[:count]
            if most <= 0:
                break
        self.unsent -= len(places)
        return places


def _row_keys(epoch: int, batch: AnyBatch, indices: Iterable[int]) -> list[RowKey]:
    adapter_id, contexts = batch.adapter_id, batch.contexts
    return [(epoch, adapter_id, contexts[index]) for index in indices]


def _kind(call: Call) -> tuple[bool, bool, bool]:
    """What sets a call apart from those that arrive with it: being large, or a generation."""
    steps = call.batch.ops[0].steps
    return len(call.batch.ops) > SPARE_PLACES, steps > 1, steps > FEW_STEPS


class CallQueue:
    """The engine's `Client`. Only `fill_from_cache` may be called from other threads."""

    def __init__(self, engine: Engine, width: int, cache_size: int) -> None:
        self.cache = RowCache(cache_size)
        self.epoch = 0  # goes up when the row cache is cleared
        self.rows_served = 0
        self.cache_hits = 0
        self._engine, self._width = engine, width
        self._max_rows = max_rows(width)
        self._pacer = Pacer()
        self._calls: dict[Call, _Caller] = {}
        self._callers: deque[_Caller] = deque()  # those with unsent queries, next turn first
        self._keyed_callers: dict[Hashable, _Caller] = {}  # those with a key and open calls
        # Of the queries that the engine has, by id:
        self._running: dict[int, dict[Place, None]] = {}  # where each answer goes
        self._row_keys: dict[int, RowKey] = {}  # of those for whole rows
        self._spare: set[int] = set()  # those in the spare places
        self._row_ids: dict[RowKey, int] = {}  # the rows that further queries may share
        self._unwanted: dict[int, Adapter | None] = {}  # to drop; adapters stay loaded till then
        # While `poll` runs: the batches for the engine, and the calls that it has ended.
        self._taken: dict[Hashable, AnyBatch] = {}
        self._ending: dict[Call, Exception | None] = {}
        self._held: list[Call] | None = None  # the calls that have arrived during a pause
        self._drained: Waiter[None] | None = None
        # What `defer` keeps waiting, by arrival. Unlike held calls, these come before a pause.
        self._deferred: list[list[Call]] | None = None
        self._weights_epoch = 0  # calls of earlier epochs may hold rows of older weights

    def fill_from_cache(self, call: Call, indices: list[int]) -> list[int]:
        """Answer queries from the row cache, and return the others. Any thread may call this."""
        if not (call.wants_rows and self.cache):
            return indices
        others = []
        rows = self.cache.get(_row_keys(call.epoch, call.batch, indices))
        for index, row in zip(indices, rows, strict=True):
            if row is None:
                others.append(index)
            else:
                call.store(index, row)
        if hits := len(indices) - len(others):
            self._count_hits(call, hits)
        return others

    def admit(self, calls: list[Call], made_at: float) -> None:
        """Queue the unanswered queries of calls that have arrived together."""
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
        return any(caller.unsent for caller in self._callers)

    def defer(self) -> None:
        """Keep new calls waiting until `admit_deferred`, so that the queue runs empty."""
        self._deferred = self._deferred or []

    def admit_deferred(self) -> bool:
        """Returns whether any call has waited."""
        arrivals, self._deferred = self._deferred or [], None
        for calls in arrivals:
            self._admit(calls, 0)
        return bool(arrivals)

    def stop_sharing_rows(self) -> None:
        """Let no later query share a row with those that the engine has got so far."""
        self._row_ids.clear()

    def withdraw(self, call: Call) -> None:
        """Forget a call, and cancel those of its queries that no other call is waiting for."""
        if (caller := self._calls.pop(call, None)) is None:
            return
        caller.open_calls -= 1
        caller.unsent -= len(call.unsent)
        if caller.key is not None and not caller.open_calls:
            del self._keyed_callers[caller.key]
        for index, query_id in call.running.items():
            places = self._running[query_id]
            del places[call, index]
            if not places:
                del self._running[query_id]
                self._forget_rows([query_id])
                self._spare.discard(query_id)
                self._unwanted[query_id] = call.batch.adapter
        call.unsent, call.running = [], {}

    def poll(self) -> float | None:
        if self._unwanted:
            self._engine.drop(list(self._unwanted))
            self._unwanted.clear()
        if self._drained is not None and not self._calls and not self._deferred:
            self._drained.succeed(None)
            self._drained = None
        if not self._callers or not self._engine.accepts_batches:
            return None
        if not self._running:
            if delay := self._pacer.delay():
                return delay
            self._pacer.step_began()
        self._take_turns()
        taken, self._taken = list(self._taken.values()), {}
        ending, self._ending = self._ending, {}
        batches, cached = self._split_off_cached(taken)
        if batches:
            self._engine.submit(batches)
        wake(self._end(ending))
        if cached:
            answers: Answers[Answer] = Answers()
            for batch, rows in cached:
                answers.extend(answer_from_rows(batch, rows))
            self.receive(answers)
        return 0 if cached or ending else None  # no step may follow, and a pause may be waiting

    def receive(self, answers: Answers[Answer]) -> None:
        ending: dict[Call, Exception | None] = {}
        running, served = self._running, 0
        values = self._keep_rows(answers) if self._row_keys else answers.values
        for query_id, answer in zip(answers.ids, values, strict=True):
            for call, index in running.pop(query_id, ()):
                del call.running[index]
                try:
                    call.store(index, answer)
                except MemoryError as error:
                    ending[call] = error
                op = call.batch.ops[index]
                served += op.rows_read(answer) if type(op) is Generate else call.spans[index]
                if not (call.running or call.unsent):
                    ending.setdefault(call, None)
        for query_id, failure in answers.errors.items():
            for call, index in running.pop(query_id, ()):
                del call.running[index]
                ending[call] = ending.get(call) or failure
        self.rows_served += served
        self._spare = set(filter(running.__contains__, self._spare))
        callers = {self._calls[call] for call in ending}
        ends = self._end(ending)
        finished = [caller for caller in callers if not caller.open_calls]
        self._pacer.step_ended(
            len({caller.arrival for caller in finished}),
            sum(caller.calls for caller in finished),
            any(caller.key is not None for caller in finished),
        )
        wake(ends)

    def audit(self) -> None:
        self.poll()
        assert not (self._calls or self._running or self._row_keys or self._row_ids)
        assert not (self._spare or self._keyed_callers or self.has_queued)

    def _count_hits(self, call: Call, rows: int) -> None:
        self.rows_served += rows
        self.cache_hits += rows
        call.cache_hits += rows

    def _new(self, calls: list[Call]) -> list[Call]:
        return [call for call in calls if not call.ended and call not in self._calls]

    def _admit(self, calls: list[Call], made_at: float) -> None:
        calls = self._new(calls)
        ids = self._engine.ids
        arrival = next(ids)
        callers: dict[Hashable, _Caller] = defaultdict(lambda: _Caller(next(ids), arrival))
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
            caller.unsent += len(call.unsent)
            caller.queued.append(call)
            self._calls[call] = caller
        in_turn = set(self._callers) if self._keyed_callers else ()
        self._callers.extend(caller for caller in callers.values() if caller not in in_turn)
        self._pacer.arrived(len(calls), made_at)

    def _take_turns(self) -> None:
        """Share the engine's room equally among the callers. Then give out the spare places."""
        blocked: list[_Caller] = []
        while self._callers:
            share = max(1, self._room(wants_rows=True) // len(self._callers))
            for _ in range(len(self._callers)):
                caller = self._callers.popleft()
                left = share if self._callers else caller.unsent
                while left and caller.unsent:
                    room = self._room(caller.first_call().wants_rows)
                    if not (count := self._fitting(caller, min(left, room))):
                        break
                    places = caller.take(count)
                    self._start(caller, places)
                    left -= len(places)
                if caller.unsent:
                    (blocked if left else self._callers).append(caller)
                else:
                    caller.queued.clear()
        for caller in sorted(blocked, key=lambda caller: caller.unsent):
            while len(self._spare) < SPARE_PLACES and len(self._spare) < self._spare_for(caller):
                self._spare.update(self._start(caller, caller.take(1)))
        self._callers.extend(caller for caller in blocked if caller.unsent)

    def _room(self, wants_rows: bool) -> int:
        """For how many more queries the engine has room, besides the spare places."""
        room = MAX_QUERIES - len(self._running) + len(self._spare)
        if not wants_rows:
            return room
        rows = len(self._row_keys) - len(self._spare & self._row_keys.keys() if self._spare else ())
        return min(room, self._max_rows - rows)

    def _fitting(self, caller: _Caller, count: int) -> int:
        """How many of a caller's next `count` queries stay within its limit on windows."""
        if (call := caller.first_call()).windows:
            running = self._count_running(caller)
            for taken, index in enumerate(call.unsent[:count]):
                if (running + taken) * len(call.windows[index] or ()) >= _WINDOW_TOKENS:
                    return taken
        return count

    def _spare_for(self, caller: _Caller) -> int:
        """How many of the spare places a caller's next query may fill. Slower ones get fewer."""
        if not caller.unsent:
            return 0
        call = caller.first_call()
        index = call.unsent[0]
        steps, length = call.batch.ops[index].steps, call.batch.contexts[index].length
        if steps > FEW_STEPS or self._count_running(caller) >= SPARE_PLACES:
            return 0
        if steps > 1:
            return SPARE_PLACES // 4
        if caller.unsent > SPARE_PLACES or length > USUAL_STEP_TOKENS:
            return SPARE_PLACES * 3 // 4
        return SPARE_PLACES

    def _count_running(self, caller: _Caller) -> int:
        caller.sent = set(filter(self._running.__contains__, caller.sent))
        return len(caller.sent)

    def _start(self, caller: _Caller, places: list[Place]) -> list[int]:
        """Add queries to the caller's batch for the engine, and return their ids.

        A query for a whole row is left out if that row is cached, or is being computed.
        """
        first = places[0][0]
        if first.wants_rows:
            places, ids = self._start_rows(places)
        else:
            ids = list(itertools.islice(self._engine.ids, len(places)))
            for query_id, place in zip(ids, places, strict=True):
                self._running[query_id] = {place: None}
                place[0].running[place[1]] = query_id
        if not ids:
            return ids
        contexts = [call.batch.contexts[index] for call, index in places]
        for at, (call, index) in enumerate(places if first.windows else ()):
            if window := call.windows[index]:
                contexts[at] = Tokens.of(contexts[at].slice(window.start, window.stop))
        adapter, isolated = first.batch.adapter, first.batch.isolated
        empty: AnyBatch = Batch([], [], [], [], adapter, isolated, [], caller.id)
        batch = self._taken.setdefault((caller.id, adapter, isolated), empty)
        batch.ids += ids
        batch.contexts += contexts
        batch.ops += [call.batch.ops[index] for call, index in places]
        batch.masks += [call.batch.masks[index] for call, index in places]
        batch.seeds += [call.batch.seeds[index] for call, index in places]
        caller.sent.update(ids)
        if len(caller.sent) > 2 * MAX_QUERIES:
            self._count_running(caller)
        return ids

    def _start_rows(self, places: list[Place]) -> tuple[list[Place], list[int]]:
        """Returns the places of the rows that the engine has to compute, and their ids."""
        adapter_id = places[0][0].batch.adapter_id
        keys = [(call.epoch, adapter_id, call.batch.contexts[index]) for call, index in places]
        new, ids, served = [], [], set()
        for place, key, row in zip(places, keys, self.cache.get(keys), strict=True):
            call, index = place
            if row is not None:
                served.add(call)
                try:
                    call.store(index, row)
                    self._count_hits(call, 1)
                except MemoryError as error:
                    self._ending[call] = error
                continue
            if (query_id := self._row_ids.get(key)) is None:
                self._row_ids[key] = query_id = next(self._engine.ids)
                self._row_keys[query_id], self._running[query_id] = key, {}
                new.append(place)
                ids.append(query_id)
            self._running[query_id][place] = None
            call.running[index] = query_id
        for call in served:
            if not call.missing:
                self._ending.setdefault(call, None)
        return new, ids

    def _keep_rows(self, answers: Answers[Answer]) -> list[Answer]:
        """Cache the whole rows among some answers. Returns all values, with the rows as arrays."""
        values, rows = answers.values.copy(), []
        for index, key in enumerate(map(self._row_keys.get, answers.ids)):
            if key is not None:
                if isinstance(row := values[index], bytes | memoryview):
                    values[index] = row = floats(row)
                if key[0] == self.epoch:
                    rows.append((key, row))
        self.cache.put(rows)
        self._forget_rows([*answers.ids, *answers.errors])
        return values

    def _forget_rows(self, ids: Iterable[int]) -> None:
        for query_id in ids:
            key = self._row_keys.pop(query_id, None)
            if key is not None and self._row_ids.get(key) == query_id:
                del self._row_ids[key]

    def _split_off_cached(
        self, batches: list[AnyBatch]
    ) -> tuple[list[AnyBatch], list[tuple[AnyBatch, list[Floats]]]]:
        """The queries that need the model, and the others, with the cached row for each."""
        if not self.cache:
            return batches, []
        needed, cached = [], []
        for batch in batches:
            ops = () if batch.isolated else batch.ops
            indices = [index for index, op in enumerate(ops) if type(op) in ONE_ROW_OPS]
            # An older call's row is that of the same weights, since updates wait for calls.
            rows = self.cache.get(_row_keys(self.epoch, batch, indices))
            found = {i: row for i, row in zip(indices, rows, strict=True) if row is not None}
            if found:
                cached.append((batch.take(list(found)), list(found.values())))
                batch = batch.take([i for i in range(len(ops)) if i not in found])
            if batch.ids:
                needed.append(batch)
        if self._engine.info.device.startswith(ACCELERATORS) and suit_an_accelerator(
            [op for batch, _ in cached for op in batch.ops], self._width
        ):
            return batches, []
        for batch, _ in cached:
            self.cache_hits += len(batch.ids)
            for query_id in batch.ids:
                for call, _index in self._running[query_id]:
                    call.cache_hits += 1
        return needed, cached

    def _end(self, ending: dict[Call, Exception | None]) -> list[CallEnd]:
        """Withdraw calls, and return those to wake. A reset may have failed some already."""
        ends = [(call, error) for call, error in ending.items() if not call.ended]
        for call in ending:
            self.withdraw(call)
            call.ended = True
        return ends
