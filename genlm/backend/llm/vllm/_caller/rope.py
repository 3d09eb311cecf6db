"""Limits contexts to the lengths at which vLLM's rotary embeddings equal the model's own."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from ..._checkpoints import positions

if TYPE_CHECKING:
    from transformers import PreTrainedConfig
    from vllm.config import ModelConfig


def table_length(config: PreTrainedConfig) -> int:
    """How many positions all of vLLM's rotary tables cover. It reads past them without an error."""
    stated = positions.stated_length(config)

    def length(rope: positions.Rope) -> int:
        if positions.rope_type(rope) == "linear":
            return int(stated * (rope.get("factor") or 1))
        return positions.yarn_length(config, rope) or stated

    return min(map(length, positions.rope_settings(config)), default=positions.UNLIMITED)


def yarn_overrides(model_config: ModelConfig, given: Any) -> object:
    """The user's `hf_overrides`, and a YaRN model's real length if its config states less."""
    config = model_config.hf_text_config
    length = positions.context_limit(config)
    if length == positions.stated_length(config) or callable(given):
        return given
    overrides, raised = dict(given or {}), {"max_position_embeddings": length}
    if config is model_config.hf_config:
        return raised | overrides
    return overrides | {"text_config": raised | overrides.get("text_config", {})}


def longrope_overrides(model_config: ModelConfig, given: Any) -> object:
    """The user's `hf_overrides`, and LongRoPE's scale where a stock engine would not read it."""
    config = model_config.hf_text_config
    if not _restate_longrope_scales(config):
        return given
    if callable(given):
        raise ValueError("for this model's LongRoPE, give hf_overrides as a dict, not a function")
    overrides, restated = dict(given or {}), {"rope_parameters": config.rope_parameters}
    if config is model_config.hf_config:
        return overrides | restated
    return overrides | {"text_config": overrides.get("text_config", {}) | restated}


def limit_positions(model_config: ModelConfig, asked_for_length: bool) -> None:
    """Lower `max_model_len` to where rows are exact. If the user chose it, refuse it."""
    config, length = model_config.hf_text_config, model_config.max_model_len
    table, short = table_length(config), positions.longrope_length(config)
    _restate_longrope_scales(config)
    if not asked_for_length:
        limits = [limit for limit in (table, short) if limit != positions.UNLIMITED]
        model_config.max_model_len = min([length, *limits])
    elif length > table != positions.UNLIMITED:
        raise ValueError(
            f"max_model_len is {length}, but vLLM computes this model's rotary positions only up "
            f"to {table}, and rows past that would be wrong; set it to at most {table}"
        )
    check_longrope(model_config)


def check_longrope(model_config: ModelConfig) -> None:
    """Refuse a `max_model_len` at which vLLM would scale short contexts as if they were long."""
    config = model_config.hf_text_config
    short = positions.longrope_length(config)
    if model_config.max_model_len > short != positions.UNLIMITED and _has_two_scalings(config):
        raise ValueError(
            f"with max_model_len above {short}, vLLM uses LongRoPE's long factors at every length, "
            f"so rows for contexts of up to {short} tokens would be wrong. Leave max_model_len "
            "out, or use backend='hf', which is exact at both. If the long factors are what you "
            "want throughout, make the config's short_factor and short_mscale equal to them"
        )


def _has_two_scalings(config: PreTrainedConfig) -> bool:
    return any(
        rope.get(f"short_{name}") != rope.get(f"long_{name}")
        for rope in positions.rope_settings(config)
        for name in ("factor", "mscale")
    )


def _restate_longrope_scales(config: PreTrainedConfig) -> bool:
    """Restate the scale that transformers reads in the keys that vLLM reads. False if none."""
    original_length, has_any = positions.longrope_length(config), False
    for rope in positions.rope_settings(config):
        if positions.rope_type(rope) != "longrope":
            continue
        scale = rope.get("attention_factor")
        if scale is None and (factor := rope.get("factor")):
            scale = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original_length))
        if scale is not None:
            rope.setdefault("short_mscale", scale)
            rope.setdefault("long_mscale", scale)
            has_any = True
    return has_any
