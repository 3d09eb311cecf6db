"""The runner of `CustomLM` and `MockAsyncLM`, whose logits come from a method of the user's."""

import weakref
from abc import abstractmethod
from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np
import torch

from .._reduce.reduce import Indices
from .._schedule.engine import ModelInfo
from .._schedule.jobs import Job, Piece
from .._schedule.steps import in_chunks
from .._tokens import unpack
from ..errors import ModelClosedError
from .engine import Chunks, Runner

Model = TypeVar("Model")

_MAX_TOKENS = 1 << 23  # in the contexts of one step, since each row of a score has its own list


class FunctionRunner(Runner, Generic[Model]):
    """Asks the model for one row per distinct context. It keeps no KV state."""

    def __init__(self, model: Model, info: ModelInfo) -> None:
        self.info = info
        self._model = weakref.ref(model)  # the engine's thread must not keep the model alive
        self._ids = np.arange(info.num_embeddings).astype(object)  # contexts share these `int`s

    def forward(self, jobs: list[Job], pieces: list[Piece]) -> Chunks:
        row_of: dict[bytes, int] = {}  # by context
        wanted = []
        tokens = 0
        for job in jobs:
            before, rows = len(row_of), []
            for position in range(job.first, job.length):
                if len(row_of) == self.step_tokens or tokens >= _MAX_TOKENS:
                    break
                context = job.tokens.slice(0, position + 1)
                if context not in row_of:
                    row_of[context] = len(row_of)
                    tokens += position + 1
                rows.append(row_of[context])
            if not rows:
                break
            job.done = job.first  # so that earlier tokens do not count as reused
            wanted.append((job, job.first, np.array(rows)))
            end = job.first + len(rows)
            pieces.append(Piece(job, end - (len(row_of) - before), end))
        if (model := self._model()) is None:
            raise ModelClosedError("the model has been collected")
        logits = self._compute(model, [self._ids[unpack(context)].tolist() for context in row_of])
        for indices, chunk in zip(*in_chunks(wanted, self.info.num_embeddings, "cpu"), strict=True):
            yield logits(indices), chunk

    @abstractmethod
    def _compute(
        self, model: Model, contexts: list[list[int]]
    ) -> Callable[[Indices], torch.Tensor]:
        """Call the user's method. Returns a function from indices of `contexts` to their logits."""
