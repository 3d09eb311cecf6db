"""A model of the user's own, from one batched method."""

import asyncio
import contextlib
import inspect
import weakref
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ._checkpoints.positions import UNLIMITED
from ._front.options import parse_options
from ._front.validation import check_int
from ._local.engine import Chunks, Piece, Runner, ThreadEngine
from ._seam.engine import HEADROOM, Description, max_rows
from ._seam.jobs import Job
from ._seam.reduce import in_chunks
from ._seam.tokens import unpack
from .base import AsyncLM
from .errors import ModelClosedError

_MAX_TOKENS = 1 << 23  # in the contexts of one call, since each row of a score has its own list


class CustomLM(AsyncLM, ABC):
    """Subclass this and write `compute_logits`, to get every call with batching and caching.

    Args:
        tokenizer: A Hugging Face tokenizer.
        max_context_length: The most tokens that a context may have.
        **options: `cache_size` and `device`, as for every backend.
    """

    def __init__(
        self, tokenizer: Any, max_context_length: int | None = None, **options: Any
    ) -> None:
        limit = UNLIMITED if max_context_length is None else max_context_length
        limit = check_int(limit, "max_context_length", 1)
        owner = weakref.ref(self)  # the engine's thread must not keep the model alive
        super().__init__(
            tokenizer,
            lambda width: ThreadEngine(lambda: _CustomRunner(owner, width, limit), width),
            parse_options(**options),
        )

    @abstractmethod
    def compute_logits(self, contexts: list[list[int]]) -> Any:
        """The logits after each context, as a tensor or array of shape `[N, len(byte_vocab)]`.

        It may be `async`, and may await other models. It runs on a thread and an event loop of this
        model's own, one call at a time. If it raises, the contexts are tried again in halves, so
        that only the callers who cause the error get it. A row that is all `-inf` is a dead end:
        no token can follow that context.
        """


class _CustomRunner(Runner):
    users_method = "compute_logits"

    def __init__(self, owner: Callable[[], CustomLM | None], width: int, limit: int) -> None:
        self.num_embeddings = width
        self.max_context_length = limit
        self.pass_tokens = max_rows(width) + HEADROOM
        self._ids = np.arange(width).astype(object)  # so that all contexts share their `int`s
        self._owner = owner
        self._loop = asyncio.new_event_loop()
        self._task: asyncio.Future[Any] | None = None

    def describe(self) -> Description:
        return Description("custom", "", "float32", "cpu", "none")

    def forward(self, jobs: list[Job], pieces: list[Piece]) -> Chunks:
        row_of: dict[bytes, int] = {}  # by context
        wanted = []
        tokens = 0
        for job in jobs:
            before, rows = len(row_of), []
            for position in range(job.first, job.length):
                if len(row_of) == self.pass_tokens or tokens >= _MAX_TOKENS:
                    break
                context = job.slice(0, position + 1)
                if context not in row_of:
                    row_of[context] = len(row_of)
                    tokens += position + 1
                rows.append(row_of[context])
            if not rows:
                break
            job.done = job.first  # the tokens before that are neither computed nor reused
            wanted.append((job, job.first, np.array(rows)))
            pieces.append(Piece(job, job.first + len(rows), len(row_of) - before))
        logits = self._compute([self._ids[unpack(context)].tolist() for context in row_of])
        for chunk, spans in zip(*in_chunks(wanted, self.num_embeddings), strict=True):
            yield torch.as_tensor(logits[chunk]).detach(), spans

    def interrupt(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(lambda: self._task and self._task.cancel())

    def close(self) -> None:
        self._loop.close()

    def _compute(self, contexts: list[list[int]]) -> torch.Tensor | NDArray[Any]:
        model = self._owner()
        if model is None:
            raise ModelClosedError("the model has been collected")
        expected = len(contexts), self.num_embeddings
        result = model.compute_logits(contexts)
        if inspect.isawaitable(result):
            result = self._await(result)
        if isinstance(result, list | tuple) and result and isinstance(result[0], torch.Tensor):
            result = torch.stack(result)
        shape = getattr(result, "shape", None) or np.shape(result)
        if tuple(shape) != expected:
            raise ValueError(
                f"compute_logits must return logits of shape {expected}, not {tuple(shape)}"
            )
        return result if isinstance(result, torch.Tensor) else np.asarray(result)

    def _await(self, result: Awaitable[Any]) -> Any:
        self._task = task = asyncio.ensure_future(result, loop=self._loop)
        task.add_done_callback(lambda _: self._loop.stop())
        while not task.done():
            # Any task's exit stops the loop, even an earlier call's. Its awaiter still gets it.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                self._loop.run_forever()
        self._task = None
        return task.result()
