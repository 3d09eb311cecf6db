"""Loading a model on a backend given by name."""

import importlib.util
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ._checkpoints.gguf.files import is_gguf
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
        llm_opts: Keyword arguments for that backend's `from_name`. All of them take those below.
            If a backend's own group, such as `hf_opts`, has one of them too, the two must agree.

    Other parameters:
        dtype: A name such as `"bfloat16"`, a `torch.dtype`, or `"auto"` for the checkpoint's. By
            default it is the checkpoint's, but float32 on a CPU up to about 2 billion parameters.
            For llama.cpp or a server, it must be the one that the model has.
        revision: A branch, tag or commit on the hub.
        trust_remote_code: Run the code that comes with the model or its tokenizer.
        max_context_length: The most tokens in a context. It is cut, with a warning, to what the
            model and the backend take.
        cache_size: The rows in the row cache: by default as many as fit in 256 MiB, and at most
            4,096. `0` turns it off.
        max_input_bytes: The room for images and soft prompts, by default 1 GiB. A position takes
            its embedding's bytes in the model's dtype, and 128 more.
        device: Where returned tensors go, by default the CPU. It does not place the model.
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
