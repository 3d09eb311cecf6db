"""Loads an mlx-lm model by name, with the dtype, settings and adapter of transformers."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.tokenizer_utils import TokenizerWrapper
from transformers import PreTrainedConfig
from transformers.utils import cached_file

from .._checkpoints.adapter_config import AdapterError
from .._checkpoints.locating import check_model, load_tokenizer, locate
from .._checkpoints.precision import use_float32_on_cpu
from ._config import Config, check_layers, restated, untied, with_defaults
from ._layouts import Arrays, accepting_saved_layout
from ._mending.model import mend
from ._module_copy import evaluate
from ._own_adapter import apply_adapter, find_adapter


def load_model(
    model_name: str | os.PathLike[str], opts: Mapping[str, Any], dtype: str | None
) -> tuple[nn.Module, TokenizerWrapper, Config]:
    """The model, its tokenizer and its saved config. `opts` are mlx-lm's."""
    if dtype not in (None, "auto", "float32", "float16", "bfloat16"):
        raise ValueError(f"MLX runs a model in float32, float16 or bfloat16, and not in {dtype}")
    name = locate(model_name)
    where = {key: opts[key] for key in ("revision", "trust_remote_code") if key in opts}
    source, saved = name, check_model(name, applies_adapter=True, **where)
    adapter = find_adapter(name, opts.get("revision"))
    if adapter and adapter.base:  # the revision is the adapter's
        source, opts = locate(adapter.base), {**opts, "revision": None}
        saved = check_model(source, applies_adapter=True, **where | {"revision": None})
    config = saved | dict(opts.get("model_config") or {})
    tokenizer = load_tokenizer(name, **where | (opts.get("tokenizer_config") or {}))
    model, wrapper = _load(source, opts, saved, config)
    arrays = _saved_arrays(source, opts.get("revision"))
    _check_routing_biases(source, arrays)
    if _dropped_its_head(model, arrays):
        model, wrapper = _load(source, opts, saved, untied(config))
    mend(model, config, keep_edits=False)
    if adapter and not _is_same_folder(opts.get("adapter_path"), name):  # mlx-lm has applied that
        try:
            apply_adapter(model, adapter.saved)
        except AdapterError as error:
            raise ValueError(
                f"{name!r} holds an adapter, and {error}, or use backend='hf'"
            ) from error
    if dtype is None:
        _widen_on_cpu(model)
    elif dtype != "auto":
        model.set_dtype(getattr(mx, dtype))
    evaluate(model)
    wrapper._tokenizer = tokenizer  # the wrapper keeps the end tokens that mlx-lm found
    return model, wrapper, saved


def find_config(model: nn.Module, tokenizer: object) -> Config | None:
    """The config beside the tokenizer's files, if mlx-lm builds just this model from it."""
    folder = getattr(tokenizer, "name_or_path", None)
    if not folder or not Path(folder, "config.json").is_file():
        return None
    try:
        saved, _ = PreTrainedConfig.get_config_dict(folder)
        fits = type(model.args).from_dict(copy.deepcopy(saved)) == model.args
    except (AssertionError, AttributeError, LookupError, OSError, TypeError, ValueError):
        return None
    return dict(saved) if fits else None


def _is_same_folder(one: str | None, other: str) -> bool:
    return one is not None and Path(one).resolve() == Path(other).resolve()


def _load(
    name: str, opts: Mapping[str, object], saved: Config, config: Config
) -> tuple[nn.Module, TokenizerWrapper]:
    """mlx-lm's model and tokenizer, for `config` in place of the one that is `saved`."""
    wanted = restated(with_defaults(config))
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
    # mlx-lm exits if a family needs a package that is not installed.
    except (
        AssertionError,
        AttributeError,
        LookupError,
        SystemExit,
        TypeError,
        ValueError,
    ) as error:
        raise ValueError(
            f"mlx-lm could not load {name!r}, a {config.get('model_type')!r} model: {error}\n"
            "If transformers loads it, use backend='hf'"
        ) from error
    return model, wrapper


def _saved_arrays(name: str, revision: str | None) -> Arrays:
    """A checkpoint's weights. MLX reads each only when it is used."""
    folder = Path(cached_file(name, "config.json", revision=revision)).parent
    files: list[Any] = [mx.load(str(file)) for file in folder.glob("model*.safetensors")]
    return {key: array for arrays in files for key, array in arrays.items()}


def _check_routing_biases(name: str, arrays: Arrays) -> None:
    """Refuse an ERNIE model that has biases for choosing experts, which mlx-lm drops."""
    for key, array in arrays.items():
        if key.endswith("moe_statics.e_score_correction_bias") and array.any():
            raise ValueError(
                f"mlx-lm ignores the weight {key!r} of {name!r}, so it would choose the wrong "
                "experts; use backend='hf'"
            )


def _dropped_its_head(model: nn.Module, arrays: Arrays) -> bool:
    """Whether mlx-lm tied a head that was trained apart. transformers keeps such a head."""
    if any(own.endswith("lm_head") for own, _ in model.named_modules()):
        return False
    head, embedding = (
        next((arrays[key] for key in arrays if key.endswith(ending)), None)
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
