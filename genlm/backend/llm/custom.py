"""A model of the user's own, from one batched method."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import numbers
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ._calls.options import parse_options
from ._calls.validation import check_int, pack_id_set
from ._checkpoints import special_tokens
from ._checkpoints.positions import UNLIMITED
from ._local.engine import ThreadEngine
from ._local.function_runner import FunctionRunner
from ._reduce.reduce import Indices
from ._schedule.engine import SPARE_PLACES, ModelInfo, max_rows
from ._tokens import unpack
from .base import AsyncLM

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class CustomLM(AsyncLM, ABC):
    """Subclass this and write `compute_logits`, to get every call with batching and caching.

    Args:
        tokenizer: A Hugging Face tokenizer.
        max_context_length: The most tokens that a context may have.
        end_ids: The tokens that end a generation. By default, the tokenizer's end token and those
            that `config.json` and `generation_config.json` name in its folder or repository. A
            loaded or served model's own tokenizer brings that model's.
        **options: `cache_size` and `device`, as for every backend.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        max_context_length: int | None = None,
        *,
        end_ids: int | Iterable[int] | None = None,
        **options: Any,
    ) -> None:
        limit = UNLIMITED if max_context_length is None else max_context_length
        limit = check_int(limit, "max_context_length", 1)

        def start_engine(width: int) -> ThreadEngine:
            if end_ids is None:
                ends = special_tokens.end_ids(tokenizer) | special_tokens.saved_end_ids(tokenizer)
            else:
                given = [end_ids] if isinstance(end_ids, numbers.Integral) else end_ids
                ends = set(unpack(pack_id_set(given, "end_ids", width, width)).tolist())
            runner = _CustomRunner(self, ModelInfo("custom", limit, width, end_ids=ends))
            return ThreadEngine(lambda: runner, width)

        super().__init__(tokenizer, start_engine, parse_options(**options))

    @abstractmethod
    def compute_logits(self, contexts: list[list[int]]) -> Any:
        """The logits after each context, as a tensor or array of shape `[N, len(byte_vocab)]`.

        It may be `async`, and may await other models. It runs on a thread and an event loop of this
        model's own, one call at a time. If it raises, the contexts are tried again in halves, so
        that only the callers who cause the error get it. A row that is all `-inf` is a dead end:
        no token can follow that context.

        - It gets each distinct context once, in batches of up to about a thousand. A score asks for
          one context for each token.
        - NaN or `+inf` raises `NonFiniteError`. So for a dead end, return `-inf` logits and not
          their softmax.
        - It can't use objects that are bound to your event loop.
        - Rows are cached. Call `clear_cache()` when its answers would change, unless the change is
          to a backend that it asks. If it asks a server, it relies on the server's cache alone.
        - One call may ask those backends several times, so change them between calls.
        """

    def _complete(self, info: ModelInfo) -> ModelInfo:
        return info  # its end tokens are settled, and it may know what to do with placeholders


class _CustomRunner(FunctionRunner[CustomLM]):
    users_method = "compute_logits"

    def __init__(self, model: CustomLM, info: ModelInfo) -> None:
        super().__init__(model, info)
        self.step_tokens = max_rows(info.num_embeddings) + SPARE_PLACES
        self._loop = asyncio.new_event_loop()
        self._task: asyncio.Future[object] | None = None

    def interrupt(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(lambda: self._task and self._task.cancel())

    def close(self) -> None:
        self._loop.close()

    def _compute(
        self, model: CustomLM, contexts: list[list[int]]
    ) -> Callable[[Indices], torch.Tensor]:
        expected = len(contexts), self.info.num_embeddings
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
        logits = result if isinstance(result, torch.Tensor) else np.asarray(result)
        return lambda indices: torch.as_tensor(logits[indices]).detach()

    def _await(self, result: Awaitable[object]) -> object:
        self._task = task = asyncio.ensure_future(result, loop=self._loop)
        task.add_done_callback(lambda _: self._loop.stop())
        while not task.done():
            # Any task's exit stops the loop, even an earlier call's. Its awaiter still gets it.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                self._loop.run_forever()
        self._task = None
        return task.result()
