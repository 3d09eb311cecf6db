"""Finds the settings of a config that transformers reads and mlx-lm drops."""

import copy
import dataclasses
import functools
import importlib.util
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING, PreTrainedConfig

ACTIVATION_KEYS = ("hidden_activation", "hidden_act", "activation_function")
_MENDED = {*ACTIVATION_KEYS, "rope_parameters", "rope_interleave", "max_position_embeddings"}
_MENDED |= {"layer_types", "sliding_window", "use_sliding_window", "sliding_window_pattern"}
_CANNOT_MISLEAD = re.compile(
    # They are for training, other heads or other media.
    r"drop|jitter|init|loss|time_step_(scale|min|max|floor)|linear_(a_log|dt)_|prenorm|^summary_"
    r"|token_id|output_|logits_to_keep|is_decoder"
    # They choose kernels and their precision.
    r"|^use_(cache|mamba|associative)|^(mamba_)?chunk_size|_in_fp32|upcast"
    # They decide which weights there are, and of what shape. Loading checks that.
    r"|bias$|(hidden|intermediate|vocab)_size|_dim$|_heads$|n_inner|expand|lru_width|tie_word"
    r"|mlp_layer_types|mlp_only_layers|moe_layers|sparse_step|qk_layernorm|per_layer_config"
)


def transformers_config(settings: Mapping[str, Any]) -> PreTrainedConfig | None:
    """transformers' config for a model's text, or None if it has no model with these settings."""
    if settings.get("model_type") not in CONFIG_MAPPING:
        return None
    try:
        config = CONFIG_MAPPING[settings["model_type"]].from_dict(copy.deepcopy(dict(settings)))
    except (StrictDataclassError, AttributeError, LookupError, TypeError, ValueError):
        return None
    return config.get_text_config(decoder=True)


def modeling_module(config: PreTrainedConfig) -> str:
    return type(config).__module__.replace(".configuration_", ".modeling_")


def is_read(config: PreTrainedConfig, key: str) -> bool:
    """Whether transformers' code for the family reads this setting."""
    return key in _names_read(modeling_module(config))


def dropped_settings(config: PreTrainedConfig, kept: Collection[str]) -> Iterator[str]:
    """The settings that change transformers' rows, and are not among those that mlx-lm has `kept`.

    mlx-lm builds in the default of a setting that it drops.
    """
    aliases = {name for pair in config.attribute_map.items() if {*pair} & {*kept} for name in pair}
    names = {field.name for field in dataclasses.fields(config)}
    names -= {*kept, *aliases, *_MENDED, *(f.name for f in dataclasses.fields(PreTrainedConfig))}
    dropped = {name for name in names if not _CANNOT_MISLEAD.search(name)}
    # Some defaults follow from other settings.
    others = {key: value for key, value in config.to_dict().items() if key not in dropped}
    usual = transformers_config(others) or type(config)
    for key in sorted(dropped):
        given = getattr(config, key, None)
        if is_read(config, key) and _plain(key, given) != _plain(key, getattr(usual, key, None)):
            yield f"{key}={given!r}"


def _plain(key: str, value: object) -> object:
    """A setting, with one form for those that mean the same for text."""
    if key == "use_bidirectional_attention" and value in (False, "vision"):
        return None
    return list(value) if isinstance(value, tuple) else value


@functools.cache
def _names_read(module: str) -> set[str]:
    spec = importlib.util.find_spec(module)
    source = Path(spec.origin).read_text("utf-8") if spec and spec.origin else ""
    return set(re.findall(r'config(?:\.|, ")(\w+)', source))
