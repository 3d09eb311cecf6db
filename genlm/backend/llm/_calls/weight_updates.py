"""Puts checked weights in place, so that afterwards the model is all new, all old, or stopped."""

import queue
import threading
from collections.abc import Callable

from .._schedule.engine import Engine
from .batcher import Batcher

Write = Callable[[], None]


class NothingWrittenError(ValueError):
    """A `Write` has failed before it changed any weight, so the model may go on."""


class Committer:
    """Runs one update at a time, each on a thread of its own, where no interrupt can reach it."""

    def __init__(self, engine: Engine, batcher: Batcher) -> None:
        self._engine, self._batcher = engine, batcher
        self._one_at_a_time = threading.Lock()

    def drain_and_refuse(self, reason: str) -> None:
        """Wait until the calls made so far have ended, and make later ones raise.

        To hold those back would hang them, if the writer failed before it could say so.
        """
        self._batcher.freshness.check()
        try:
            self._batcher.refusal = reason
            with self._one_at_a_time, self._batcher.paused():
                self._batcher.freshness.updates += 1
        except BaseException:
            self._batcher.refusal = None
            raise

    def commit(self, write: Write, clear_cache: Callable[[], None]) -> None:
        """Wait for the calls made so far, then write, while later calls are held back.

        An interrupt cancels the update if writing has not begun, and otherwise waits for its end.
        After a second interrupt the update ends in the background.
        """
        self._batcher.freshness.check()  # for the calls that have yet to be sent
        # The first to take this decides: the update's thread to write, or the caller to cancel.
        choice = threading.Lock()
        outcome: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

        def update() -> None:
            failure = None
            try:
                with self._one_at_a_time, self._batcher.paused():
                    if choice.acquire(blocking=False):
                        self._write_or_stop(write, clear_cache)
                        self._batcher.freshness.updates += 1
            except BaseException as error:  # noqa: BLE001 - raised again in the caller
                failure = error
            for _ in range(2):  # for each of the waits below
                outcome.put(failure)

        try:
            threading.Thread(target=update, name="genlm-update", daemon=True).start()
            failure = outcome.get()
        finally:
            if not choice.acquire(blocking=False):
                outcome.get()
        if failure is not None:
            raise failure

    def _write_or_stop(self, write: Write, clear_cache: Callable[[], None]) -> None:
        try:
            try:
                write()
            finally:  # even a write that failed may have borrowed the KV cache's memory
                self._engine.call(clear_cache)
        except NothingWrittenError:
            raise
        except BaseException as error:  # noqa: BLE001 - raised again in every caller
            self._engine.die(f"an update of the weights went wrong ({error!r})", error)
            self._engine.check_alive()
