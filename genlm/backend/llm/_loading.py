"""Loading a model on a backend given by name."""

import importlib.util
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .base import AsyncLM
from .hf import AsyncTransformer
from .llama_cpp import AsyncLlamaCppLM
from .mlx import AsyncMlxLM
from .mock import MockAsyncLM
from .vllm import AsyncVirtualLM

_LOADERS: dict[str, Callable[..., AsyncLM]] = {
    "vllm": AsyncVirtualLM.from_name,
    "hf": AsyncTransformer.from_name,
    "mlx": AsyncMlxLM.from_name,
    "mock": MockAsyncLM.from_name,
    "llama_cpp": AsyncLlamaCppLM.from_name,
}


def load_model_by_name(
    name: str | os.PathLike[str],
    backend: str | None = None,
    llm_opts: Mapping[str, Any] | None = None,
) -> AsyncLM:
    """Load a model from the Hugging Face hub, a folder or a GGUF file.

    Args:
        name: The model's name or path.
        backend: `"vllm"`, `"hf"`, `"mlx"`, `"llama_cpp"` or `"mock"`. By default llama.cpp for a
            name that ends in `.gguf` or with the option `gguf_file`, vLLM where it is installed
            and there is an accelerator for it, and transformers otherwise.
        llm_opts: Keyword arguments for that backend's `from_name`.
    """
    if backend is None:
        is_gguf = os.fspath(name).lower().endswith(".gguf") or "gguf_file" in (llm_opts or {})
        backend = "llama_cpp" if is_gguf else _default_backend()
    if backend not in _LOADERS:
        raise ValueError(f"unknown backend {backend!r}; choose one of {', '.join(_LOADERS)}")
    return _LOADERS[backend](name, **(llm_opts or {}))


def _default_backend() -> str:
    # torch names the accelerator that it was built for, present or not. vLLM cannot use MPS.
    accelerator = torch.accelerator.current_accelerator()
    usable = accelerator and accelerator.type != "mps" and torch.accelerator.is_available()
    return "vllm" if usable and importlib.util.find_spec("vllm") else "hf"


def load_with_common_options(
    name: str, backend: str | None, options: Mapping[str, Any], lora: bool
) -> AsyncLM:
    """`load_model_by_name`, with `dtype`, `revision` and `trust_remote_code` put where they go."""
    opts = dict(options)
    common: dict[str, Any] = {
        key: opts.pop(key) for key in ("dtype", "revision", "trust_remote_code") if key in opts
    }
    if backend is None and not name.endswith(".gguf") and "gguf_file" not in opts:
        backend = _default_backend()
    if backend == "vllm" and lora:
        common["enable_lora"] = True
    group = {"vllm": "engine_opts", "hf": "hf_opts", "mlx": "mlx_opts"}.get(backend or "")
    opts |= {group: common | opts.get(group, {})} if group else common
    return load_model_by_name(name, backend, opts)
