"""The defaults for vLLM that depend on the model: its dtype, its KV layout and its cache's size."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from ..._checkpoints.precision import use_float32_on_cpu
from ..._front.rounding import Precision
from .rope import yarn_overrides

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

_GIB = 1 << 30
_CPU_KV_TOKENS = 1 << 16
_MAX_RECURRENT_SEQUENCES = 256  # vLLM captures no CUDA graphs unless each has a block of state
_FLOAT32_HEAD_DEVICES = {"cuda"}  # on others, vLLM would convert the whole head in every step
_NO_TF32 = {"TRITON_F32_DEFAULT": "ieee", "NVIDIA_TF32_OVERRIDE": "0"}


def options_for_model(
    args: dict[str, object], users: Mapping[str, Any], on_cpu: bool, by_token: bool
) -> dict[str, object]:
    """The engine arguments to change for this model. `users` are those that the user chose."""
    from .._internals import caller

    choose_dtype = on_cpu and "dtype" not in users
    as_saved = {"max_model_len": -1} | ({"dtype": "auto"} if choose_dtype else {})
    model = caller.model_config(args | as_saved)
    options: dict[str, object] = {}
    if choose_dtype:
        options["dtype"] = _cpu_dtype(model)
    if model.is_multimodal_model:
        options["language_model_only"] = True  # contexts are text, so spare the other towers
    if _is_recurrent(model) and not on_cpu:
        tokens = users.get("max_num_batched_tokens") or _MAX_RECURRENT_SEQUENCES
        options["max_num_seqs"] = min(_MAX_RECURRENT_SEQUENCES, tokens)
    options = {name: value for name, value in options.items() if name not in users}
    if by_token and _is_recurrent(model):
        options["enable_prefix_caching"] = False  # so that each sequence's state is in one block
    elif by_token and _pages_differ(model, args) and "disable_hybrid_kv_cache_manager" not in users:
        # The manager would even them out with blocks of different lengths. Other models keep it,
        # since without it windowed and full layers form one group, which FlashInfer refuses.
        options["disable_hybrid_kv_cache_manager"] = True
    if overrides := yarn_overrides(model, args.get("hf_overrides")):
        options["hf_overrides"] = overrides
    return options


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


def cpu_kv_bytes(config: VllmConfig, max_model_len: int | None) -> int:
    """The KV cache's size on a CPU, where vLLM's own default is nearly all of the memory."""
    import psutil

    model, parallel = config.model_config, config.parallel_config
    heads = model.get_num_layers(parallel) * model.get_num_kv_heads(parallel)
    per_token = 2 * heads * model.get_head_size() * model.dtype.itemsize
    wanted = min(max(per_token * _CPU_KV_TOKENS, _GIB // 16), 2 * _GIB)
    if _is_recurrent(model):
        wanted = 4 * _GIB  # every context has a state of its own, and keeps its parent's
    needed = per_token * ((max_model_len or 0) + 2 * config.cache_config.block_size)
    if model.get_sliding_window():
        needed *= 1.5  # at most, as vLLM pads its groups of layers to one size
    return int(max(min(wanted, psutil.virtual_memory().available // 4), needed))


def precision_of(config: VllmConfig) -> Precision:
    """How coarse the arithmetic of an engine with this config is."""
    model, cache = config.model_config, config.cache_config
    stored = {cache.cache_dtype, cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype}
    if model.dtype.itemsize < 4 or model.quantization or stored - {"auto", "float32"}:
        return Precision.LOW
    on_cpu = config.device_config.device_type == "cpu"
    return Precision.FLOAT32 if on_cpu or not _asks_for_tf32() else Precision.MIXED


def float32_environment(opts: Mapping[str, object]) -> dict[str, str]:
    """Keep a GPU from multiplying a float32 model's numbers in TF32, which has 10 of their 23 bits.

    vLLM sees to torch's products. These are for Triton's kernels and NVIDIA's libraries.
    Half-precision models are spared them, as they would only be slower.
    """
    if opts.get("dtype") not in ("float32", "float", torch.float32) or _asks_for_tf32():
        return {}
    return _NO_TF32 | {"VLLM_RAY_EXTRA_ENV_VARS_TO_COPY": ",".join(_NO_TF32)}


def _asks_for_tf32() -> bool:
    exact = _NO_TF32 | {"VLLM_FLOAT32_MATMUL_PRECISION": "highest"}
    return any(os.environ.get(name, value) != value for name, value in exact.items())


def _is_recurrent(model: ModelConfig) -> bool:
    return bool(model.is_hybrid or model.is_attention_free)


def _pages_differ(model: ModelConfig, args: Mapping[str, object]) -> bool:
    """Whether a token's KV takes more bytes in some layers than in others, as in Gemma 4."""
    layers = [model.model_arch_config[i] for i in range(model.get_total_num_hidden_layers())]
    config = model.hf_text_config
    return (
        len({layer.head_size * layer.total_num_kv_heads for layer in layers}) > 1
        or bool(args.get("kv_cache_dtype_skip_layers"))
        or any(  # as in MiMo-V2
            getattr(config, f"swa_{name}") not in (None, getattr(config, name, None))
            for name in ("num_key_value_heads", "head_dim", "v_head_dim")
            if hasattr(config, f"swa_{name}")
        )
    )


def _cpu_dtype(model: ModelConfig) -> str:
    config = model.hf_text_config
    if hasattr(config, "linear_num_value_heads"):
        warnings.warn(
            "this model runs in bfloat16, which rounds its rows: vLLM's CPU kernels for gated "
            "delta layers take nothing else. For float32, use backend='hf'",
            stacklevel=2,
        )
        return "bfloat16"
    saved = config.dtype or model.hf_config.dtype
    if model.quantization and torch.float32 not in (dtypes := _quantised_cpu_dtypes(model)):
        return str(saved if saved in dtypes else torch.bfloat16).removeprefix("torch.")
    is_half = saved in (torch.float16, torch.bfloat16)
    keep = is_half and not use_float32_on_cpu(_estimate_parameters(model), saved)
    return "auto" if keep else "float32"


def _quantised_cpu_dtypes(model: ModelConfig) -> list[torch.dtype]:
    from .._internals import caller

    settings = getattr(model.hf_config, "quantization_config", None) or {}
    if settings.get("format") == "pack-quantized":  # it declares float32, but runs GPTQ's kernel
        return [torch.float16, torch.bfloat16]
    return caller.activation_dtypes(model)


def _estimate_parameters(model: ModelConfig) -> int:
    """Estimate the parameters from the config, as if it were a Llama or a mixture of experts."""
    config, hidden = model.hf_text_config, model.get_hidden_size()
    heads = getattr(config, "num_attention_heads", 0) + model.get_total_num_kv_heads()
    inner = getattr(config, "moe_intermediate_size", 0) or getattr(config, "intermediate_size", 0)
    if not isinstance(inner, int) or not inner:
        inner = 8 * hidden // 3
    layer = 2 * heads * model.get_head_size() + 3 * inner * max(model.get_num_experts(), 1)
    return int(hidden * (model.get_total_num_hidden_layers() * layer + model.get_vocab_size()))
