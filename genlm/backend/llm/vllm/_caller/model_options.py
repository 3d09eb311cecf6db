"""The defaults for vLLM that depend on the model: its dtype, its KV layout and its cache's size."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .dtypes import dtype_options, is_recurrent
from .rope import yarn_overrides

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

_GIB = 1 << 30
_CPU_KV_TOKENS = 1 << 16
_MAX_RECURRENT_SEQUENCES = 256  # vLLM captures no CUDA graphs unless each has a block of state


def options_for_model(
    args: dict[str, object], users: Mapping[str, Any], on_cpu: bool, by_token: bool
) -> dict[str, object]:
    """The engine arguments to change for this model. `users` are those that the user chose."""
    from .._internals import caller

    model = caller.model_config(args | {"max_model_len": -1, "dtype": "auto"})
    options: dict[str, object] = {}
    if model.is_multimodal_model:
        options["language_model_only"] = True  # contexts are text, so spare the other towers
    if is_recurrent(model) and not on_cpu:
        tokens = users.get("max_num_batched_tokens") or _MAX_RECURRENT_SEQUENCES
        options["max_num_seqs"] = min(_MAX_RECURRENT_SEQUENCES, tokens)
    options = {name: value for name, value in options.items() if name not in users}
    options |= dtype_options(model, users, on_cpu)
    if by_token and is_recurrent(model):
        options["enable_prefix_caching"] = False  # so that each sequence's state is in one block
    elif by_token and _pages_differ(model, args) and "disable_hybrid_kv_cache_manager" not in users:
        # The manager would even them out with blocks of different lengths. Other models keep it,
        # since without it windowed and full layers form one group, which FlashInfer refuses.
        options["disable_hybrid_kv_cache_manager"] = True
    options |= attention_temperature_options(model, users)
    if overrides := yarn_overrides(model, args.get("hf_overrides")):
        options["hf_overrides"] = overrides
    return options


def attention_temperature_options(
    model: ModelConfig, users: Mapping[str, Any]
) -> dict[str, object]:
    """Make vLLM follow Llama 4's `attn_temperature_tuning`. It would go by `max_model_len`."""
    if (tuning := getattr(model.hf_text_config, "attn_temperature_tuning", None)) is None:
        return {}
    given = users.get("override_generation_config") or {}
    return {"override_generation_config": {"attn_temperature_tuning": tuning, **given}}


def cpu_kv_bytes(config: VllmConfig, max_model_len: int | None) -> int:
    """The KV cache's size on a CPU, where vLLM's own default is nearly all of the memory."""
    import psutil

    model, parallel = config.model_config, config.parallel_config
    heads = model.get_num_layers(parallel) * model.get_num_kv_heads(parallel)
    per_token = 2 * heads * model.get_head_size() * model.dtype.itemsize
    wanted = min(max(per_token * _CPU_KV_TOKENS, _GIB // 16), 2 * _GIB)
    if is_recurrent(model):
        wanted = 4 * _GIB  # every context has a state of its own, and keeps its parent's
    needed = per_token * ((max_model_len or 0) + 2 * config.cache_config.block_size)
    if model.get_sliding_window():
        needed *= 1.5  # at most, as vLLM pads its groups of layers to one size
    return int(max(min(wanted, psutil.virtual_memory().available // 4), needed))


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
