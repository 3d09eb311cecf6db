"""The runner of the llama.cpp backend."""

import itertools
from collections.abc import Hashable

import numpy as np
import torch

from .._local.engine import Chunks, Runner
from .._reduce.ops import Hidden
from .._reduce.reduce import Indices
from .._reduce.transfer import select_rows
from .._schedule.engine import ModelInfo, SavedAdapter
from .._schedule.jobs import Job, Piece, op_types
from .._schedule.steps import in_chunks
from ._context import Context
from ._loaded_model import LoadedModel
from ._options import LlamaCppOptions
from ._planner import StepPlanner
from ._sequences import Sequence, SequenceMatch, Sequences


class LlamaCppRunner(Runner):
    """Runs each step as one `llama_decode`. It frees `weights` when it is closed."""

    def __init__(self, name: str, weights: LoadedModel, options: LlamaCppOptions) -> None:
        self._weights = weights
        self._context = context = Context(weights, options)
        self._sequences = Sequences(context)
        self._steps = itertools.count(1)
        self._has_nan = False
        self._rows: list[int] = []  # of the step, in the chunk that was last yielded
        self.step_tokens = context.max_tokens
        self.info = ModelInfo(
            "llama_cpp",
            max_context_length=min(context.cells, weights.max_length or context.cells),
            model_length=weights.trained_length or None,
            num_embeddings=weights.vocab_size,
            name=name,
            dtype=weights.dtype,
            device=weights.device,
            end_ids=weights.end_ids(),
            hidden_size=weights.hidden_size if weights.gives_hidden_states else None,
            kv_reuse="token" if context.can_rewind else "snapshot",
            why_slower=None if context.can_rewind else "it has recurrent state",
            kv_option=f"n_ctx (now {context.cells}) or n_seq_max (now {context.sequences})",
        )

    def prepare(self) -> None:
        if self._has_nan:
            self._sequences.clear(wipe=True)
            self._has_nan = False

    def cost(self, job: Job) -> int:
        return job.length - self._sequences.find(job.tokens.slice(0, job.first)).length

    def kind(self, job: Job) -> Hashable:
        return job if job.isolated else None

    def forward(self, jobs: list[Job], pieces: list[Piece]) -> Chunks:
        try:
            if jobs[0].isolated:
                yield from self._run_alone(jobs[0], pieces)
                return
            plan = StepPlanner(self._context, self._sequences, next(self._steps), jobs)
            pieces += plan.pieces
            chunks = self._decode(plan.pieces)
            plan.commit()
            yield from chunks
        except BaseException:
            self._sequences.clear()  # a failed step may have kept some of its tokens
            raise

    def hidden_states(self) -> torch.Tensor:
        return self._context.hidden_states(self._rows)

    def take_evicted(self) -> int:
        evicted, self._sequences.evicted = self._sequences.evicted, 0
        return evicted

    def discard(self, job: Job) -> None:
        self._has_nan = True

    def clear_kv(self) -> None:
        self._sequences.clear()

    def load_adapter(self, adapter_id: int, saved: SavedAdapter) -> None:
        raise ValueError(
            "the llama.cpp backend takes no LoRA adapters: llama.cpp reads them only as GGUF, and "
            "applies them to all the contexts of a step. Merge the adapter into the model before "
            "converting it, or use the backend 'hf', 'mlx' or 'vllm'"
        )

    def audit(self) -> None:
        self._sequences.audit()

    def close(self) -> None:
        self._context.close()
        self._weights.close()

    def _run_alone(self, job: Job, pieces: list[Piece]) -> Chunks:
        """Compute a whole job in a wiped cache, before another can write a NaN there."""
        pieces.append(Piece(job, 0, job.length))
        self._sequences.clear(wipe=True)
        sequence = self._sequences.fork(SequenceMatch(None, 0))
        for start in range(0, job.length, self._context.max_tokens):
            end = min(job.length, start + self._context.max_tokens)
            yield from self._decode([Piece(job, start, end, sequence)])
        self._sequences.clear()

    def _decode(self, pieces: list[Piece[Sequence]]) -> Chunks:
        """Decode now, and return an iterator over the logits."""
        keep_hidden = Hidden in op_types([piece.job for piece in pieces])
        positions: list[int] = []
        sequences: list[int] = []
        wanted: list[bool] = []
        parts, rows = [], 0
        for job, start, end, sequence in pieces:
            first = min(max(job.first, start), end)
            positions += range(start, end)
            sequences += [sequence.id] * (end - start)
            wanted += [keep_hidden] * (first - start) + [True] * (end - first)
            rows += end - (start if keep_hidden else first)
            if first < end:
                parts.append((job, first, np.arange(rows - (end - first), rows)))
        tokens = b"".join([job.tokens.slice(start, end) for job, start, end, _ in pieces])
        logits = self._context.decode(tokens, positions, sequences, wanted, keep_hidden)
        return self._chunks(logits, parts)

    def _chunks(self, logits: torch.Tensor, parts: list[tuple[Job, int, Indices]]) -> Chunks:
        for rows, chunk in zip(*in_chunks(parts, self.info.num_embeddings, "cpu"), strict=True):
            self._rows = rows.tolist()
            yield select_rows(logits, self._rows), chunk
