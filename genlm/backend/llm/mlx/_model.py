"""The public class of the MLX backend."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Self

from .._calls.weight_updates import Write
from .._checkpoints.load_options import nest, take_load_options, without_dtype
from .._checkpoints.process_state import preserved_state, require_module
from .._checkpoints.special_tokens import end_ids
from .._checkpoints.weights.pairs import WeightSource
from .._local.runner import parse_local_options
from .._local_lm import _LocalLM
from ..remote import accepts_address

if TYPE_CHECKING:
    from mlx import nn
    from mlx_lm.tokenizer_utils import TokenizerWrapper
    from transformers import PreTrainedTokenizerBase


class AsyncMlxLM(_LocalLM):
    """An mlx-lm model, for Apple silicon, with automatic batching and KV reuse.

    The model object is not changed and stays usable. Later calls follow changes to its
    weights and modules. Call `clear_cache()` after a write that MLX does not count, as through
    NumPy, or a change to a value that a patch reads in one of the ways that `AsyncTransformer`
    lists.

    Rows follow the model's config as on transformers, also where mlx-lm alone ignores RoPE
    settings, windows or activations. The config is read beside the tokenizer's files, or else only
    what mlx-lm kept of it. MLX's wired-memory limit is raised while the model is loaded.

    Args:
        mlx_lm_model: A model from `mlx_lm.load`.
        tokenizer: Its tokenizer, from mlx-lm or from transformers.
        **options: `kv_cache_bytes` and `prefill_step_size` are as for `AsyncTransformer`, with
            steps of 2,048 tokens by default. `cache_size` and `device`, which is the torch device
            where rows are returned, are as for every backend.

    Attributes:
        model: The mlx-lm model, until `cleanup()`.

    Raises:
        ImportError: If mlx-lm is not installed.
    """

    def __init__(
        self,
        mlx_lm_model: nn.Module,
        tokenizer: TokenizerWrapper | PreTrainedTokenizerBase,
        **options: Any,
    ) -> None:
        parsed = parse_local_options(**options)
        self._config: dict[str, Any] = {}  # `_as_saved`, with the user's overrides
        _require_mlx_lm()
        with preserved_state():
            from mlx_lm.tokenizer_utils import TokenizerWrapper

            from ._checkpoint import find_config
            from ._follower import MlxFollower

            own = tokenizer._tokenizer if isinstance(tokenizer, TokenizerWrapper) else tokenizer
            follower = MlxFollower(mlx_lm_model, end_ids(tokenizer), find_config(mlx_lm_model, own))
            super().__init__(follower, own, parsed, _using_mlx())

    @classmethod
    @accepts_address
    def from_name(
        cls,
        model_name: str | os.PathLike[str],
        mlx_opts: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Self:
        """Load a model from the Hugging Face hub or a folder.

        On a CPU, a model of up to about 2 billion parameters runs in float32 unless quantised.
        A LoRA adapter in its folder or repository is applied.

        Args:
            model_name: The model's name or path.
            mlx_opts: Arguments for `mlx_lm.load`, such as `revision` or `tokenizer_config`.
            **options: Those of `load_model_by_name`, and of the constructor.
        """
        common = take_load_options(options)
        parse_local_options(**options)  # to fail before anything is loaded
        _require_mlx_lm()
        # Building a model draws from MLX's generator, of which each thread has its own.
        with preserved_state(), ThreadPoolExecutor(1) as thread:
            from ._checkpoint import load_model

            load = _using_mlx()(load_model)
            opts = nest(without_dtype(common), "mlx_opts", mlx_opts)
            loading = thread.submit(load, model_name, opts, common.get("dtype"))
            model, tokenizer, config = loading.result()
        lm = cls(model, tokenizer, **options)
        lm._as_saved = config
        lm._config = config | dict((mlx_opts or {}).get("model_config") or {})
        return lm

    def _prepare_update(self, source: WeightSource) -> Write:
        from ._weights import prepare_update

        write = prepare_update(self.model, source, self._config, self._as_saved)
        return functools.partial(self._engine.call, write)


def _require_mlx_lm() -> None:
    for module in ("mlx_lm", "mlx"):
        require_module(module, "AsyncMlxLM needs mlx-lm: install 'genlm-backend[mlx]'")


@contextlib.contextmanager
def _using_mlx() -> Iterator[None]:
    """Keep the weights wired, as mlx-lm does while it generates, and clear the thread's streams."""
    import mlx.core as mx

    with contextlib.ExitStack() as stack:
        stack.callback(mx.clear_streams)
        if mx.metal.is_available():
            before = mx.set_wired_limit(int(mx.device_info()["max_recommended_working_set_size"]))
            stack.callback(mx.set_wired_limit, before)
            stack.callback(mx.synchronize)  # the limit must not change under running work
        yield
