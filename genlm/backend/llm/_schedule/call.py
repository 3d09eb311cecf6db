"""A call's wait for its answers, on an event loop or a blocked thread."""

import asyncio
import contextlib
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import compress, repeat
from typing import Any, Protocol

from .._batch import Answer
from .._reduce.ops import Row, per_op
from .engine import AnyBatch, Waiter, own_copy
from .jobs import span_of

Loop = asyncio.AbstractEventLoop
Store = Callable[[int, Any], object]  # takes a query's index and its answer, on any thread


class LoopWaiter(Protocol):
    """Is told, on its event loop, that a call has ended. An `asyncio.Future` is one."""

    def get_loop(self) -> Loop: ...

    def done(self) -> bool: ...

    def set_result(self, result: None, /) -> None: ...

    def set_exception(self, error: Exception, /) -> None: ...


class Call:
    """Tracks one method call's batch. Answers go into `answers`, or to `store` if that is given.

    A query that reads no row has the empty answer, which is not stored.
    """

    # Under a stride: for each query, the part of its tokens that is the context, if not all.
    windows: Sequence[range | None] = ()
    waiter: LoopWaiter | Waiter[None] | None = None
    cache_hits = 0
    caller_key: Hashable = None  # open calls with one key are one caller, whenever they arrive
    ended = False  # answered, failed or abandoned
    made_at = 0  # by the clock of its model's `Freshness`
    has_arrived = False  # whether the engine's thread has seen it
    caller: "Caller | None" = None  # while the queue has it

    def __init__(self, batch: AnyBatch, store: Store | None, epoch: int) -> None:
        self.batch, ops = batch, batch.ops
        is_uniform = len(ops) == 1 or (ops and ops.count(ops[0]) == len(ops))
        self.wants_rows = bool(is_uniform) and type(ops[0]) is Row
        # How many rows each query reads, or 0 if only its own op and answer can tell.
        self.span = ops[0].span if is_uniform and not ops[0].generates else 0
        self.answers: list[Answer] = [b""] * len(ops)
        self.store: Store = store or self.answers.__setitem__
        self.sent: list[int] = []  # the ids under which the engine has had its queries
        self.restart(epoch)

    def restart(self, epoch: int) -> None:
        """Forget any answers taken from the row cache, because the weights have changed since."""
        self.epoch = epoch  # how often the caches had been cleared
        ops = self.batch.ops
        indices: Iterable[int] = range(len(ops))
        self.unsent = list(indices if self.span else compress(indices, per_op(span_of, ops)))
        self.missing = len(self.unsent)  # how many queries lack an answer

    def fail(self, error: Exception) -> None:
        wake([(self, error)])


Place = tuple[Call, int]  # a call, and the index of one of its queries
CallEnd = tuple[Call, Exception | None]  # a finished call, and its error if it failed


class Caller:
    """Calls of one kind that have arrived together, and share their turns at the engine."""

    def __init__(self, caller_id: int, arrival: int) -> None:
        self.id, self.arrival = caller_id, arrival
        self.key: Hashable = None
        self.calls = self.open_calls = 0
        self.queued: deque[Call] = deque()
        self.unsent = 0  # queries
        self.sent: set[int] = set()  # the ids of its queries in the engine, and of some earlier

    def first_call(self) -> Call:
        """Return the first call that has unsent queries. There must be one."""
        while not self.queued[0].unsent:
            self.queued.popleft()
        return self.queued[0]

    def take(self, most: int) -> list[Place]:
        """Remove and return up to `most` unsent queries, as far as they can form one batch."""
        first = self.first_call()
        places: list[Place] = []
        wants_rows, adapter, isolated = first.wants_rows, first.batch.adapter, first.batch.isolated
        for call in self.queued:
            if call is not first and (
                call.wants_rows != wants_rows
                or call.batch.adapter is not adapter
                or call.batch.isolated != isolated
                or call.windows
                or first.windows
            ):
                break
            count = most - len(places)
            places += zip(repeat(call), call.unsent[:count])
            del call.unsent[:count]
            if len(places) == most:
                break
        self.unsent -= len(places)
        return places


def wake(endings: Iterable[CallEnd]) -> None:
    """End calls, from any thread. Each loop gets one callback, so its callers return together."""
    by_loop: defaultdict[Loop, list[tuple[LoopWaiter, Exception | None]]] = defaultdict(list)
    for call, error in endings:
        if (waiter := call.waiter) is None:
            continue
        if not isinstance(waiter, Waiter):
            by_loop[waiter.get_loop()].append((waiter, error))
        elif error is None:
            waiter.succeed(None)
        else:
            waiter.fail(error)
    for loop, waiters in by_loop.items():
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(_resolve, waiters)


def _resolve(waiters: list[tuple[LoopWaiter, Exception | None]]) -> None:
    for waiter, error in waiters:
        if waiter.done():
            continue
        if error is None:
            waiter.set_result(None)
        else:
            waiter.set_exception(own_copy(error))
