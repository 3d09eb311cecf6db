"""Collects calls from any loop or thread, and passes them to the engine's thread together."""

import asyncio
import contextlib
import functools
import itertools
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import NoReturn, TypeVar

from tqdm.auto import tqdm

from .._batch import Batch
from .._reduce.ops import Op
from .._schedule.call import Call, Loop, Store, wake
from .._schedule.engine import AnyBatch, Engine, Waiter
from .._schedule.queue import CallQueue
from ..errors import BackendError, KVCacheWarning, QueryResetError
from .blocking import blocking, is_blocking
from .freshness import Freshness

T = TypeVar("T")

# An event loop's calls are sent together once their number has been the same for this many
# iterations of the loop. Tasks that wake together arrive a few iterations apart if some await more.
_QUIET_ROUNDS = 3
_MAX_ROUNDS = 32
_BAR_SECONDS = 0.1


class Batcher:
    """Answers queries from the row cache, and posts the rest to its `CallQueue`.

    It runs on the callers' threads, and takes no lock.
    """

    def __init__(self, engine: Engine, width: int, cache_size: int) -> None:
        self.refusal: str | None = None  # if set, why new calls must fail
        self._engine = engine
        self._queue = engine.client = CallQueue(engine, width, cache_size)
        self._has_warned = False
        self._epochs = itertools.count(1)
        # The calls that each loop has yet to send. A stalled loop thus holds up no other.
        self._staged: dict[Loop, list[Call]] = {}
        self.freshness = Freshness(self.outdate_rows)
        engine.post(self.freshness.claim_thread)

    @property
    def rows_served(self) -> int:
        return self._queue.rows_served

    @property
    def cache_hits(self) -> int:
        return self._queue.cache_hits

    async def ask(
        self,
        batch: Batch[Op[T]],
        progress: str | None = None,
        windows: Sequence[range | None] = (),
    ) -> list[T]:
        """Return each query's result. `progress` labels a bar; see `Call` for `windows`."""
        call = self._cached_call(batch, None)
        call.windows = windows
        if progress is None:
            await self._wait(call, None)
        else:
            with tqdm(total=len(batch.ops), desc=progress) as bar:
                await self._wait(call, bar)
                bar.update(len(batch.ops) - bar.n)
        return [op.decode(answer) for op, answer in zip(batch.ops, call.answers, strict=True)]

    ask_sync = blocking(ask)

    async def ask_into(self, batch: AnyBatch, store: Store) -> None:
        """Pass each undecoded answer to `store`, which may keep it but must not write to it."""
        await self._wait(self._cached_call(batch, store), None)

    def clear_rows(self) -> None:
        """Empty the row cache. Rows that are being computed now will not be cached either."""
        self._engine.post(self._queue.cache.clear)
        self._queue.epoch = self.freshness.epoch = next(self._epochs)

    def outdate_rows(self) -> None:
        """Empty the row cache, and make calls not yet queued discard the rows they took from it."""
        self.clear_rows()
        self.freshness.valid_from = self._queue.epoch

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Answer every call made so far, and hold back later ones until the block ends."""
        earlier = [call for call in self._engine.waiters.copy() if isinstance(call, Call)]

        def pause(drained: Waiter[None]) -> None:
            self._note_arrival(earlier)
            self._queue.pause(earlier, drained)
            self.clear_rows()

        try:
            self._engine.block(pause)
            yield
        finally:
            self._engine.post(self._queue.resume)

    def reset(self) -> None:
        """Fail the calls that have a query which has not yet gone to the engine."""
        for call in self._engine.waiters.copy():
            if isinstance(call, Call) and call.unsent:
                self.abandon(call)
                call.fail(QueryResetError("the query was reset"))

    def close(self) -> None:
        self._engine.close()
        self.freshness.catch_up = None
        self._queue.cache.clear()

    def audit(self) -> None:
        """Assert that finished calls have left nothing behind. No call may be pending."""
        self._engine.call(self._queue.audit)
        self._engine.audit()
        assert not self._engine.waiters

    def new_call(self, batch: AnyBatch, store: Store | None) -> Call:
        """Make a call for `start`, with its cached rows unless the model must be checked first."""
        call = self._empty_call(batch, store)
        if not self.freshness.needs_checks:
            self._queue.fill_from_cache(call)
        return call

    def start(self, calls: list[Call]) -> None:
        """Send calls that have their own waiters, together. `abandon` each when it is done."""
        if calls and self.freshness.needs_checks:
            calls = self._answer_from_cache(calls) if self._check_or_fail(calls) else []
        if calls:
            self._engine.waiters.update(calls)
            self._engine.check_alive()
            if (reason := self.refusal) is None:
                self._send(calls)
            else:
                wake((call, BackendError(reason)) for call in calls)

    def abandon(self, call: Call) -> None:
        """Forget a call, and withdraw it if it has not ended."""
        if not call.ended and self._engine.failure is None:
            call.ended = True
            self._engine.post(functools.partial(self._queue.withdraw, call))
        self._engine.waiters.discard(call)

    def _empty_call(self, batch: AnyBatch, store: Store | None) -> Call:
        self._engine.check_alive()
        call = Call(batch, store, self._queue.epoch)
        self.freshness.note(call)
        return call

    def _cached_call(self, batch: AnyBatch, store: Store | None) -> Call:
        """Make a call with its cached rows. For an async call, `_wait` checks their freshness."""
        call = self._empty_call(batch, store)
        if is_blocking.get():  # a blocking call has no others to share a check with
            self.freshness.check_for([call])
            call.epoch = self._queue.epoch
        self._queue.fill_from_cache(call)
        return call

    def _answer_from_cache(self, calls: list[Call]) -> list[Call]:
        """End the calls that the row cache answers, and return the others."""
        for call in calls:
            call.epoch = self._queue.epoch
            self._queue.fill_from_cache(call)
            call.ended |= not call.missing
        wake((call, None) for call in calls if not call.missing)
        return [call for call in calls if call.missing]

    def _check_or_fail(self, calls: list[Call]) -> bool:
        """Check whether the model has changed. If that raises, fail the calls and return False."""
        try:
            self.freshness.check_for(calls)
        except Exception as error:  # noqa: BLE001 - raised again in the callers
            wake((call, error) for call in calls)
            return False
        except BaseException:
            wake((call, BackendError("the call was interrupted")) for call in calls)
            raise
        return True

    def _give_back_outdated(self, call: Call) -> None:
        if call.epoch < self.freshness.valid_from:
            call.restart(self._queue.epoch)

    async def _wait(self, call: Call, bar: "tqdm[NoReturn] | None") -> None:
        """Send the call's unanswered queries to the engine's thread, and wait for the answers."""
        if not call.missing:
            if is_blocking.get():
                return
            # A loop over cached rows must not starve other tasks. They then share one check.
            await asyncio.sleep(0)
            self.freshness.check_for([call])
            self._give_back_outdated(call)
            if not call.missing:
                return
        waiter: Waiter[None] | asyncio.Future[None]
        waiter = Waiter() if is_blocking.get() else asyncio.get_running_loop().create_future()
        call.waiter = waiter
        try:
            self._engine.waiters.add(call)
            self._engine.check_may_wait()
            if (reason := self.refusal) is not None:  # after the `add`, so that no call slips by
                raise BackendError(reason)
            if isinstance(waiter, Waiter):
                self._send([call])
                while bar is not None and not waiter.has_ended(_BAR_SECONDS):
                    _show_progress(call, bar)
                waiter.wait()
            else:
                self._stage(call, waiter.get_loop())
                while bar is not None and not waiter.done():
                    await asyncio.wait([waiter], timeout=_BAR_SECONDS)
                    _show_progress(call, bar)
                await waiter
        finally:
            self.abandon(call)
            call.waiter = None  # a failed future and this frame would keep each other
            del waiter
        if self._engine.shortages and not self._has_warned:
            self._warn_of_shortage()

    def _warn_of_shortage(self) -> None:
        """Warn on a caller's thread, where the caller's filters may turn that into an error."""
        self._has_warned = True
        warnings.warn(
            "the contexts in use do not fit in the KV cache, so they are evicted and computed "
            f"again; raise {self._engine.info.kv_option}, or use fewer contexts at a time",
            KVCacheWarning,
            stacklevel=1,
        )

    def _stage(self, call: Call, loop: Loop) -> None:
        """Add a call to those that its loop will send together."""
        staged = self._staged.get(loop)
        if staged is None:
            staged = []
            loop.call_soon(self._send_when_quiet, loop, staged, [])
            self._staged[loop] = staged
        staged.append(call)

    def _send_when_quiet(self, loop: Loop, staged: list[Call], counts: list[int]) -> None:
        """Send a loop's staged calls if no more are coming, or else look again next iteration."""
        self._staged.pop(loop, None)  # first, so that an interrupt here strands no later call
        counts.append(len(staged))
        quiet = len(counts) >= _QUIET_ROUNDS and counts[-_QUIET_ROUNDS] == counts[-1]
        if not quiet and len(counts) < _MAX_ROUNDS:
            loop.call_soon(self._send_when_quiet, loop, staged, counts)
            self._staged[loop] = staged
            return
        self._send(staged)
        for other in self._staged.copy():
            if other.is_closed():
                self._engine.waiters.difference_update(self._staged.pop(other, ()))

    def _send(self, calls: list[Call]) -> None:
        if self._check_or_fail(calls):
            self._engine.post(functools.partial(self._admit, calls, time.monotonic()))

    def _admit(self, calls: list[Call], made_at: float) -> None:
        self._note_arrival(calls)
        self._queue.admit(calls, made_at)

    def _note_arrival(self, calls: list[Call]) -> None:
        """Discard calls' outdated rows. A call may arrive twice: for a pause, and when sent."""
        for call in calls:
            if not call.has_arrived:
                call.has_arrived = True
                self._give_back_outdated(call)


def _show_progress(call: Call, bar: "tqdm[NoReturn]") -> None:
    bar.update(len(call.answers) - call.missing - bar.n)
