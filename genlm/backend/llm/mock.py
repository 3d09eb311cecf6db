"""A model without weights, for testing samplers."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from ._calls.options import parse_options
from ._checkpoints.load_options import take_load_options, without_dtype
from ._checkpoints.locating import load_tokenizer
from ._checkpoints.positions import UNLIMITED
from ._checkpoints.special_tokens import end_ids
from ._local.engine import ThreadEngine
from ._local.function_runner import FunctionRunner
from ._reduce.reduce import Indices
from ._schedule.engine import MAX_QUERIES, SPARE_PLACES, ModelInfo
from ._tokens import pack
from .base import AsyncLM
from .remote import accepts_address

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BLOCKING = [name for name in vars(AsyncLM) if name.endswith("_sync")]
_CALLS = [*(name.removesuffix("_sync") for name in _BLOCKING), *_BLOCKING]


class MockAsyncLM(AsyncLM):
    """Gives arbitrary rows that depend on the context alone. It accepts empty contexts.

    To choose the rows, override `_get_logprobs(token_ids)`. It may return a short row, which is
    padded with `-inf`, and may use `self._rng`, a NumPy `RandomState`. For a model that is not
    a test double, use `CustomLM`.

    Args:
        tokenizer: A Hugging Face tokenizer.
        **options: `cache_size` and `device`, as for every backend.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, **options: Any) -> None:
        self._refuse_calls_that_would_disagree()
        self._rng = np.random.RandomState(0)

        def start_engine(width: int) -> ThreadEngine:
            runner = _MockRunner(
                self, ModelInfo("mock", UNLIMITED, width, allows_empty_context=True)
            )
            return ThreadEngine(lambda: runner, width)

        super().__init__(tokenizer, start_engine, parse_options(**options))

    @classmethod
    @accepts_address
    def from_name(cls, model_name: str, **options: Any) -> Self:
        """Load only the tokenizer of a model. `dtype` changes nothing, as there are no weights."""
        where = without_dtype(take_load_options(options))
        checked = {k: v for k, v in vars(parse_options(**options)).items() if k in options}
        return cls(load_tokenizer(model_name, **where), **checked)

    def _complete(self, info: ModelInfo) -> ModelInfo:
        """It reads placeholders, since a sampler draws those from its rows like any other token."""
        return info._replace(end_ids=end_ids(self.tokenizer))

    def _refuse_calls_that_would_disagree(self) -> None:
        """If a subclass has rows of its own in one call, the others must not give random ones."""
        own = [n for n in _CALLS if getattr(type(self), n) is not getattr(AsyncLM, n)]
        rows = [name for name in own if "next_token_logprobs" in name]
        if not rows or type(self)._get_logprobs is not MockAsyncLM._get_logprobs:
            return
        message = (
            f"{type(self).__name__} overrides {rows[0]}, but this call would give the mock's "
            "random rows; override _get_logprobs, or subclass CustomLM"
        )

        def refuse(*args: object, **kwargs: object) -> NoReturn:
            raise TypeError(message)

        vars(self).update({name: refuse for name in _CALLS if name not in own})

    def _get_logprobs(self, token_ids: list[int]) -> torch.Tensor:
        self._rng.seed(zlib.crc32(pack(token_ids)))
        logits = self._rng.rand(len(self.byte_vocab)).astype(np.float32)
        return torch.from_numpy(logits).log_softmax(-1)


class _MockRunner(FunctionRunner[MockAsyncLM]):
    step_tokens = MAX_QUERIES + SPARE_PLACES
    users_method = "_get_logprobs"

    def _compute(
        self, model: MockAsyncLM, contexts: list[list[int]]
    ) -> Callable[[Indices], torch.Tensor]:
        def logits(indices: Indices) -> torch.Tensor:
            rows = [torch.as_tensor(model._get_logprobs(contexts[i])).float() for i in indices]
            return pad_sequence(rows, batch_first=True, padding_value=-torch.inf)

        return logits
