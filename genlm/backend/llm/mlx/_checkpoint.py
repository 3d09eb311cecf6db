"""Loads an mlx-lm model by name, with the dtype and the positions that transformers gives it."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.models.rope_utils import SuScaledRoPE
from mlx_lm.tokenizer_utils import TokenizerWrapper
from transformers.utils import cached_file

from .._checkpoints.locating import check_model, load_tokenizer, locate
from .._checkpoints.precision import use_float32_on_cpu
from ._config import Config, apply_window, check_layers, differences, restated, untied
from ._layouts import accepting_saved_layout
from ._module_copy import evaluate


def load_model(
    model_name: str | os.PathLike[str], opts: Mapping[str, Any], dtype: str | None
) -> tuple[nn.Module, TokenizerWrapper, Config]:
    """The model, its tokenizer and its saved config. `opts` are mlx-lm's."""
    if dtype not in (None, "auto", "float32", "float16", "bfloat16"):
        raise ValueError(f"MLX runs a model in float32, float16 or bfloat16, and not in {dtype}")
    name = locate(model_name)
    where = {key: opts[key] for key in ("revision", "trust_remote_code") if key in opts}
    saved = check_model(name, **where)
    config = saved | dict(opts.get("model_config") or {})
    tokenizer = load_tokenizer(name, **where | (opts.get("tokenizer_config") or {}))
    model, wrapper = _load(name, opts, saved, config)
    if _dropped_its_head(model, name, opts.get("revision")):
        model, wrapper = _load(name, opts, saved, untied(config))
    text = config.get("text_config") or config
    apply_window(model, text)
    if dtype is None:
        _widen_on_cpu(model)
    elif dtype != "auto":
        model.set_dtype(getattr(mx, dtype))
    if ignored := list(differences(model, text)):
        warnings.warn(
            f"mlx-lm ignores {', and '.join(ignored)}, so this model's rows may differ from those "
            "of transformers; use backend='hf' for those",
            stacklevel=2,
        )
    evaluate(model)
    wrapper._tokenizer = tokenizer  # the wrapper keeps the end tokens that mlx-lm found
    return model, wrapper, saved


def warn_of_longrope(model: nn.Module) -> None:
    if rope := [module for module in model.modules() if isinstance(module, SuScaledRoPE)]:
        warnings.warn(
            "mlx-lm uses LongRoPE's long factors at every length, so rows for contexts of up to "
            f"{rope[0].original_max_position_embeddings} tokens differ from those of "
            "transformers; use backend='hf' for those",
            stacklevel=3,
        )


def _load(
    name: str, opts: Mapping[str, object], saved: Config, config: Config
) -> tuple[nn.Module, TokenizerWrapper]:
    """mlx-lm's model and tokenizer, for `config` in place of the one that is `saved`."""
    wanted = restated(config)
    changes = {key: value for key, value in wanted.items() if saved.get(key, ...) != value}
    try:
        check_layers(config.get("text_config") or config)
        with accepting_saved_layout(wanted.get("model_type", "")):
            model, wrapper, *_ = mlx_lm.load(name, **{**opts, "model_config": changes})
    except FileNotFoundError as error:
        if "safetensors" not in str(error):
            raise
        raise FileNotFoundError(
            f"{name!r} has no model*.safetensors, and mlx-lm reads no other weights, such as a "
            "pickled pytorch_model.bin; save it again with save_pretrained, or use backend='hf'"
        ) from error
    except (AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"mlx-lm could not load {name!r}, a {config.get('model_type')!r} model: {error}\n"
            "If transformers loads it, use backend='hf'"
        ) from error
    return model, wrapper


def _dropped_its_head(model: nn.Module, name: str, revision: str | None) -> bool:
    """Whether mlx-lm tied a head that was trained apart. transformers keeps such a head."""
    if any(own.endswith("lm_head") for own, _ in model.named_modules()):
        return False
    folder = Path(cached_file(name, "config.json", revision=revision)).parent
    files: list[Any] = [mx.load(str(file)) for file in folder.glob("model*.safetensors")]
    head, embedding = (
        next((arrays[key] for arrays in files for key in arrays if key.endswith(ending)), None)
        for ending in ("lm_head.weight", "embed_tokens.weight")
    )
    if head is None or embedding is None or head.shape != embedding.shape:
        return False
    return mx.issubdtype(head.dtype, mx.floating) and not mx.array_equal(head, embedding)


def _widen_on_cpu(model: nn.Module) -> None:
    weights = [weight for _, weight in tree_flatten(model.parameters())]
    halves = [weight for weight in weights if weight.dtype in (mx.float16, mx.bfloat16)]
    quantised = any("scales" in module for module in model.modules())
    if halves and not quantised and mx.default_device() == mx.cpu:
        parameters = sum(weight.size for weight in weights)
        if use_float32_on_cpu(parameters, halves[0].dtype):
            model.set_dtype(mx.float32)
