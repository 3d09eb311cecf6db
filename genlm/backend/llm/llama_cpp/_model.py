"""The public class of the llama.cpp backend."""

import functools
import importlib.util
import os
from collections.abc import Mapping
from typing import Any, Self

from .._checkpoints.process_state import preserved_state
from .._local.engine import ThreadEngine
from ..base import AsyncLM
from ._files import find_file
from ._settings import Settings, parse_settings


class AsyncLlamaCppLM(AsyncLM):
    """A GGUF model on llama.cpp, with automatic batching and KV reuse. Weights stay quantised.

    Args:
        model_path: A GGUF file, any of a split model's files, or a folder with one GGUF model.
        tokenizer: A Hugging Face tokenizer, or the name or folder of one. By default it is built
            from the file.
        **options: `n_gpu_layers`, `n_threads`, `n_ctx`, `n_seq_max`, `kv_dtype`,
            `prefill_step_size` and `prepack_weights` set up llama.cpp. `cache_size` and `device`,
            which is where rows are returned, are as for every backend.

    Raises:
        ImportError: If llama-cpp-python is not installed.
        ValueError: If the file can't be loaded or is not a causal language model, or if the
            tokenizer is another model's.
    """

    def __init__(
        self, model_path: str | os.PathLike[str], tokenizer: Any = None, **options: Any
    ) -> None:
        name: str = options.pop("_name", None) or os.fspath(model_path)
        settings: Settings = options.pop("_settings", None) or parse_settings(**options)
        _require_llama_cpp()
        path = find_file(os.fspath(model_path), None, {})
        with preserved_state():
            from ._log import captured_log
            from ._runner import LlamaCppRunner
            from ._tokenizer import get_tokenizer
            from ._weights import Weights

            with captured_log():
                weights = Weights(path, settings)
                runner = functools.partial(LlamaCppRunner, name, weights, settings)
                engine = functools.partial(ThreadEngine, runner, on_thread=captured_log())
                tokenizer = get_tokenizer(path, weights.tokenizer, tokenizer)
                super().__init__(tokenizer, engine, settings.common)

    @classmethod
    def from_name(
        cls,
        model_name: str | os.PathLike[str],
        gguf_file: str | None = None,
        tokenizer: Any = None,
        hub_opts: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Self:
        """Load a GGUF file from disk or from the Hugging Face hub.

        Args:
            model_name: A path as for the constructor, or the hub repository or folder that holds
                `gguf_file`.
            gguf_file: The file's name in that repository or folder.
            tokenizer: As for the constructor.
            hub_opts: Arguments for `hf_hub_download`, such as `revision` or `token`.
            **options: As for the constructor.
        """
        settings = parse_settings(**options)
        _require_llama_cpp()
        name = os.fspath(model_name)
        path = find_file(name, gguf_file, hub_opts or {})
        return cls(path, tokenizer, _name=name, _settings=settings)


def _require_llama_cpp() -> None:
    if importlib.util.find_spec("llama_cpp") is None:
        raise ImportError(
            "AsyncLlamaCppLM needs llama-cpp-python: install 'genlm-backend[llama-cpp]'"
        )
