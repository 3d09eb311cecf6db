"""Resumes each context from a copy of the model's own cache, in batches that need no padding."""

from collections.abc import Hashable, Iterator

import torch

from ..._reduce.reduce import Indices
from ..._schedule.jobs import Job, Piece
from ..._schedule.snapshots import MIN_SAVING, SnapshotPoints
from ..engine import Chunks
from ..inputs import nearest_ends
from ..network import Network
from .states import State, StateStore, join_states, split_cache
from .strategy import Strategy

_MAX_MISFITS = 256  # jobs that a step looks at in vain before it goes with those it has


class SnapshotStrategy(Strategy):
    """Keeps a snapshot for each context.

    Some recurrent models resume correctly only with one token in a step. `one_by_one` is for those.
    """

    name = "snapshot"

    def __init__(self, network: Network, budget: int, one_by_one: bool) -> None:
        super().__init__(network)
        self._store = StateStore(budget)
        self._stores.append(self._store)
        self._one_by_one = one_by_one

    def forward(self, jobs: list[Job], pieces: list[Piece], max_tokens: int) -> Chunks:
        batch = self._choose_batch(jobs, max_tokens)
        pieces += batch
        tokens, rows, chunks = self._as_batch(pieces)
        states = [piece.kv for piece in batch if piece.kv is not None]
        cache = join_states(self._network, states) if states else None
        logits, cache = self._run(batch, tokens, rows, cache)
        yield from zip(logits, chunks, strict=True)
        for (job, _, end, _), state in zip(batch, split_cache(self._network, cache), strict=True):
            favoured = job.favoured and end >= job.first
            self._store.put((job.adapter_id, job.tokens.truncated(end)), state, favoured)
            self._note_peak()

    def cached(self, job: Job) -> int:
        return self._store.longest(job.adapter_id, job.tokens.truncated(job.first))[0]

    def _choose_batch(self, jobs: list[Job], max_tokens: int) -> list[Piece[State | None]]:
        """The first job, and the others that can run in one batch with it."""
        batch: list[Piece[State | None]] = []
        points, size, misfits = SnapshotPoints(jobs), len(jobs), 0
        for job in jobs:
            if len(batch) >= size or misfits > _MAX_MISFITS:
                break
            piece = self._next_piece(job, points, max_tokens)
            if not piece or (batch and self._shape(piece) != self._shape(batch[0])):
                misfits += 1
            elif self._admit(piece):
                batch.append(piece)
                size = max_tokens // (piece.end - piece.start)
                if piece.kv is not None:  # a batch is a copy of its states
                    size = min(size, self._store.budget // (2 * piece.kv.nbytes))
        return batch

    def _next_piece(
        self, job: Job, points: SnapshotPoints, max_tokens: int
    ) -> Piece[State | None] | None:
        known, limit = self._known(job), self.stable_end(job)
        latest = job.first if known is None else known
        start, state = self._store.longest(job.adapter_id, job.tokens.truncated(latest))
        lost = start < job.done  # its last step's snapshot was too large, or was evicted
        inputs = self._network.inputs
        runs = inputs.runs(job.tokens) if inputs.kinds else ()
        if self._one_by_one:
            is_near = limit - start <= MIN_SAVING and not (runs and runs[-1].end > start)
            if state is not None and is_near and not lost:
                return Piece(job, start, start + 1, state)
            return Piece(job, 0, limit, None)
        if lost:
            return Piece(job, start, limit, state)
        if (end := points.choose(job, start, known)) is None:
            return None
        end = min(end, limit, start + max_tokens)
        return Piece(job, start, nearest_ends(runs, end)[1] if runs else end, state)

    # What a subclass may do otherwise.

    def _known(self, job: Job) -> int | None:
        """How many tokens have KV outside the snapshots. None if the snapshots hold it all."""
        return None

    def _shape(self, piece: Piece[State | None]) -> Hashable:
        """Jobs can share a batch if this is equal."""
        job, start, end, state = piece
        return start, end, job.adapter_id, state and state.layout

    def _admit(self, piece: Piece[State | None]) -> bool:
        """Make room for a job in this step, if there is any."""
        return True

    def _run(
        self, batch: list[Piece[State | None]], tokens: Indices, rows: list[Indices], cache: object
    ) -> tuple[Iterator[torch.Tensor], object]:
        job, start, _, _ = batch[0]
        runs = self._runs_of(batch)
        return self._network.run_batch(tokens, job.adapter_id, rows, start, cache, runs)
