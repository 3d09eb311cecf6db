"""Loads an mlx-lm model by name, with the dtype and the positions that transformers gives it."""

import os
import types
import warnings
from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import mlx_lm
from mlx.utils import tree_flatten
from mlx_lm.models.rope_utils import SuScaledRoPE

from .._front.checkpoint import check_model, end_ids, load_tokenizer, locate
from .._front.precision import use_float32_on_cpu
from .._seam import positions
from ._module_copy import evaluate


def load_model(
    model_name: str | os.PathLike[str], opts: Mapping[str, Any]
) -> tuple[Any, Any, set[int]]:
    """The model, its tokenizer and its end tokens. `opts` are for `mlx_lm.load`."""
    name = locate(model_name)
    where = {key: opts[key] for key in ("revision", "trust_remote_code") if key in opts}
    overrides = dict(opts.get("model_config") or {})
    config = check_model(name, **where) | overrides
    tokenizer = load_tokenizer(name, **where | (opts.get("tokenizer_config") or {}))
    overrides |= _older_rope_keys(config)
    if text_config := config.get("text_config"):
        overrides["text_config"] = text_config | _older_rope_keys(text_config)
    _warn_of_yarn(text_config or config)
    model, wrapper, *_ = mlx_lm.load(name, **{**opts, "model_config": overrides})
    _widen_on_cpu(model)
    evaluate(model)
    return model, tokenizer, end_ids(wrapper)


def warn_of_longrope(model: Any) -> None:
    if rope := [module for module in model.modules() if isinstance(module, SuScaledRoPE)]:
        warnings.warn(
            "mlx-lm uses LongRoPE's long factors at every length, so rows for contexts of up to "
            f"{rope[0].original_max_position_embeddings} tokens differ from those of "
            "transformers; use backend='hf' for those",
            stacklevel=3,
        )


def _older_rope_keys(config: dict[str, Any]) -> dict[str, Any]:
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


def _warn_of_yarn(config: dict[str, Any]) -> None:
    for rope in positions.rope_settings(types.SimpleNamespace(**config)):
        differs = rope.get("attention_factor") is not None or rope.get("truncate") is False
        if differs and positions.rope_type(rope) == "yarn":
            warnings.warn(
                "mlx-lm ignores YaRN's attention_factor and truncate, so this model's rows may "
                "differ from those of transformers; backend='hf' applies them",
                stacklevel=2,
            )


def _widen_on_cpu(model: Any) -> None:
    weights = [weight for _, weight in tree_flatten(model.parameters())]
    halves = [weight for weight in weights if weight.dtype in (mx.float16, mx.bfloat16)]
    quantised = any("scales" in module for module in model.modules())
    if halves and not quantised and mx.default_device() == mx.cpu:
        remedy = "pass AsyncMlxLM a model after its set_dtype(mx.float32)"
        if use_float32_on_cpu(sum(weight.size for weight in weights), halves[0].dtype, remedy):
            model.set_dtype(mx.float32)
