"""The queue in which calls wait for the engine. It also hands the engine's answers back to them.

It joins calls into batches, asks once for equal rows, holds queries back while the engine is full,
and drops those that nobody wants any more. Calls of one kind that arrive together, such as those of
one `asyncio.gather`, count as one *caller*. Callers take turns, here and in the engine. All of this
runs on the engine's thread.
"""

import itertools
from collections import deque
from collections.abc import Hashable, Iterable

import numpy as np

from .._batch import Answer, Answers, Batch, Floats
from .._reduce.ops import floats
from .._reduce.transfer import ACCELERATORS
from .._tokens import Tokens
from .backlog import USUAL_STEP_TOKENS
from .cached_answers import answer_from_rows, split_off_cached
from .call import Call, CallEnd, Caller, Place, wake
from .engine import MAX_QUERIES, SPARE_PLACES, AnyBatch, Engine, Waiter, max_rows
from .jobs import FEW_STEPS
from .pacing import Pacer
from .row_cache import RowCache, RowKey

# The most tokens of a caller's strided windows in the engine, which holds a copy of each.
_WINDOW_TOKENS = 1 << 18


class CallQueue:
    """Feeds queries to the engine as its `Client`. Other threads may only `fill_from_cache`."""

    def __init__(self, engine: Engine, width: int, cache_size: int) -> None:
        self.cache = RowCache(cache_size)
        self.epoch = 0  # goes up when the row cache is cleared
        self.rows_served = 0
        self.cache_hits = 0
        # Set while answers that were ready together come in parts. An answered call then waits for
        # its caller's others, or for the last part. Woken apart, they would take separate steps.
        self.expects_more = False
        self._engine = engine
        self._max_rows = max_rows(width)
        self._pacer = Pacer()
        self._open_calls = 0
        self._callers: deque[Caller] = deque()  # those with unsent queries, next turn first
        self._keyed_callers: dict[Hashable, Caller] = {}  # those with a key and open calls
        # Of the queries that the engine has, by id:
        self._running: dict[int, list[Place]] = {}  # where each answer goes
        self._row_keys: dict[int, RowKey] = {}  # of those for whole rows
        self._spare: set[int] = set()  # those let in beyond the limits; see `SPARE_PLACES`
        self._row_ids: dict[RowKey, int] = {}  # the rows that further queries may share
        self._unwanted: dict[int, AnyBatch] = {}  # to drop; adapters and inputs stay till then
        # While `poll` runs: the batches for the engine, and the calls that it has ended.
        self._taken: dict[Hashable, AnyBatch] = {}
        self._ending: dict[Call, Exception | None] = {}
        self._held: list[Call] | None = None  # the calls that have arrived during a pause
        self._drained: Waiter[None] | None = None
        # The groups of calls that `defer` keeps waiting. A pause waits for these to be answered.
        self._deferred: list[list[Call]] | None = None
        self._unwoken: dict[Caller | None, list[CallEnd]] = {}  # ended while `expects_more` was set
        self._weights_epoch = 0  # calls of earlier epochs may hold rows of older weights

    def fill_from_cache(self, call: Call) -> None:
        """Give a call that is not queued yet its cached rows. Any thread may call this."""
        if call.wants_rows and self.cache:
            epoch, adapter_id, contexts = call.epoch, call.batch.adapter_id, call.batch.contexts
            if rows := self.cache.get([(epoch, adapter_id, contexts[i]) for i in call.unsent]):
                for at, row in rows.items():
                    self._give_cached(call, call.unsent[at], row)
                call.unsent = [index for at, index in enumerate(call.unsent) if at not in rows]

    def admit(self, calls: list[Call], made_at: float) -> None:
        """Queue the unanswered queries of calls that have arrived together."""
        if self._held is not None:
            self._held += calls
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
        self.admit(held, 0)

    @property
    def has_queued(self) -> bool:
        """Whether an admitted call has a query that the engine has not got."""
        return any(caller.unsent for caller in self._callers)

    def defer(self) -> None:
        """Keep new calls waiting until `admit_deferred`, so that the queue runs empty."""
        self._deferred = self._deferred or []

    def admit_deferred(self) -> bool:
        """Queue the calls that `defer` has kept waiting, and return whether there were any."""
        arrivals, self._deferred = self._deferred or [], None
        for calls in arrivals:
            self._admit(calls, 0)
        return bool(arrivals)

    def wake_answered(self) -> None:
        """Note that the last part of some answers has come, and wake the calls that awaited it."""
        unwoken, self._unwoken, self.expects_more = self._unwoken, {}, False
        wake(itertools.chain(*unwoken.values()))

    def stop_sharing_rows(self) -> None:
        """Let no later query share a row with those that the engine has got so far."""
        self._row_ids.clear()

    def withdraw(self, call: Call) -> None:
        """Forget a call, and cancel those of its queries that no other call is waiting for."""
        if (caller := call.caller) is None:
            return
        call.caller = None
        self._open_calls -= 1
        caller.open_calls -= 1
        if caller.key is not None and not caller.open_calls:
            del self._keyed_callers[caller.key]
        if not call.missing:
            return
        caller.unsent -= len(call.unsent)
        call.unsent = []
        for query_id in call.sent:
            if (places := self._running.get(query_id)) is None:
                continue
            # Trim withdrawn calls from the end only. That is enough to tell if any call is left.
            while places and places[-1][0].caller is None:
                places.pop()
            if not places:
                del self._running[query_id]
                self._forget_rows([query_id])
                self._spare.discard(query_id)
                self._unwanted[query_id] = call.batch

    def poll(self) -> float | None:
        if self._unwanted:
            self._engine.drop(list(self._unwanted))
            self._unwanted.clear()
        if self._drained is not None and not self._open_calls and not self._deferred:
            self._drained.succeed(None)
            self._drained = None
        if not self._callers or not self._engine.accepts_batches:
            return None
        if not self._running:
            if delay := self._pacer.delay():
                return delay
            self._pacer.step_began()
        self._take_turns()
        batches, self._taken = list(self._taken.values()), {}
        ending, self._ending = self._ending, {}
        cached: list[tuple[AnyBatch, list[Floats]]] = []
        if self.cache:
            has_accelerator = self._engine.info.device.startswith(ACCELERATORS)
            batches, cached = split_off_cached(batches, self.cache, self.epoch, has_accelerator)
        if batches:
            self._engine.submit(batches)
        wake(self._end(ending))
        if cached:
            answers: Answers[Answer] = Answers()
            for batch, rows in cached:
                answers.extend(answer_from_rows(batch, rows))
                self.cache_hits += len(rows)
                for query_id in batch.ids:
                    for call, _ in self._running.get(query_id, ()):
                        call.cache_hits += 1
            self.receive(answers)
        return 0 if cached or ending else None  # no step may follow, and a pause may be waiting

    def receive(self, answers: Answers[Answer]) -> None:
        ending: dict[Call, Exception | None] = {}
        running, served = self._running, 0
        values = self._keep_rows(answers) if self._row_keys else answers.values
        for query_id, answer in zip(answers.ids, values, strict=True):
            for call, index in running.pop(query_id, ()):
                if call.caller is None:
                    continue  # it has been withdrawn from a row that others want
                try:
                    call.store(index, answer)
                except MemoryError as error:
                    ending[call] = error
                served += call.span or call.batch.ops[index].rows_read(answer)
                call.missing -= 1
                if not call.missing:
                    ending.setdefault(call, None)
        for query_id, failure in answers.errors.items():
            for call, _ in running.pop(query_id, ()):
                ending[call] = ending.get(call) or failure
        self.rows_served += served
        self._spare = set(filter(running.__contains__, self._spare))
        callers = {call: call.caller for call in ending}
        ends = self._end(ending)
        finished = [caller for caller in set(callers.values()) if caller and not caller.open_calls]
        self._pacer.step_ended(
            len({caller.arrival for caller in finished}),
            sum(caller.calls for caller in finished),
            any(caller.key is not None for caller in finished),
        )
        if self.expects_more:
            for end in ends:
                self._unwoken.setdefault(callers[end[0]], []).append(end)
            ends = [end for caller in finished for end in self._unwoken.pop(caller, ())]
        wake(ends)

    def audit(self) -> None:
        self.poll()
        assert not (self._open_calls or self._running or self._row_keys or self._row_ids)
        assert not (self._spare or self._keyed_callers or self.has_queued)

    def _give_cached(self, call: Call, index: int, row: Floats) -> None:
        call.store(index, row)
        call.missing -= 1
        call.cache_hits += 1
        self.cache_hits += 1
        self.rows_served += 1

    def _admit(self, calls: list[Call], made_at: float) -> None:
        """Group the calls into callers, and give each new caller a turn."""
        ids, count = self._engine.ids, 0
        arrival = next(ids)
        callers: dict[Hashable, Caller] = {}
        for call in calls:
            if call.ended or call.caller is not None:
                continue
            if call.batch.inputs and _fail_if_outdated(call):
                continue
            if call.epoch < self._weights_epoch:
                call.restart(self.epoch)
            if (key := call.caller_key) is None:  # large batches and generations are kept apart
                steps = call.batch.ops[0].steps
                key = len(call.batch.ops) > SPARE_PLACES, steps > 1, steps > FEW_STEPS
            if (caller := callers.get(key)) is None:
                caller = callers[key] = self._keyed_callers.get(key) or Caller(next(ids), arrival)
                if call.caller_key is not None:
                    self._keyed_callers[key], caller.key = caller, key
            caller.calls += 1
            caller.open_calls += 1
            caller.unsent += len(call.unsent)
            caller.queued.append(call)
            call.caller = caller
            count += 1
        self._open_calls += count
        in_turn = set(self._callers) if self._keyed_callers else ()
        self._callers.extend(caller for caller in callers.values() if caller not in in_turn)
        self._pacer.arrived(count, made_at)

    def _take_turns(self) -> None:
        """Share the engine's room equally among the callers. Then give out the spare places."""
        blocked: list[Caller] = []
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

    def _fitting(self, caller: Caller, count: int) -> int:
        """How many of a caller's next `count` queries stay within its limit on windows."""
        if (call := caller.first_call()).windows:
            running = self._count_running(caller)
            for taken, index in enumerate(call.unsent[:count]):
                if (running + taken) * len(call.windows[index] or ()) >= _WINDOW_TOKENS:
                    return taken
        return count

    def _spare_for(self, caller: Caller) -> int:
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

    def _count_running(self, caller: Caller) -> int:
        caller.sent = set(filter(self._running.__contains__, caller.sent))
        return len(caller.sent)

    def _start(self, caller: Caller, places: list[Place]) -> list[int]:
        """Add queries to the caller's batch for the engine, and return their ids.

        A query for a whole row is left out if that row is cached, or is being computed.
        """
        first = places[0][0]
        if first.wants_rows:
            places, ids = self._start_rows(places)
        else:
            ids = list(itertools.islice(self._engine.ids, len(places)))
            for query_id, place in zip(ids, places, strict=True):
                self._running[query_id] = [place]
                place[0].sent.append(query_id)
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
        """Return the places and new ids of rows that are neither cached nor being computed."""
        adapter_id = places[0][0].batch.adapter_id
        keys = [(call.epoch, adapter_id, call.batch.contexts[index]) for call, index in places]
        cached, new, ids = self.cache.get(keys), [], []
        for at, row in cached.items():
            call, index = places[at]
            try:
                self._give_cached(call, index, row)
            except MemoryError as error:
                self._ending[call] = error
            if not call.missing:
                self._ending.setdefault(call, None)
        for at, place in enumerate(places):
            if at in cached:
                continue
            query_id = self._row_ids.setdefault(keys[at], new_id := next(self._engine.ids))
            if query_id == new_id:
                self._row_keys[query_id], self._running[query_id] = keys[at], [place]
                new.append(place)
                ids.append(query_id)
            else:
                self._running[query_id].append(place)
            place[0].sent.append(query_id)
        return new, ids

    def _keep_rows(self, answers: Answers[Answer]) -> list[Answer]:
        """Cache the whole rows among some answers. Returns all values, with the rows as arrays."""
        values, rows = answers.values.copy(), []
        for index, key in enumerate(map(self._row_keys.get, answers.ids)):
            if key is not None:
                if type(row := values[index]) is not np.ndarray:
                    values[index] = row = floats(row)
                if key[0] == self.epoch:
                    rows.append((key, row))
        self.cache.put(rows)
        self._forget_rows([*answers.ids, *answers.errors])
        return values

    def _forget_rows(self, ids: Iterable[int]) -> None:
        for query_id in ids:
            key = self._row_keys.pop(query_id, None)
            if key is not None and (newer := self._row_ids.pop(key, query_id)) != query_id:
                self._row_ids[key] = newer

    def _end(self, ending: dict[Call, Exception | None]) -> list[CallEnd]:
        """Withdraw calls, and return those to wake. A reset may have failed some already."""
        ends = [end for end in ending.items() if not end[0].ended]
        for call in ending:
            self.withdraw(call)
            call.ended = True
        return ends


def _fail_if_outdated(call: Call) -> bool:
    """Fail a call whose images were encoded with other weights than it would be answered with."""
    for hold in call.batch.inputs:
        if reason := hold.entry.why_outdated:
            call.ended = True
            call.fail(ValueError(reason))
            return True
    return False
