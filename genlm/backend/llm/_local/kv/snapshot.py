"""Resumes each context from a copy of the model's own cache, in batches that need no padding."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch

from ..._seam.jobs import Job
from ..._seam.reduce import Indices
from ..._seam.snapshots import MIN_SAVING, Stops
from ..engine import Chunks, Piece
from ..network import Network
from .states import State, StateStore, join_states, split_cache
from .strategy import Strategy

_MAX_MISFITS = 256  # jobs that a pass looks at in vain before it goes with those it has


class Resume(NamedTuple):
    """A job computes positions `start` to `stop - 1`, from the state after `start` tokens."""

    job: Job
    start: int
    stop: int
    state: State | None


class SnapshotStrategy(Strategy):
    """Some recurrent models resume rightly only `one_by_one`, a token per pass."""

    name = "snapshot"

    def __init__(self, network: Network, budget: int, one_by_one: bool) -> None:
        super().__init__(network)
        self._store = StateStore(budget)
        self._one_by_one = one_by_one

    def forward(self, jobs: list[Job], pieces: list[Piece], max_tokens: int) -> Chunks:
        batch = self._choose_batch(jobs, max_tokens)
        pieces += [Piece(job, stop, stop - start) for job, start, stop, _ in batch]
        tokens, rows, spans = self._as_batch(pieces)
        states = [resume.state for resume in batch if resume.state is not None]
        cache = join_states(self._network, states) if states else None
        logits, cache = self._run(batch, tokens, rows, cache)
        yield from zip(logits, spans, strict=True)
        for (job, _, stop, _), state in zip(batch, split_cache(self._network, cache), strict=True):
            favoured = job.favoured and stop >= job.first
            self._store.put((job.adapter_id, job.slice(0, stop)), state, favoured)
            self.peak_bytes = max(self.peak_bytes, self._bytes_kept())

    def cached(self, job: Job) -> int:
        return self._store.longest(job.adapter_id, job.slice(0, job.first))[0]

    def discard(self, job: Job) -> None:
        self._store.discard(job.adapter_id, job.tokens)

    def drop(self, adapter_id: int) -> None:
        self._store.drop(adapter_id)

    def clear(self) -> None:
        self._store.clear()

    def _choose_batch(self, jobs: list[Job], max_tokens: int) -> list[Resume]:
        """The first job, and the others that can run in one batch with it."""
        batch: list[Resume] = []
        stops, size, misfits = Stops(jobs), len(jobs), 0
        for job in jobs:
            if len(batch) >= size or misfits > _MAX_MISFITS:
                break
            resume = self._resume(job, stops, max_tokens)
            if not resume or (batch and self._shape(resume) != self._shape(batch[0])):
                misfits += 1
            elif self._admit(resume):
                batch.append(resume)
                size = max_tokens // (resume.stop - resume.start)
                if resume.state is not None:  # a batch is a copy of its states
                    size = min(size, self._store.budget // (2 * resume.state.nbytes))
        return batch

    def _resume(self, job: Job, stops: Stops, max_tokens: int) -> Resume | None:
        known, end = self._known(job), self.end(job)
        latest = job.first if known is None else known
        start, state = self._store.longest(job.adapter_id, job.slice(0, latest))
        lost = start < job.done  # the snapshot from its last pass was too large, or was evicted
        if self._one_by_one:
            if state is not None and end - start <= MIN_SAVING and not lost:
                return Resume(job, start, start + 1, state)
            return Resume(job, 0, end, None)
        if lost:
            return Resume(job, start, end, state)
        stop = stops.choose(job, start, known)
        return (
            None if stop is None else Resume(job, start, min(stop, end, start + max_tokens), state)
        )

    # What a subclass may do otherwise.

    def _known(self, job: Job) -> int | None:
        """How many tokens have KV outside the snapshots. None if the snapshots hold it all."""
        return None

    def _shape(self, resume: Resume) -> Hashable:
        """Jobs can share a batch if this is equal."""
        job, start, stop, state = resume
        return start, stop, job.adapter_id, state and state.layout

    def _admit(self, resume: Resume) -> bool:
        """Make room for a job in this pass, if there is any."""
        return True

    def _run(
        self, batch: list[Resume], tokens: Indices, rows: list[Indices], cache: Any
    ) -> tuple[Iterator[torch.Tensor], Any]:
        return self._network.run_batch(tokens, batch[0].job.adapter_id, rows, batch[0].start, cache)

    def _bytes_kept(self) -> int:
        return self._store.nbytes
