"""An engine that runs its model on one thread of the caller's process."""

import contextlib
import itertools
import queue
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager

import torch

from .._batch import Answer, Answers
from .._inputs import Input
from .._reduce.ops import Rows
from .._reduce.reduce import Reduction, normalise, with_dead_ends, with_masks
from .._reduce.transfer import exclusive, wait_for
from .._schedule.backlog import USUAL_STEP_TOKENS, Backlog, failed_jobs
from .._schedule.engine import AnyBatch, Engine, ModelInfo, SavedAdapter
from .._schedule.jobs import Job, Piece, jobs_of
from .._schedule.steps import step_of
from .._schedule.work import Work
from ..errors import BackendError, NonFiniteError

Chunks = Iterator[tuple[torch.Tensor, list[Piece]]]  # logits, with a row per position of the pieces


class Runner(ABC):
    """Runs steps on a model and owns its KV state. It is built and used on the engine's thread."""

    info: ModelInfo  # any thread may read this, also after `close`
    step_tokens = USUAL_STEP_TOKENS  # about how many a step computes at most
    users_method: str | None = None  # the name of the user's method, if one gives the logits

    @abstractmethod
    def forward(self, jobs: list[Job], pieces: list[Piece]) -> Chunks:
        """Run one step that advances at least one of the jobs, taking them in the order given.

        Append the step's pieces to `pieces` before running the model, so that an error can be
        blamed on their jobs. Tokens that several jobs share count towards the first one's piece.
        Then yield the logits of each job from `job.first` on, in the chunks of `in_chunks`.
        The runner must stay usable if this raises or is closed early.
        """

    def hidden_states(self) -> torch.Tensor:
        """The hidden states of the last chunk of logits. Needed only if `info` has their size."""
        raise NotImplementedError

    def interrupt(self) -> None:  # noqa: B027
        """End a step that might otherwise never end. Any thread may call this."""

    def prepare(self) -> None:  # noqa: B027
        """Get ready to plan a step. An error fails all the jobs that are waiting."""

    def cost(self, job: Job) -> int:
        """An estimate of the tokens that a job has left to compute."""
        return job.length - job.first

    def kind(self, job: Job) -> Hashable:
        """Only jobs of the same kind can share a step."""
        return None

    def first_job_shapes_step(self, job: Job) -> bool:
        """Whether a step of this job's kind takes only the jobs that are shaped like its first."""
        return False

    def take_evicted(self) -> int:
        """How many tokens' KV state has been dropped to make room, since the last call."""
        return 0

    def discard(self, job: Job) -> None:  # noqa: B027
        """Forget the KV state that a job used, since it may hold NaN."""

    def clear_kv(self) -> None:  # noqa: B027
        """Forget all KV state."""

    def load_adapter(self, adapter_id: int, saved: SavedAdapter) -> None:
        raise ValueError("this backend has no weights to adapt; use 'vllm', 'hf' or 'mlx'")

    def unload_adapter(self, adapter_id: int) -> None:  # noqa: B027
        """Drop an adapter and its KV state."""

    def load_inputs(self, inputs: Sequence[Input]) -> None:
        """As `Engine.load_inputs`. Needed only if `info` has an embedding size."""
        raise NotImplementedError

    def unload_input(self, ids: range) -> None:  # noqa: B027
        """Drop an input that no job uses."""

    def audit(self) -> None:  # noqa: B027
        """Assert that the records of KV state are consistent."""

    def close(self) -> None:  # noqa: B027
        """Release the model."""


