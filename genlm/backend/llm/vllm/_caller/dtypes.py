"""Chooses the dtype that a model runs in on vLLM, and keeps float32 from being rounded to TF32."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from ..._calls.rounding import Precision
from ..._checkpoints.load_options import dtype_name
from ..._checkpoints.precision import use_float32_on_cpu

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

_FLOAT32_HEAD_DEVICES = {"cuda"}  # on others, vLLM would convert the whole head in every step
_NO_TF32 = {"TRITON_F32_DEFAULT": "ieee", "NVIDIA_TF32_OVERRIDE": "0"}
_FOR_RAY = "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"


def dtype_options(model: ModelConfig, opts: Mapping[str, Any], on_cpu: bool) -> dict[str, str]:
    """The engine arguments for the dtype from `choose_dtype`, and for kernels that take it."""
    options = {"dtype": choose_dtype(model, opts, on_cpu)}
    is_chosen = opts.get("moe_backend", "auto") != "auto" or opts.get("kernel_config")
    if options["dtype"] == "float32" and model.is_moe and not (on_cpu or is_chosen):
        # On newer GPUs vLLM would pick FlashInfer's kernels for bfloat16, whatever the dtype.
        options["moe_backend"] = "triton"
    return options


def choose_dtype(model: ModelConfig, opts: Mapping[str, Any], on_cpu: bool) -> str:
    """The user's dtype, or else the checkpoint's, or float32 for a small model on a CPU.

    Left to itself, vLLM would round a checkpoint to whichever dtype it prefers. This raises
    `ValueError` instead, if vLLM cannot run the one that is due.

    Args:
        model: The model's config under `dtype="auto"`.
        opts: The user's engine arguments.
        on_cpu: Whether the engine runs on a CPU.
    """
    from .._internals import caller

    def obstacle(dtype: torch.dtype) -> str | None:
        return _why_not_on_cpu(model, dtype) if on_cpu else _why_not_on_gpu(model, opts, dtype)

    asked = dtype_name(opts.get("dtype") or "auto")
    if asked != "auto":
        if why := obstacle(getattr(torch, asked)):
            raise ValueError(f"vLLM cannot run this model in {asked}: {why}; {_remedy(model)}")
        return asked
    saved = caller.checkpoint_dtype(model)
    if (
        on_cpu
        and not opts.get("dtype")
        and not obstacle(torch.float32)
        and (saved == torch.float32 or use_float32_on_cpu(_estimate_parameters(model), saved))
    ):
        return "float32"
    why = obstacle(saved)
    if saved == torch.float32 and not on_cpu and (model.quantization or is_recurrent(model)):
        why = why or "not all of its GPU kernels for quantised or recurrent layers take that"
    if saved not in (torch.float32, model.dtype):  # as for bfloat16 on an old GPU
        why = why or "it would not use that for this model on this device"
    if why:
        raise ValueError(
            f"this checkpoint is in {dtype_name(saved)}, but vLLM would round it: {why}; "
            f"{_remedy(model)}"
        )
    return dtype_name(saved)


def is_recurrent(model: ModelConfig) -> bool:
    return bool(model.is_hybrid or model.is_attention_free)


def use_float32_head(config: VllmConfig) -> None:
    """Spare a half-precision model's logits their rounding, unless a `head_dtype` is chosen."""
    model = config.model_config
    settings = model.hf_config, model.hf_text_config
    if (
        config.device_config.device_type in _FLOAT32_HEAD_DEVICES
        and model.dtype.itemsize == 2
        and not model.quantization  # vLLM refuses this for a quantised head
        and os.environ.get("VLLM_BATCH_INVARIANT", "0") == "0"  # 0.32 has no such product for it
        and all(getattr(each, "head_dtype", None) is None for each in settings)
    ):
        for each in settings:
            each.head_dtype = "float32"


def precision_of(config: VllmConfig) -> Precision:
    """How coarse the arithmetic of an engine with this config is."""
    model, cache = config.model_config, config.cache_config
    stored = {cache.cache_dtype, cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype}
    if model.dtype.itemsize < 4 or model.quantization or stored - {"auto", "float32"}:
        return Precision.LOW
    on_cpu = config.device_config.device_type == "cpu"
    return Precision.FLOAT32 if on_cpu or not _asks_for_tf32() else Precision.MIXED


def float32_environment(dtype: object) -> dict[str, str]:
    """Keep a GPU from multiplying a float32 model's numbers in TF32, which has 10 of their 23 bits.

    vLLM sees to torch's products. These are for Triton's kernels and NVIDIA's libraries.
    Half-precision models are spared them, as they would only be slower.
    """
    if dtype_name(dtype) != "float32" or _asks_for_tf32():
        return {}
    return _NO_TF32 | {_FOR_RAY: ",".join(filter(None, [os.environ.get(_FOR_RAY), *_NO_TF32]))}


def _asks_for_tf32() -> bool:
    exact = _NO_TF32 | {"VLLM_FLOAT32_MATMUL_PRECISION": "highest"}
    return any(os.environ.get(name, value) != value for name, value in exact.items())


def _why_not_on_cpu(model: ModelConfig, dtype: torch.dtype) -> str | None:
    if _has_gated_delta(model) and dtype != torch.bfloat16:
        return "its CPU kernels for gated delta layers take only bfloat16"
    settings = getattr(model.hf_config, "quantization_config", None) or {}
    if settings.get("format") == "pack-quantized" and dtype == torch.float32:
        # The method declares float32, but it runs GPTQ's kernel.
        return "its CPU kernel for packed weights takes only half precision"
    return _why_not_quantised(model, dtype)


def _why_not_on_gpu(model: ModelConfig, opts: Mapping[str, Any], dtype: torch.dtype) -> str | None:
    needs_half = {
        "LoRA (enable_lora)": opts.get("enable_lora"),
        "latent attention": model.use_mla,
        "gated delta layers": _has_gated_delta(model),
    }
    if dtype == torch.float32 and (part := next(filter(needs_half.get, needs_half), None)):
        return f"its GPU kernels for {part} take only half precision"
    if not getattr(model.hf_config, "quantization_config", None):
        return None  # vLLM checks the other methods, for which it may have to fetch files
    return _why_not_quantised(model, dtype)


def _why_not_quantised(model: ModelConfig, dtype: torch.dtype) -> str | None:
    from .._internals import caller

    if not model.quantization or dtype in (dtypes := caller.activation_dtypes(model)):
        return None
    return f"its {model.quantization} kernels take only {' and '.join(map(dtype_name, dtypes))}"


def _has_gated_delta(model: ModelConfig) -> bool:
    return hasattr(model.hf_text_config, "linear_num_value_heads")


def _remedy(model: ModelConfig) -> str:
    usable = torch.bfloat16 if _has_gated_delta(model) else model.dtype
    return (
        f"choose another with an option such as dtype={dtype_name(usable)!r}, or use backend='hf'"
    )


def _estimate_parameters(model: ModelConfig) -> int:
    """Estimate the parameters from the config, as if it were a Llama or a mixture of experts."""
    config, hidden = model.hf_text_config, model.get_hidden_size()
    heads = getattr(config, "num_attention_heads", 0) + model.get_total_num_kv_heads()
    inner = getattr(config, "moe_intermediate_size", 0) or getattr(config, "intermediate_size", 0)
    if not isinstance(inner, int) or not inner:
        inner = 8 * hidden // 3
    layer = 2 * heads * model.get_head_size() + 3 * inner * max(model.get_num_experts(), 1)
    return int(hidden * (model.get_total_num_hidden_layers() * layer + model.get_vocab_size()))
