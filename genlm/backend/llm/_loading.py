"""Loading a model on a backend given by name."""

import importlib.util
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ._checkpoints.gguf.files import is_gguf
from ._checkpoints.locating import load_tokenizer
from ._served.address import is_address
from .base import AsyncLM
from .hf import AsyncTransformer
from .llama_cpp import AsyncLlamaCppLM
from .mlx import AsyncMlxLM
from .mock import MockAsyncLM
from .remote import RemoteLM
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
    llm_opts: Mapping[str, object] | None = None,
) -> AsyncLM:
    """Load a model from the Hugging Face hub, a folder or a GGUF file, or connect to a server.

    Args:
        name: The model's name or path, or the address that `serve` printed. An address gives a
            `RemoteLM`, whatever the `backend`.
        backend: `"vllm"`, `"hf"`, `"mlx"`, `"llama_cpp"` or `"mock"`. By default llama.cpp for a
            GGUF file, a folder with no other weights, or with the option `gguf_file`; vLLM where
            it is installed and there is an accelerator for it; and transformers otherwise.
        llm_opts: Keyword arguments for that backend's `from_name`.
    """
    if is_address(name):
        return RemoteLM(str(name), **(llm_opts or {}))  # type: ignore[arg-type]
    if backend is None:
        backend = _choose_backend(name, llm_opts or {})
    if backend not in _LOADERS:
        raise ValueError(f"unknown backend {backend!r}; choose one of {', '.join(_LOADERS)}")
    return _LOADERS[backend](name, **(llm_opts or {}))


def _choose_backend(name: str | os.PathLike[str], opts: Mapping[str, Any]) -> str:
    if "gguf_file" in (opts.get("hf_opts") or ()):
        return "hf"
    if opts.keys() & {"hf_opts", "engine_opts"} and os.path.isdir(os.path.expanduser(name)):
        return _default_backend()  # its checkpoint may be in a subfolder
    return "llama_cpp" if "gguf_file" in opts or is_gguf(name) else _default_backend()


def _default_backend() -> str:
    # Without an accelerator, torch names the one that it was built for, and torch 2.6 raises.
    accelerator = torch.accelerator.is_available() and torch.accelerator.current_accelerator()
    usable = accelerator and accelerator.type != "mps"  # which vLLM cannot use
    return "vllm" if usable and importlib.util.find_spec("vllm") else "hf"


def load_with_common_options(
    name: str | os.PathLike[str], backend: str | None, options: Mapping[str, Any], lora: bool
) -> AsyncLM:
    """`load_model_by_name`, with `dtype`, `revision` and `trust_remote_code` put where they go."""
    if is_address(name):
        return load_model_by_name(name, None, options)
    opts = dict(options)
    common: dict[str, Any] = {
        key: opts.pop(key) for key in ("dtype", "revision", "trust_remote_code") if key in opts
    }
    if backend is None:
        backend = _choose_backend(name, opts)
    if backend == "vllm" and lora:
        common["enable_lora"] = True
    if backend == "hf" and "gguf_file" in opts:
        common["gguf_file"] = opts.pop("gguf_file")
    if backend == "llama_cpp":
        opts |= _for_llama_cpp(opts, **common)
    elif group := {"vllm": "engine_opts", "hf": "hf_opts", "mlx": "mlx_opts"}.get(backend):
        opts[group] = common | opts.get(group, {})
    else:
        opts |= common
    return load_model_by_name(name, backend, opts)


def _for_llama_cpp(
    opts: Mapping[str, Any],
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    trust_remote_code: bool | None = None,
) -> dict[str, object]:
    """The options that stand for the common ones. A GGUF file has no code, but a tokenizer may."""
    if dtype not in (None, "auto"):
        raise ValueError(
            f"backend='llama_cpp' keeps a GGUF file's weights as they are, and not as {dtype}: "
            "leave dtype out, or convert them with backend='hf'"
        )
    added: dict[str, object] = {}
    if revision is not None:
        added["hub_opts"] = {"revision": revision, **(opts.get("hub_opts") or {})}
    if trust_remote_code and isinstance(tokenizer := opts.get("tokenizer"), str | os.PathLike):
        added["tokenizer"] = load_tokenizer(tokenizer, trust_remote_code=True)
    return added
