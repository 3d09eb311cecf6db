"""A model without weights, for testing samplers."""

import warnings
import weakref
import zlib
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch

from ._checkpoints.locating import load_tokenizer
from ._front.options import parse_options
from ._local.engine import Chunks, Piece, Runner, ThreadEngine
from ._seam.engine import HEADROOM, MAX_QUERIES, Description
from ._seam.jobs import Job
from ._seam.reduce import Span
from ._seam.tokens import pack, unpack
from .base import AsyncLM
from .errors import ModelClosedError

_ROW_CALLS = [f"{a}next_token_logprobs{b}" for a in ("", "batch_") for b in ("", "_sync")]


class MockAsyncLM(AsyncLM):
    """Gives arbitrary rows that depend on the context alone. It accepts empty contexts.

    To choose the rows, override `_get_logprobs(token_ids)`. It may return a short row, which is
    padded with `-inf`, and may use `self._rng`, a NumPy `RandomState`. For a model that is not
    a test double, use `CustomLM`.

    Args:
        tokenizer: A Hugging Face tokenizer.
        **options: `cache_size` and `device`, as for every backend.
    """

    def __init__(self, tokenizer: Any, **options: Any) -> None:
        self._warn_of_overrides()
        self._rng = np.random.RandomState(0)
        owner = weakref.ref(self)  # the engine's thread must not keep the model alive
        super().__init__(
            tokenizer,
            lambda width: ThreadEngine(lambda: _MockRunner(owner, width), width),
            parse_options(**options),
        )

    @classmethod
    def from_name(cls, model_name: str, **options: Any) -> Self:
        """Load only the tokenizer of a model."""
        checked = parse_options(**options)
        return cls(load_tokenizer(model_name), **vars(checked))

    def _warn_of_overrides(self) -> None:
        changed = [
            name for name in _ROW_CALLS if getattr(type(self), name) is not getattr(AsyncLM, name)
        ]
        if changed and type(self)._get_logprobs is MockAsyncLM._get_logprobs:
            warnings.warn(
                f"{type(self).__name__} overrides {changed[0]}, but score, the draws and the other "
                "calls still give the mock's random rows; subclass CustomLM instead",
                stacklevel=3,
            )

    def _get_logprobs(self, token_ids: list[int]) -> torch.Tensor:
        self._rng.seed(zlib.crc32(pack(token_ids)))
        logits = self._rng.rand(len(self.byte_vocab)).astype(np.float32)
        return torch.from_numpy(logits).log_softmax(-1)


class _MockRunner(Runner):
    max_context_length = 1 << 20
    allows_empty_context = True
    pass_tokens = MAX_QUERIES + HEADROOM
    users_method = "_get_logprobs"

    def __init__(self, owner: Callable[[], MockAsyncLM | None], width: int) -> None:
        self.num_embeddings = width
        self._owner = owner

    def describe(self) -> Description:
        return Description("mock", "", "float32", "cpu", "none")

    def forward(self, jobs: list[Job], pieces: list[Piece]) -> Chunks:
        model = self._owner()
        if model is None:
            raise ModelClosedError("the model has been collected")
        room = self.pass_tokens
        for job in jobs:
            if not (count := min(job.length - job.first, room)):
                break
            job.done = job.first  # the tokens before that are neither computed nor reused
            pieces.append(Piece(job, job.first + count, count))
            room -= count
        for job, stop, _ in pieces:
            ids = unpack(job.tokens).tolist()
            for position in range(job.first, stop):
                row = torch.as_tensor(model._get_logprobs(ids[: position + 1]))
                yield row[None], [Span(job, position, position + 1, 0)]
