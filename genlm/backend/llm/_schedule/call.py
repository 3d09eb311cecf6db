"""One caller's wait for its answers, on an event loop or a blocked thread."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Protocol

from .._reduce.ops import Answer
from .engine import own_copy
from .jobs import Query

Loop = asyncio.AbstractEventLoop
Store = Callable[[int, Answer], object]  # takes a query's index and its answer, on any thread


class Ending(Protocol):
    """What is told, on any thread, that a call has ended. A `Waiter` is one."""

    def succeed(self, result: None) -> None: ...

    def fail(self, error: Exception) -> None: ...


class Call:
    """The queries of one method call. Their answers go into `results`, or to `store` if given."""

    def __init__(self, queries: Sequence[Query[object]], store: Store | None, epoch: int) -> None:
        self.queries = queries
        self.store = store
        self.results: list[Any] = [None] * len(queries)
        self.epoch = epoch  # how often the caches had been cleared when it was made
        self.missing = set(range(len(queries)))
        self.unsent = len(queries)  # how many of the missing ones the engine has not got yet
        self.waiter: asyncio.Future[None] | Ending | None = None
        self.cache_hits = 0
        self.isolated = False
        self.caller_key: Hashable = (
            None  # open calls with one key share a caller, whatever their waves
        )
        self.ended = False  # answered, failed or abandoned
        self.made_at = 0  # by the clock of its model's `Freshness`
        self.has_arrived = False  # on the engine's thread

    def fill(self, index: int, answer: Answer) -> None:
        if self.store is None:
            self.results[index] = self.queries[index].op.decode(answer)
        else:
            self.store(index, answer)
        self.missing.remove(index)

    def restart(self, epoch: int) -> None:
        """Forget the answers taken from the row cache, because the weights have changed since."""
        self.epoch = epoch
        self.missing = {index for index, query in enumerate(self.queries) if query.op.span}
        self.unsent = len(self.missing)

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
