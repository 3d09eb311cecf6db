"""Translates a transformers config for mlx-lm."""

from typing import Any

from transformers import CONFIG_MAPPING

from .._checkpoints import positions
from ._mending.settings import transformers_config

Config = dict[str, Any]

_MODEL_TYPES = {"ministral": "llama", "qwen3_5_text": "qwen3_5", "qwen3_5_moe_text": "qwen3_5_moe"}
_TIED = "tie_word_embeddings"
_GRANITE_LAYERS = {"linear_attention": "mamba", "full_attention": "attention"}
# Families in which mlx-lm gives every n-th layer full attention, and its name for n.
_PERIODS = dict.fromkeys(("gemma3_text", "cohere2"), "sliding_window_pattern") | dict.fromkeys(
    ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), "full_attention_interval"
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


def with_defaults(config: Config) -> Config:
    """The config, with transformers' values for the numbers and flags that it leaves out.

    mlx-lm's defaults are sometimes others. A model that brings its own code has its own.
    """
    if "auto_map" in config or (whole := transformers_config(config)) is None:
        return config
    defaults = {
        key: value
        for key, value in whole.to_dict().items()
        if isinstance(value, int | float) and key != _TIED and not key.endswith("token_id")
    }
    if text := config.get("text_config"):
        return config | {"text_config": defaults | text}
    return defaults | config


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
