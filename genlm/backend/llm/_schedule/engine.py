"""The `Engine` interface, which is all that the shared front end knows of a backend.

Each engine has one thread, which owns all its state and that of the queue. Other threads only
`post` tasks to it and wait. They take no lock, so Ctrl-C or a signal handler can't leave one held.
"""

import copy
import itertools
import logging
import os
import queue
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch

from .._batch import Answer, Answers, Batch
from .._grammars.vocabulary import TokenizerFacts
from .._inputs import Input
from .._reduce.ops import Op
from ..errors import BackendError, EngineDeadError, ModelClosedError, NonFiniteError
from .work import Work

T = TypeVar("T")

_log = logging.getLogger("genlm.backend")

AnyBatch = Batch[Op[object]]

MAX_QUERIES = 4096  # in an engine at once; the queue holds the rest back
SPARE_PLACES = 32  # queries beyond the limits, for short calls that find the engine full
_MAX_ROWS = 1024
_MAX_ROW_BYTES = 300 << 20


def max_rows(width: int) -> int:
    """How many of the `MAX_QUERIES` in an engine may ask for a whole row."""
    return max(1, min(_MAX_ROWS, _MAX_ROW_BYTES // (4 * width)))


class ModelInfo(NamedTuple):
    """What an engine says about its model: the limits on queries, and what `repr` shows."""

    backend: str
    max_context_length: int
    num_embeddings: int  # the model can read the token ids below this
    name: str = ""
    dtype: str = "float32"
    device: str = "cpu"
    end_ids: Collection[int] = ()  # the end tokens of the model's generation config
    hidden_size: int | None = None  # None if it has no hidden states to give
    model_length: int | None = None  # the model's own window, if the engine may take fewer tokens
    allows_empty_context: bool = False
    kv_reuse: str = "none"
    why_slower: str | None = None  # set if that is not the fastest kind of KV reuse
    kv_option: str = ""  # the option that sets the size of the KV cache
    placeholder_ids: Collection[int] = ()  # they stand for images or sounds, so are refused
    embedding_size: int | None = None  # of an `Input`. None if the engine takes none.


Origin = weakref.ref[torch.Tensor] | None  # one of an adapter's weights in its peft model


class SavedAdapter(NamedTuple):
    """A LoRA adapter as its files have it. Nobody else holds its tensors."""

    config: dict[str, Any]
    tensors: dict[str, torch.Tensor]
    origin: Origin = None
    adapts_images: bool = False  # it has weights that change the vision encoder or its projector


class Client(Protocol):
    """The queue, as an engine sees it. Both methods are called on the engine's thread."""

    def poll(self) -> float | None:
        """Submit waiting queries and drop unwanted ones. May return a delay until the next poll."""

    def receive(self, answers: Answers[Answer]) -> None:
        """Take the answers of one step."""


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
        if not isinstance(outcome, Exception):
            return outcome[0]
        try:
            raise own_copy(outcome)
        finally:
            del outcome  # or the error and this frame would keep each other, and the call's inputs


class Engine(ABC):
    """Computes batches, and gives its client each query's answer as soon as it is ready."""

    vocab: Sequence[bytes] = ()  # each token's bytes, set before the first job
    tokenizer_facts: TokenizerFacts | None = None  # set before the first job with a grammar
    matches_grammars = True  # false if it passes them on to a server, and so needs no facts
    thread: threading.Thread

    def __init__(self) -> None:
        self.ids = itertools.count(1)  # for queries, callers and messages
        self.client: Client | None = None
        self.waiters: set[Failable] = set()  # each gets an error if the engine shuts down
        self.on_failure: set[Callable[[], None]] = set()  # called then too, on any thread
        self.failure: BackendError | None = None
        self.shortages = 0  # of KV memory. Unlike `count_work`, reading this costs nothing.
        self.on_step: set[Callable[[str], object]] = set()  # each gets the steps' lines of the log
        self._pid = os.getpid()
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()

    # For any thread.

    @property
    @abstractmethod
    def info(self) -> ModelInfo: ...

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
        """Run `start(waiter)` on the engine's thread, and wait until the waiter gets a result."""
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
        """Raise if the engine has shut down. Join `waiters` first, so as to miss no failure."""
        if self.failure is not None:
            raise own_copy(self.failure)
        if os.getpid() != self._pid:
            raise BackendError("a model does not survive a fork; load it in the child process")

    def check_may_wait(self) -> None:
        """Raise if waiting for the engine on this thread would never end."""
        self.check_alive()
        if threading.current_thread() is self.thread:
            raise BackendError("a model cannot be called from inside its own forward pass")

    @abstractmethod
    def load_adapter(self, adapter_id: int, saved: SavedAdapter) -> None:
        """Load an adapter, or raise. Adapter ids are never reused."""

    def load_inputs(self, inputs: Sequence[Input]) -> None:
        """Hold all of these for later contexts, or raise `ValueError` with the cause."""
        raise ValueError(
            f"the {self.info.backend} backend reads only text; for images and embeddings, load the "
            'model with backend="vllm" or backend="hf"'
        )

    @abstractmethod
    def audit(self) -> None:
        """Assert that an idle engine holds no job, and has lost none of its memory."""

    def close(self) -> None:
        """Fail all calls and release everything. May run on the engine's own thread."""
        if os.getpid() == self._pid:  # a forked child's exit must not stop its parent's engine
            self._fail_all(ModelClosedError("the model has been cleaned up"))
            self._release()

    # For the engine's thread.

    @property
    def accepts_batches(self) -> bool:
        """False while the engine is busy. The queue then keeps new queries and merges them."""
        return True

    @abstractmethod
    def submit(self, batches: list[AnyBatch]) -> None: ...

    @abstractmethod
    def drop(self, ids: Collection[int]) -> None:
        """Stop working for these queries. Answers that are already on their way may still come."""

    @abstractmethod
    def clear_kv(self) -> None:
        """Forget all KV state, and the compiled grammars."""

    @abstractmethod
    def unload_adapter(self, adapter_id: int) -> None:
        """Drop an adapter that no job uses."""

    def unload_input(self, ids: range) -> None:  # noqa: B027 - most engines hold none
        """Drop an input that no query uses."""

    # For subclasses.

    @abstractmethod
    def _release(self) -> None:
        """End the engine's thread and free what it holds."""

    def _run_inbox(self) -> float | None:
        """Run the tasks posted so far, then poll the client and return its delay."""
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()
        return self.client.poll() if self.client and self.failure is None else None

    @property
    def _logs_steps(self) -> bool:
        return bool(self.on_step) or _log.isEnabledFor(logging.DEBUG)

    def _log_step(self, line: str) -> None:
        _log.debug(line)
        for listener in self.on_step.copy():
            listener(line)

    def _non_finite(self) -> NonFiniteError:
        dtype = self.info.dtype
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
            self._fail_all(error)

    def _fail_all(self, error: BackendError) -> None:
        self.failure = error
        for waiter in self.waiters.copy():
            waiter.fail(error)
        for notify in self.on_failure.copy():
            notify()


def own_copy(error: Exception) -> Exception:
    """A copy of one of our errors. Raising one object in many callers would chain their frames."""
    if type(error).__module__ != BackendError.__module__:  # a user's subclass may not be copyable
        return error
    duplicate = copy.copy(error)
    duplicate.__cause__ = error.__cause__
    return duplicate
