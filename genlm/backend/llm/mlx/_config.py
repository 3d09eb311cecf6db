"""Translates a transformers config for mlx-lm, and finds the settings that mlx-lm ignores."""

import functools
import types
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx_lm.models.cache import RotatingKVCache, make_prompt_cache
from transformers import CONFIG_MAPPING

from .._checkpoints import positions

Config = dict[str, Any]

_MODEL_TYPES = {"ministral": "llama", "qwen3_5_text": "qwen3_5", "qwen3_5_moe_text": "qwen3_5_moe"}
_TIED = "tie_word_embeddings"
_GRANITE_LAYERS = {"linear_attention": "mamba", "full_attention": "attention"}
# Families in which a `sliding_window` applies to every layer.
_ALL_WINDOWED = ("mistral", "mixtral", "phi3", "phimoe", "qwen3_moe", "starcoder2")
# Families in which mlx-lm gives every n-th layer full attention, and its name for n.
_PERIODS = dict.fromkeys(("gemma3_text", "cohere2"), "sliding_window_pattern") | dict.fromkeys(
    ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), "full_attention_interval"
)
# Settings that change rows but no weight's shape, so that loading succeeds if they are ignored.
_SETTINGS = (
    *("hidden_act", "hidden_activation", "activation_function", "norm_topk_prob", "clip_qkv"),
    *("attn_logit_softcapping", "final_logit_softcapping", "scale_attn_by_inverse_layer_idx"),
    *("scale_attn_weights", "swiglu_limit", "rope_interleave", "use_bidirectional_attention"),
)


def restated(config: Config) -> Config:
    """The config, with the names that mlx-lm reads for what transformers 5 saves or leaves out."""
    if text := config.get("text_config"):
        text = _only(config, _TIED) | restated(text) | _only(text, "model_type")
        return _only(text, "vocab_size") | config | {"text_config": text}
    family = config.get("model_type", "")
    config = {"rope_scaling": None} | config | _older_rope_keys(config)
    if family in CONFIG_MAPPING:
        for names in CONFIG_MAPPING[family].attribute_map.items():
            config = {a: config[b] for a, b in (names, names[::-1]) if b in config} | config
    implied = _implied_keys(family, config)
    config |= {key: value for key, value in implied.items() if config.get(key) is None}
    if family in _PERIODS and (layers := config.get("layer_types")):
        config[_PERIODS[family]] = _period(layers)
    if family == "granitemoehybrid" and (layers := config.get("layer_types")):
        config["layer_types"] = [_GRANITE_LAYERS.get(kind, kind) for kind in layers]
        if config.get("position_embedding_type", "") is None:
            config["position_embedding_type"] = "nope"
    if family == "exaone4" and (layers := config.get("layer_types")):
        pattern = "".join("G" if kind == "full_attention" else "L" for kind in layers)
        config["sliding_window_pattern"] = pattern if "L" in pattern else None
    return config | ({"model_type": _MODEL_TYPES[family]} if family in _MODEL_TYPES else {})


def untied(config: Config) -> Config:
    text = config.get("text_config")
    return config | {_TIED: False} | ({"text_config": untied(text)} if text else {})


def apply_window(model: nn.Module, config: Config) -> None:
    """Give the model its sliding window, if all layers have one. mlx-lm masks as the cache says."""
    in_all_layers = config.get("model_type") in _ALL_WINDOWED and not config.get("layer_types")
    if in_all_layers and (window := _window(config)):
        model.make_cache = functools.partial(_windowed_caches, len(model.layers), window)


def differences(model: nn.Module, config: Config) -> Iterator[str]:
    """What the config asks for that mlx-lm's model ignores."""
    family = config.get("model_type", "")
    arguments = [vars(m.args) for m in model.modules() if hasattr(m, "args")]
    read = {key for each in arguments for key in each}
    if (window := _window(config)) and _lacks_window(model, config):
        yield f"its sliding window, which matters past {window} tokens"
    rotary = [module for module in model.modules() if "rope" in type(module).__name__.lower()]
    is_plain = rotary and all(type(each) is nn.RoPE and each.scale == 1 for each in rotary)
    for rope in positions.rope_settings(types.SimpleNamespace(**config)):
        kind = positions.rope_type(rope)
        if is_plain and kind not in ("default", "mrope", "dynamic") and rope.get("factor") != 1:
            yield f"its {kind!r} RoPE scaling"
        elif kind == "yarn" and (rope.get("attention_factor") or rope.get("truncate") is False):
            yield "YaRN's attention_factor and truncate"
    if family in _PERIODS and not _is_periodic(config.get("layer_types") or []):
        yield "the order of its layer_types"
    if family == "gemma3_text" and _rounds_embedding_scale(model):
        yield "the digits of its embedding's scale that bfloat16 lacks"
    if family == "glm" and config.get("partial_rotary_factor", 0.5) != 1:
        yield "its partial_rotary_factor"
    if family == "jamba" and config.get("num_experts", 16) > config.get("num_experts_per_tok", 2):
        yield "that its experts' weights need not sum to 1"
    if read and family in CONFIG_MAPPING:
        for key in _SETTINGS:
            usual = getattr(CONFIG_MAPPING[family], key, config.get(key))
            given = usual if config.get(key) is None else config[key]
            if key not in read and _rough(given) != _rough(usual):
                yield f"{key}={given!r}"