class ThreadEngine(Engine):
    """Runs steps through a `Runner` for as long as there are jobs."""

    def __init__(
        self,
        make_runner: Callable[[], Runner],
        width: int,
        on_thread: AbstractContextManager[object] | None = None,
        device: torch.device | None = None,
    ) -> None:
        """`on_thread` is a context that the thread enters. `device` is a torch model's device."""
        super().__init__()
        self._on_thread = on_thread or contextlib.nullcontext()
        self._exclusive = exclusive(device)
        self.step_lock = threading.RLock()  # held while the model runs a step
        self._width = width
        self._backlog = Backlog()
        # After an error, the jobs of the step are split in halves that no longer share steps.
        self._halves: dict[Job, int] = {}
        self._half_ids = itertools.count()
        self._served: dict[int, int] = {}  # by caller: the last step that it had a job in
        self.thread = threading.Thread(target=self._serve, name="genlm-engine", daemon=True)
        self.thread.start()
        try:
            self.runner = self.call(make_runner)
        except BaseException:
            self.post(self.close)
            raise

    @property
    def info(self) -> ModelInfo:
        return self.runner.info

    def count_work(self) -> Work:
        return self._backlog.work

    def load_adapter(self, adapter_id: int, saved: SavedAdapter) -> None:
        self.call(lambda: self.runner.load_adapter(adapter_id, saved))

    def load_inputs(self, inputs: Sequence[Input]) -> None:
        if self.info.embedding_size is None:
            return super().load_inputs(inputs)
        return self.call(lambda: self.runner.load_inputs(inputs))

    def audit(self) -> None:
        def check() -> None:
            assert not (self._backlog or self._backlog.open_reads or self._halves)
            self.runner.audit()

        self.call(check)

    def submit(self, batches: list[AnyBatch]) -> None:
        self._backlog.set_vocabulary(self.vocab, self.tokenizer_facts)
        self._backlog.submit(jobs_of(batches))

    def drop(self, ids: Collection[int]) -> None:
        self._backlog.drop(ids)
        self._forget_halves()

    def clear_kv(self) -> None:
        self.runner.clear_kv()
        self._backlog.clear_caches()

    def unload_adapter(self, adapter_id: int) -> None:
        self.runner.unload_adapter(adapter_id)

    def unload_input(self, ids: range) -> None:
        self.runner.unload_input(ids)

    def _release(self) -> None:
        self.post(lambda: None)  # wakes the thread
        if hasattr(self, "runner"):
            self.runner.interrupt()
        if threading.current_thread() is not self.thread:
            self.thread.join()

    def _serve(self) -> None:
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self._on_thread)
                while self.failure is None:
                    self._serve_once()
            except BaseException as error:  # noqa: BLE001 - raised again in every caller
                self.die(f"the engine's thread has died ({error!r})", error)
            self.client = None
            if hasattr(self, "runner"):
                self.runner.close()

    def _serve_once(self) -> None:
        """Run what has been posted, then one step. With no job, wait for the next post instead."""
        with self._exclusive:
            delay = self._run_inbox()
            if self.failure is not None:
                return
            if self._backlog.awaits_grammars and (ended := self._backlog.collect()):
                assert self.client is not None
                self.client.receive(ended)
                return
            if self._backlog and self.client is not None:
                with self.step_lock:
                    answers = self._step()
                self.client.receive(answers)
                return
        if self._backlog.awaits_grammars:
            self._backlog.wait_for_grammars()
            return
        try:
            task = self._inbox.get(timeout=delay)
        except queue.Empty:
            return
        with self._exclusive:
            task()

    def _step(self) -> Answers[Answer]:
        """Run one step. After an error, halve its jobs until only those that cause it fail."""
        jobs: list[Job] = []
        pieces: list[Piece] = []
        try:
            self.runner.prepare()
            jobs = self._choose_jobs()
            return self._try_step(jobs, pieces)
        except Exception as error:  # noqa: BLE001 - raised again in the jobs' callers
            suspects = [piece.job for piece in pieces] or jobs
            if len(suspects) == 1 and len(suspects[0].reads) > 1:
                self._separate(suspects[0])
                return Answers()
            if len(suspects) <= 1:
                failed = self._backlog.fail(suspects or set(self._backlog))
                return Answers(errors=dict.fromkeys(failed, error))
            for half in (suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]):
                self._halves.update(dict.fromkeys(half, next(self._half_ids)))
            return Answers()
        finally:
            self._forget_halves()

    def _choose_jobs(self) -> list[Job]:
        """Pick the job that must be in the next step, and return all that can run with it.

        The backlog may name that job. Otherwise it comes from the caller that has waited longest.
        """
        jobs = self._backlog.in_fair_order(self.runner.cost, self.runner.step_tokens)
        self._served = {job.caller: self._served.get(job.caller, 0) for job in jobs}
        leader = self._backlog.leader or min(jobs, key=lambda job: self._served[job.caller])
        if self.runner.first_job_shapes_step(leader):
            jobs.insert(0, jobs.pop(jobs.index(leader)))
        kinds = {job: (self.runner.kind(job), self._halves.get(job)) for job in jobs}
        return [job for job in jobs if kinds[job] == kinds[leader]]

    def _try_step(self, jobs: list[Job], pieces: list[Piece]) -> Answers[Answer]:
        """Run a step, and turn `CancelledError`, `StopIteration` and the like into `BackendError`.

        Raised unchanged in a caller, they would cancel its task, or end its stream or its process.
        Signals never reach this thread, so a `KeyboardInterrupt` here is no Ctrl-C.
        """
        try:
            return self._run_step(jobs, pieces)
        except BaseException as error:
            is_stop = isinstance(error, StopIteration | StopAsyncIteration)
            if isinstance(error, Exception) and not is_stop:
                raise
            raise BackendError(f"the model's code raised {type(error).__name__}") from error

    @torch.no_grad()
    def _run_step(self, jobs: list[Job], pieces: list[Piece]) -> Answers[Answer]:
        reductions, began = [], time.perf_counter()
        for logits, chunk in self.runner.forward(jobs, pieces):
            self.check_alive()
            rows = Rows(normalise(logits, self._width), self.runner.hidden_states)
            if self.runner.users_method:
                rows = with_dead_ends(rows, logits)
            step, owners = step_of(chunk)
            masks = self._backlog.masks([step])  # an accelerator is still busy with the model
            reductions.append((step, owners, Reduction(rows, with_masks(step, masks))))
        for device in {reduction.device for _, _, reduction in reductions}:
            wait_for(device)
        results = [(step, owners, reduction.answers()) for step, owners, reduction in reductions]
        answers, nan_jobs = self._backlog.collect(results), failed_jobs(results)
        counts = self._backlog.advance(pieces, self.runner.take_evicted())
        self.shortages = self._backlog.work.shortages
        if self._logs_steps:
            self._log_step(counts.describe(time.perf_counter() - began))
        for piece in pieces:
            self._served[piece.job.caller] = counts.number
        for job in nan_jobs:
            self.runner.discard(job)
        answers.errors |= {i: self._non_finite() for i in self._backlog.after_nan(nan_jobs)}
        return answers

    def _non_finite(self) -> NonFiniteError:
        if (method := self.runner.users_method) is None:
            return super()._non_finite()
        return NonFiniteError(
            f"{method} gave NaN or +inf for this context, or a number too large for float32. "
            "If no token can follow it, give a row of -inf: a softmax of that would be NaN"
        )

    def _separate(self, job: Job) -> None:
        """Give each read of a failed job a job of its own, so that only the one at fault fails."""
        before = set(self._backlog)
        self._backlog.separate(job, job.isolated)
        self._halves |= dict.fromkeys(set(self._backlog) - before, next(self._half_ids))

    def _forget_halves(self) -> None:
        self._halves = {job: half for job, half in self._halves.items() if job in self._backlog}
