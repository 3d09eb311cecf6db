"""The public class of the MLX backend."""

import functools
import os
from collections import deque
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any, Self

from .._checkpoints.locating import end_ids
from .._checkpoints.process_state import preserved_state
from .._checkpoints.weights.pairs import WeightSource
from .._front.weight_updates import Write
from .._local.engine import ThreadEngine
from .._local.runner import LocalRunner, Settings, parse_settings
from ..base import AsyncLM
from ._thread import using_mlx


class AsyncMlxLM(AsyncLM):
    """An mlx-lm model, for Apple silicon, with automatic batching and KV reuse.

    The model object is not changed and stays usable. Rows come from the model as it was at the
    last `clear_cache()`, or else when this was made.

    Args:
        mlx_lm_model: A model from `mlx_lm.load`.
        tokenizer: Its tokenizer, from mlx-lm or from transformers.
        timeout: Ignored, with a warning.
        prefill_step_size: The most tokens in one forward pass.
        cache_size: The most rows to cache, as for every backend.
        cache_opts: Ignored, with a warning.
        **options: `kv_cache_bytes` bounds the KV state that is kept. `device` is the torch device
            where rows are returned, as for every backend.

    Attributes:
        model: The mlx-lm model, until `cleanup()`.

    Raises:
        ImportError: If mlx-lm is not installed.
    """

    def __init__(
        self,
        mlx_lm_model: Any,
        tokenizer: Any,
        timeout: float | None = None,
        prefill_step_size: int | None = None,
        cache_size: int | None = None,
        cache_opts: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        named = {
            "timeout": timeout,
            "prefill_step_size": prefill_step_size,
            "cache_size": cache_size,
            "cache_opts": cache_opts,
        }
        options |= {name: value for name, value in named.items() if value is not None}
        ends = options.pop("_end_ids", None) or end_ids(tokenizer)
        settings: Settings = options.pop("_settings", None) or parse_settings(**options)
        self.model = mlx_lm_model
        self._as_saved: dict[str, Any] = {}  # the config, if the model was loaded by name
        self._config: dict[str, Any] = {}  # the same, with the user's overrides
        self._copies: deque[Any] = deque(maxlen=1)
        with preserved_state():
            mlx_lm = _import_mlx_lm()
            from ._checkpoint import warn_of_longrope
            from ._network import MlxNetwork

            if isinstance(tokenizer, mlx_lm.tokenizer_utils.TokenizerWrapper):
                tokenizer = tokenizer._tokenizer
            self._copy_model(mlx_lm_model)
            warn_of_longrope(mlx_lm_model)
            network = functools.partial(MlxNetwork, end_ids=ends)
            runner = functools.partial(LocalRunner, network, self._copies, settings)
            engine = functools.partial(ThreadEngine, runner, on_thread=using_mlx())
            super().__init__(tokenizer, engine, settings.common)

    @classmethod
    def from_name(
        cls,
        model_name: str | os.PathLike[str],
        mlx_opts: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Self:
        """Load a model from the Hugging Face hub or a folder.

        On a CPU, a model of up to about 2 billion parameters runs in float32 unless quantised.

        Args:
            model_name: The model's name or path.
            mlx_opts: Arguments for `mlx_lm.load`, such as `revision` or `tokenizer_config`.
            **options: As for the constructor.
        """
        settings = parse_settings(**options)
        # Building a model draws from MLX's generator, of which each thread has its own.
        with preserved_state(), ThreadPoolExecutor(1) as thread:
            _import_mlx_lm()
            from ._checkpoint import load_model

            load = using_mlx()(load_model)
            loading = thread.submit(load, model_name, mlx_opts or {})
            model, tokenizer, ends, config = loading.result()
        lm = cls(model, tokenizer, _settings=settings, _end_ids=ends)
        lm._as_saved = config
        lm._config = config | dict((mlx_opts or {}).get("model_config") or {})
        return lm

    def clear_kv_cache(self) -> None:
        """Drop all KV state, and compute later rows with the model as it is now."""
        if (model := self.model) is not None:
            self._copy_model(model)
        super().clear_kv_cache()

    def cleanup(self) -> None:
        """Stop the engine and let go of the model. Later calls raise `ModelClosedError`."""
        super().cleanup()
        self.model = None

    def _prepare_update(self, source: WeightSource) -> Write:
        from ._weights import prepare_update

        write = prepare_update(self.model, source, self._config, self._as_saved)
        return functools.partial(self._engine.call, write)

    def _copy_model(self, model: Any) -> None:
        from ._module_copy import copy_modules
        from ._network import logits_if_patched

        self._copies.append((copy_modules(model), logits_if_patched(model)))


def _import_mlx_lm() -> ModuleType:
    try:
        import mlx_lm
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in ("mlx", "mlx_lm"):
            raise
        raise ImportError("AsyncMlxLM needs mlx-lm: install 'genlm-backend[mlx]'") from error
    module: ModuleType = mlx_lm
    return module