def check_layers(config: Config) -> None:
    """Refuse a model that mlx-lm would load and then fail to run."""
    family, layers = config.get("model_type", ""), config.get("layer_types")
    needs_full = _PERIODS.get(family) == "sliding_window_pattern"
    if needs_full and layers and "full_attention" not in layers:
        raise ValueError("it needs a layer with full attention")


def _only(config: Config, key: str) -> Config:
    return {key: config[key]} if key in config else {}


def _older_rope_keys(config: Config) -> Config:
    """`rope_parameters` under the older names. Most of mlx-lm reads only those."""
    given = config.get("rope_parameters") or {}
    rope = given.get("full_attention") or given
    kind = positions.rope_type(rope)
    keys = {
        "rope_theta": rope.get("rope_theta"),
        "rope_local_base_freq": (given.get("sliding_attention") or {}).get("rope_theta"),
        "partial_rotary_factor": rope.get("partial_rotary_factor"),
        "rope_scaling": None if kind == "default" else rope | {"type": kind},
    }
    if config.get("model_type") == "gpt_neox":
        keys |= {"rotary_emb_base": keys["rope_theta"], "rotary_pct": keys["partial_rotary_factor"]}
    return {key: value for key, value in keys.items() if value and config.get(key) is None}


def _implied_keys(family: str, config: Config) -> Config:
    """The settings that mlx-lm needs and that transformers derives or leaves out."""
    hidden = config.get("hidden_size", 0)
    head = config.get("head_dim") or hidden // (config.get("num_attention_heads") or 1)
    match family:
        case "qwen3_moe" | "glm4_moe" | "exaone4":
            return {"head_dim": head}
        case "gemma4_text" if own := config.get("per_layer_config"):
            full = next(iter(own.values()))  # only full attention has sizes of its own
            return {
                "global_head_dim": full.get("head_dim", head),
                "num_global_key_value_heads": full.get("num_key_value_heads"),
            }
        case "lfm2":
            return {"block_dim": hidden}
        case "gpt2":
            return {"n_ctx": config.get("n_positions")}
        case "gpt_bigcode":
            return {"n_inner": 4 * hidden}
        case "deepseek_v2":
            return {"rope_scaling": {"type": "yarn", "factor": 1.0}}
        case "minimax_m2":
            rotary = int(head * config.get("partial_rotary_factor", 1))
            return {"rotary_dim": rotary, "shared_intermediate_size": 0}
        case "apertus":
            return {"mlp_bias": False, "post_norm": False, "qk_norm": True}
    return {}


def _period(layers: list[str]) -> int:
    return [*layers, "full_attention"].index("full_attention") + 1


def _is_periodic(layers: list[str]) -> bool:
    period = _period(layers)
    return all((kind == "full_attention") == (n % period == 0) for n, kind in enumerate(layers, 1))


def _rounds_embedding_scale(model: nn.Module) -> bool:
    """Gemma 3's is rounded to bfloat16 in any dtype, which shows only in float32."""
    trunk = getattr(model, "language_model", model).model
    scale = trunk.args.hidden_size**0.5
    return trunk.norm.weight.dtype == mx.float32 and mx.array(scale, mx.bfloat16).item() != scale


def _window(config: Config) -> int | None:
    """The sliding window, if a context can be longer."""
    window = config.get("sliding_window") if config.get("use_sliding_window", True) else None
    limit = positions.context_limit(types.SimpleNamespace(**config))
    return window if isinstance(window, int) and 0 < window < limit else None


def _windowed_caches(count: int, window: int) -> list[RotatingKVCache]:
    return [RotatingKVCache(max_size=window) for _ in range(count)]


def _lacks_window(model: nn.Module, config: Config) -> bool:
    has = [isinstance(cache, RotatingKVCache) for cache in make_prompt_cache(model)]
    if layers := config.get("layer_types"):
        pairs = zip(layers, has, strict=False)  # layers that share a cache come last
        return any(kind == "sliding_attention" and not windowed for kind, windowed in pairs)
    is_windowed = config.get("use_sliding_window") or config.get("model_type") == "gemma2"
    return bool(is_windowed) and not any(has)


def _rough(setting: Any) -> Any:
    """The setting, with one name for activations that are the same or nearly so."""
    if isinstance(setting, str):
        return "gelu" if setting.startswith("gelu") else setting.replace("swish", "silu")
    return setting or None
