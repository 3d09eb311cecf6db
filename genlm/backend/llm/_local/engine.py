"""An engine that runs its model on one thread of the caller's process."""

import concurrent.futures
import functools
import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch

from .._seam.engine import Engine, Wave, Work
from .._seam.jobs import Answer, Job
from .._seam.reduce import Assembly, Download, Span, normalise, reduce
from ..errors import ModelClosedError

T = TypeVar("T")


class Runner(ABC):
    """A model and its KV state. It is built on the engine's thread and used only there."""

    max_context_length: int
    num_embeddings: int
    allows_empty_context = False

    @abstractmethod
    def forward(self, jobs: list[Job], work: Work) -> Iterator[tuple[torch.Tensor, list[Span]]]:
        """Yield [rows, any width] logits that cover each job from `job.first` to its end.

        A yield should stay near `LOGITS_PER_CHUNK` logits. If this raises or is closed early, the
        runner must remain usable.
        """

    def clear_kv(self) -> None:  # noqa: B027
        """Forget all KV state."""

    def load_adapter(self, adapter_id: int, path: Path) -> None:
        raise ValueError("this backend has no weights to adapt; use 'vllm', 'hf' or 'mlx'")

    def unload_adapter(self, adapter_id: int) -> None:  # noqa: B027
        """Drop an adapter and its KV state."""

    def close(self) -> None:  # noqa: B027
        """Release the model."""


class ThreadEngine(Engine):
    def __init__(self, make_runner: Callable[[], Runner], width: int) -> None:
        super().__init__()
        self._width = width
        self._closed = False
        self._closing = threading.Lock()
        self._tasks: queue.SimpleQueue[Callable[[], Any] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="genlm-engine", daemon=True)
        self._thread.start()
        try:
            self.runner = self.call(make_runner)
        except BaseException:
            self._tasks.put(None)
            raise
        self.max_context_length = self.runner.max_context_length
        self.num_embeddings = self.runner.num_embeddings
        self.allows_empty_context = self.runner.allows_empty_context

    def call(self, function: Callable[[], T]) -> T:
        """Run `function` on the engine's thread, between waves, and wait for it."""
        future: concurrent.futures.Future[T] = concurrent.futures.Future()

        def task() -> None:
            try:
                future.set_result(function())
            except Exception as error:  # noqa: BLE001 - raised again in the caller
                future.set_exception(error)

        with self._closing:
            if self._closed:
                raise ModelClosedError("the model has been cleaned up")
            self._tasks.put(task)
        return future.result()

    def submit(self, wave: Wave) -> None:
        self._tasks.put(functools.partial(self._answer, wave))

    def clear_kv(self) -> None:
        self._tasks.put(lambda: self.runner.clear_kv())

    def load_adapter(self, adapter_id: int, path: Path) -> None:
        self.call(lambda: self.runner.load_adapter(adapter_id, path))

    def unload_adapter(self, adapter_id: int) -> None:
        if not self._closed:
            self._tasks.put(lambda: self.runner.unload_adapter(adapter_id))

    def close(self) -> None:
        with self._closing:
            self._closed = True
            self._tasks.put(self._release)
            self._tasks.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self) -> None:
        while (task := self._tasks.get()) is not None:
            task()
            del task  # an idle thread must not keep a wave, and through it an adapter, alive

    def _release(self) -> None:
        self.runner.close()
        del self.runner

    def _answer(self, wave: Wave) -> None:
        answers = self._attempt(wave.jobs)
        wave.finish([answers[index] for index in range(wave.size)])
        wave.recall()

    def _attempt(self, jobs: list[Job]) -> dict[int, Answer | Exception]:
        """Answer the jobs. After an error, halve them until only those that cause it fail."""
        try:
            return self._compute(jobs)
        except Exception as error:  # noqa: BLE001 - raised again in the job's callers
            if len(jobs) == 1 or self._closed:
                return {read.index: error for job in jobs for read in job.reads}
        half = len(jobs) // 2
        return self._attempt(jobs[:half]) | self._attempt(jobs[half:])

    @torch.no_grad()
    def _compute(self, jobs: list[Job]) -> dict[int, Answer | Exception]:
        assembly = Assembly(jobs, self._width)
        for logits, spans in self.runner.forward(jobs, self.work):
            if self._closed:
                raise ModelClosedError("the model has been cleaned up")
            parts = reduce(normalise(logits, self._width), spans)
            arrays = Download([part.values for part in parts]).wait()
            for part, values in zip(parts, arrays, strict=True):
                assembly.add(part.index, part.offset, values)
        return {read.index: assembly.answer(read.index) for job in jobs for read in job.reads}
