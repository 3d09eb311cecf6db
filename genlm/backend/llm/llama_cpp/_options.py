"""The options of the llama.cpp backend."""

from typing import Any, NamedTuple

import torch

from .._calls.options import Options, parse_options
from .._calls.validation import check_int

MAX_CELLS = 1 << 24
MAX_SEQUENCES = 256  # llama.cpp's LLAMA_MAX_SEQ
KV_TYPES = {"float32": 0, "float16": 1}  # ggml's numbers


class LlamaCppOptions(NamedTuple):
    """None stands for a default that depends on the model."""

    common: Options
    n_gpu_layers: int
    n_threads: int
    n_ctx: int | None
    n_seq_max: int | None
    kv_dtype: str | None
    prefill_step_size: int
    prepack_weights: bool


def parse_llama_cpp_options(
    n_gpu_layers: int = -1,
    n_threads: int | None = None,
    n_ctx: int | None = None,
    n_seq_max: int | None = None,
    kv_dtype: str | None = None,
    prefill_step_size: int = 512,
    prepack_weights: bool = True,
    **others: Any,
) -> LlamaCppOptions:
    if kv_dtype not in (None, *KV_TYPES):
        raise ValueError(f"kv_dtype must be 'float32' or 'float16', not {kv_dtype!r}")
    # The upper bounds are there since ctypes wraps large values around, and llama.cpp aborts.
    threads = torch.get_num_threads() if n_threads is None else n_threads
    return LlamaCppOptions(
        parse_options(**others),
        check_int(n_gpu_layers, "n_gpu_layers", -1, 1 << 30),
        check_int(threads, "n_threads", 1, 512),
        None if n_ctx is None else check_int(n_ctx, "n_ctx", 2, MAX_CELLS),
        None if n_seq_max is None else check_int(n_seq_max, "n_seq_max", 1, MAX_SEQUENCES),
        kv_dtype,
        check_int(prefill_step_size, "prefill_step_size", 1, 1 << 16),
        bool(prepack_weights),
    )
