"""The interface of the ways to compute rows and keep KV state, and the plainest of them."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from ..._reduce.reduce import Indices
from ..._schedule.jobs import Job, Piece
from ..._schedule.steps import in_chunks
from ..._tokens import unpack
from ..engine import Chunks
from ..inputs import Runs
from ..network import Network
from .slots import SlotPool
from .states import StateStore


class Strategy(ABC):
    name: str
    max_length = sys.maxsize  # of the contexts that it has room for
    peak_bytes = 0  # the most memory that KV state has taken

    def __init__(self, network: Network) -> None:
        self._network = network
        self._stores: list[SlotPool | StateStore] = []  # in which it keeps state

    @abstractmethod
    def forward(self, jobs: list[Job], pieces: list[Piece], max_tokens: int) -> Chunks:
        """Run one step, as `Runner.forward` does."""

    def stable_end(self, job: Job) -> int:
        """How far a job can go before the KV of its earlier tokens would change."""
        stable = self._network.stable_length
        return min(job.length, stable) if job.first < stable else job.length

    def cached(self, job: Job) -> int:
        """How many of a job's tokens need not be computed."""
        return 0

    def take_evicted(self) -> int:
        """As `Runner.take_evicted`."""
        evicted = 0
        for store in self._stores:
            evicted, store.evicted = evicted + store.evicted, 0
        return evicted

    def discard(self, job: Job) -> None:
        """Forget the state that a job used."""
        for store in self._stores:
            store.discard(job.adapter_id, job.tokens)

    def drop(self, adapter_id: int) -> None:
        """Forget an adapter's state."""
        for store in self._stores:
            store.drop(adapter_id)

    def clear(self) -> None:
        """Forget all state."""
        for store in self._stores:
            store.clear()

    def audit(self) -> None:
        """Assert that the records of the state are consistent."""
        for store in self._stores:
            if isinstance(store, SlotPool):
                store.audit()

    def _note_peak(self) -> None:
        self.peak_bytes = max(self.peak_bytes, sum(store.nbytes for store in self._stores))

    def _as_batch(
        self, pieces: Sequence[Piece]
    ) -> tuple[Indices, list[Indices], list[list[Piece]]]:
        """The [pieces, length] tokens of equally long pieces, and their chunks of rows."""
        tokens, wanted = [], []
        for index, (job, start, end, _) in enumerate(pieces):
            first = max(job.first, start)
            tokens.append(unpack(job.tokens.slice(start, end)))
            wanted.append((job, first, np.arange(first, end) - start + index * (end - start)))
        return np.stack(tokens).astype(np.int64), *self._in_chunks(wanted)

    def _runs_of(self, pieces: Sequence[Piece]) -> list[Runs]:
        inputs = self._network.inputs
        return [inputs.runs(piece.job.tokens) for piece in pieces] if inputs.kinds else []

    def _in_chunks(
        self, wanted: list[tuple[Job, int, Indices]]
    ) -> tuple[list[Indices], list[list[Piece]]]:
        info = self._network.info
        return in_chunks(wanted, info.num_embeddings, info.device)


class RecomputeStrategy(Strategy):
    """Keeps nothing, and runs ordinary batches of whole contexts of equal length.

    Unless the model is `causal`, each row takes a step over its own prefix.
    """

    name = "recompute"

    def __init__(self, network: Network, causal: bool, batched: bool) -> None:
        super().__init__(network)
        self._causal = causal
        self._batched = batched

    def forward(self, jobs: list[Job], pieces: list[Piece], max_tokens: int) -> Chunks:
        end, adapter_id = self._end(jobs[0]), jobs[0].adapter_id
        alike = [job for job in jobs if (self._end(job), job.adapter_id) == (end, adapter_id)]
        size = max(1, max_tokens // end) if self._batched else 1
        pieces += [Piece(job, 0, end) for job in alike[:size]]
        tokens, rows, chunks = self._as_batch(pieces)
        runs = self._runs_of(pieces)
        logits, _ = self._network.run_batch(tokens, adapter_id, rows, None, None, runs)
        return zip(logits, chunks, strict=True)

    def _end(self, job: Job) -> int:
        return self.stable_end(job) if self._causal else job.first + 1
