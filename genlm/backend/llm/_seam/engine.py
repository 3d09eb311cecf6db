"""The interface between what all backends share and what each does its own way.

All of an engine's state, and its batcher's, belongs to one thread. Other threads only `post` to it
and wait. They take no lock, so an interrupt or a signal handler can never leave one held.
"""

import copy
import itertools
import os
import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Generic, NamedTuple, Protocol, TypeVar

from ..errors import BackendError, EngineDeadError, ModelClosedError, NonFiniteError
from .backlog import Work
from .jobs import Job
from .ops import Answer

T = TypeVar("T")

Outcome = tuple[int, Answer | Exception]  # by read id. Nothing writes to the array again.

MAX_QUERIES = 4096
HEADROOM = 32  # queries beyond the limits, for short calls that find the engine full
_MAX_ROWS = 1024
_MAX_ROW_BYTES = 300 << 20


def max_rows(width: int) -> int:
    """How many of the `MAX_QUERIES` in an engine may ask for a whole row."""
    return max(1, min(_MAX_ROWS, _MAX_ROW_BYTES // (4 * width)))


class Description(NamedTuple):
    backend: str
    model: str
    dtype: str
    device: str
    kv_reuse: str
    why: str | None = None  # if that is not the fastest kind of reuse


class Client(Protocol):
    """The batcher, as an engine sees it. Both methods are called on the engine's thread."""

    def poll(self) -> float | None:
        """Submit and drop what is due. Returns the seconds after which to be polled again."""

    def receive(self, outcomes: Iterable[Outcome]) -> None:
        """Take the outcomes of one forward pass."""


class Failable(Protocol):
    def fail(self, error: Exception) -> None: ...


class Waiter(Generic[T]):
    """A result that one thread blocks for. Unlike a `Future`, it survives any interrupt."""

    def __init__(self) -> None:
        self._box: queue.SimpleQueue[tuple[T] | Exception] = queue.SimpleQueue()

    def succeed(self, result: T) -> None:
        self._box.put((result,))

    def fail(self, error: Exception) -> None:
        self._box.put(error)

    def has_ended(self, timeout: float) -> bool:
        """Whether there is a result or an error to `wait` for, within `timeout` seconds."""
        try:
            self._box.put(self._box.get(timeout=timeout))
        except queue.Empty:
            return False
        return True

    def wait(self, timeout: float | None = None) -> T:
        """The result, or else raise the error. Raises `queue.Empty` after `timeout` seconds."""
        outcome = self._box.get(timeout=timeout)
        if isinstance(outcome, Exception):
            raise own_copy(outcome)
        return outcome[0]


class Engine(ABC):
    """Computes jobs, and reports each read to its client as soon as it is answered."""

    max_context_length: int
    num_embeddings: int  # the model can read the ids below this
    allows_empty_context = False
    end_ids: Collection[int] = ()  # from the model's generation config
    hidden_size: int | None = None  # None if it has no hidden states to give
    vocab: Sequence[bytes] = ()  # each token's bytes, set before the first job
    thread: threading.Thread

    def __init__(self) -> None:
        self.ids = itertools.count(1)  # for reads and waves
        self.client: Client | None = None
        self.waiters: set[Failable] = set()  # they are failed when the engine stops
        self.failure: BackendError | None = None
        self._pid = os.getpid()
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()

    # For any thread.

    @abstractmethod
    def describe(self) -> Description: ...

    @abstractmethod
    def count_work(self) -> Work: ...

    def post(self, task: Callable[[], object]) -> None:
        """Have the engine's thread run `task`, after those posted before. Never blocks."""
        self._inbox.put(task)

    def call(self, function: Callable[[], T]) -> T:
        """Run `function` on the engine's thread, and wait for its result."""

        def start(waiter: Waiter[T]) -> None:
            waiter.succeed(function())

        return self.block(start)

    def block(self, start: Callable[[Waiter[T]], object]) -> T:
        """Run `start` on the engine's thread, and wait until it or the engine ends the waiter."""
        waiter: Waiter[T] = Waiter()

        def task() -> None:
            try:
                start(waiter)
            except Exception as error:  # noqa: BLE001 - raised again in the caller
                waiter.fail(error)

        try:
            self.waiters.add(waiter)
            self.check_may_wait()
            self.post(task)
            return waiter.wait()
        finally:
            self.waiters.discard(waiter)

    def check_alive(self) -> None:
        """Raise if the engine has stopped. A waiter that was added before this is never missed."""
        if self.failure is not None:
            raise own_copy(self.failure)
        if os.getpid() != self._pid:
            raise BackendError("a model does not survive a fork; load it in the child process")

    def check_may_wait(self) -> None:
        self.check_alive()
        if threading.current_thread() is self.thread:
            raise BackendError("a model cannot be called from inside its own forward pass")

    @abstractmethod
    def load_adapter(self, adapter_id: int, path: Path) -> None:
        """Take in the weights that are at `path` now, or raise. Ids are never reused."""

    @abstractmethod
    def audit(self) -> None:
        """Assert that an idle engine holds no job, and has lost none of its memory."""

    def close(self) -> None:
        """Fail all calls and release everything. May run on the engine's own thread."""
        if os.getpid() == self._pid:  # a forked child's exit must not stop its parent's engine
            self._stop(ModelClosedError("the model has been cleaned up"))
            self._release()

    # For the engine's thread.

    @property
    def accepts_jobs(self) -> bool:
        """False if jobs would only wait, and so had better do that where others can join them."""
        return True

    @abstractmethod
    def submit(self, jobs: list[Job]) -> None: ...

    @abstractmethod
    def drop(self, read_ids: Collection[int]) -> None:
        """Stop working for these reads. Outcomes that are already on their way may still come."""

    @abstractmethod
    def clear_kv(self) -> None:
        """Forget all KV state."""

    @abstractmethod
    def unload_adapter(self, adapter_id: int) -> None:
        """Drop an adapter that no job uses."""

    # For subclasses.

    @abstractmethod
    def _release(self) -> None:
        """End the engine's thread and free what it holds."""

    def _run_inbox(self) -> float | None:
        """Run the tasks posted so far, then poll the client and return its delay."""
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()
        return self.client.poll() if self.client and self.failure is None else None

    def _non_finite(self) -> NonFiniteError:
        dtype = self.describe().dtype
        likely = (
            "float16 has probably overflowed; load the model in bfloat16 or float32"
            if dtype == "float16"
            else f"in {dtype} the likely cause is a broken adapter or broken weights"
        )
        return NonFiniteError(
            f"the model's logits for this context are NaN or infinite: {likely}. "
            "If the query has a lora_name, try it without"
        )

    def die(self, message: str, cause: BaseException | None) -> None:
        """Make pending and later calls raise `EngineDeadError`. Any thread may call this."""
        if self.failure is None:
            error = EngineDeadError(f"{message}; load the model again")
            error.__cause__ = cause
            self._stop(error)

    def _stop(self, error: BackendError) -> None:
        self.failure = error
        for waiter in self.waiters.copy():
            waiter.fail(error)


def own_copy(error: Exception) -> Exception:
    """A copy of one of our errors. Raising one object in many callers would chain their frames."""
    if type(error).__module__ != BackendError.__module__:  # a user's subclass may not be copyable
        return error
    duplicate = copy.copy(error)
    duplicate.__cause__ = error.__cause__
    return duplicate
