"""One caller's wait for its answers, on an event loop or a blocked thread."""

import asyncio
import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Protocol

from .._batch import Answer
from .._reduce.ops import ROW, per_op
from .engine import AnyBatch, own_copy
from .jobs import span_of

Loop = asyncio.AbstractEventLoop
Store = Callable[[int, Any], object]  # takes a query's index and its answer, on any thread


class Ending(Protocol):
    """What is told, on any thread, that a call has ended. A `Waiter` is one."""

    def succeed(self, result: None) -> None: ...

    def fail(self, error: Exception) -> None: ...


class Call:
    """The batch of one method call. Its answers go into `answers`, or to `store` if that is given.

    A query that reads no row has the empty answer, which is not stored.
    """

    # Under a stride: for each query, the part of its tokens that is the context, if not all.
    windows: Sequence[range | None] = ()
    waiter: asyncio.Future[None] | Ending | None = None
    cache_hits = 0
    caller_key: Hashable = None  # open calls with one key are one caller, whenever they arrive
    ended = False  # answered, failed or abandoned
    made_at = 0  # by the clock of its model's `Freshness`
    has_arrived = False  # on the engine's thread

    def __init__(self, batch: AnyBatch, store: Store | None, epoch: int) -> None:
        self.batch = batch
        self.spans: list[int] = per_op(span_of, batch.ops)
        self.wants_rows = batch.ops.count(ROW) == len(batch.ops)
        self.answers: list[Answer] = [b""] * len(batch.ops)
        self.store: Store = store or self.answers.__setitem__
        self.running: dict[int, int] = {}  # by index: the id under which the engine has the query
        self.restart(epoch)

    @property
    def missing(self) -> int:
        """How many queries lack an answer."""
        return len(self.unsent) + len(self.running)

    def restart(self, epoch: int) -> None:
        """Forget any answers taken from the row cache, because the weights have changed since."""
        self.epoch = epoch  # how often the caches had been cleared when it was made
        self.unsent = list(itertools.compress(itertools.count(), self.spans))  # by index

    def fail(self, error: Exception) -> None:
        wake([(self, error)])


CallEnd = tuple[Call, Exception | None]  # a finished call, and its error if it failed


def wake(endings: Iterable[CallEnd]) -> None:
    """End calls, from any thread. Each loop gets one callback, so its callers return together."""
    by_loop: defaultdict[Loop, list[tuple[asyncio.Future[None], Exception | None]]]
    by_loop = defaultdict(list)
    for call, error in endings:
        waiter = call.waiter
        if isinstance(waiter, asyncio.Future):
            by_loop[waiter.get_loop()].append((waiter, error))
        elif waiter is not None and error is None:
            waiter.succeed(None)
        elif waiter is not None and error is not None:
            waiter.fail(error)
    for loop, futures in by_loop.items():
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(_resolve, futures)


def _resolve(futures: list[tuple[asyncio.Future[None], Exception | None]]) -> None:
    for future, error in futures:
        if future.done():
            continue
        if error is None:
            future.set_result(None)
        else:
            future.set_exception(own_copy(error))
