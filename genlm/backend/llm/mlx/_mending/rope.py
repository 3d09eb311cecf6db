"""Gives a model the rotary embeddings that transformers computes from its config."""

import copy
import functools
import importlib
import re
from collections.abc import Iterator
from typing import NamedTuple

import mlx.core as mx
import torch
from mlx import nn
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ..._checkpoints import positions
from .classes import is_stock
from .settings import is_read, modeling_module

ROPE_NAMES = ("rope", "rotary_emb")  # as attributes of a layer's attention
_PROBED_POSITIONS = (1, 50, 2000)
_ROUNDING = 2e-3  # of a float32 angle at those positions


class Rotation(NamedTuple):
    periods: mx.array  # [pairs], in positions per radian
    scale: float


class Rope(nn.Module):
    """A rotary embedding with any frequencies. LongRoPE has `long` ones past `stable_length`.

    Attributes:
        max_length: The longest context that it is right for.
    """

    def __init__(
        self, short: Rotation, long: Rotation, stable_length: int, max_length: int
    ) -> None:
        super().__init__()
        self._short, self.short_scale = short
        self._long, self.long_scale = long
        self.stable_length, self.max_length = stable_length, max_length
        self.dims = 2 * len(short.periods)
        self.traditional = False  # whether neighbours are paired, and not a head's two halves

    def __call__(self, x: mx.array, offset: int | mx.array = 0) -> mx.array:
        # Offsets come as an array in a packed step, which holds no context past `stable_length`.
        is_long = isinstance(offset, int) and offset + x.shape[-2] > self.stable_length
        scale = self.long_scale if is_long else self.short_scale
        return mx.fast.rope(
            x if scale == 1 else x.at[..., : self.dims].multiply(scale),
            self.dims,
            traditional=self.traditional,
            base=None,
            scale=1.0,
            offset=offset,
            freqs=self._long if is_long else self._short,
        )


def mend_ropes(model: nn.Module, config: PreTrainedConfig, keep_edits: bool) -> Iterator[str]:
    """Replace each rotary embedding that differs from transformers'. Yield what can't be mended.

    With `keep_edits`, one that differs from what mlx-lm would build is the user's choice and stays.
    """
    rotary, found = _transformers_rotary(config), _find_ropes(model)
    if rotary is None or not found:
        if scaled := positions.scalings(config):
            yield f"its {min(scaled)!r} RoPE scaling"
        return
    as_built = functools.cache(lambda: _find_ropes(type(model)(copy.deepcopy(model.args))))
    modules = dict(model.named_modules())
    replacements: dict[object, Rope | None] = {}  # most layers are alike, and a probe takes time
    for name, own in found.items():
        if not is_stock(own) or not _width(own):
            continue
        place = _layer_type(config, name), ".indexer." in name
        if (key := (_describe(own), place)) not in replacements:
            replacements[key] = _replacement(own, rotary, config, *place)
        if (rope := replacements[key]) is None:
            continue
        if not keep_edits or (name in as_built() and _describe(own) == _describe(as_built()[name])):
            owner, _, attribute = name.rpartition(".")
            setattr(modules[owner], attribute, copy.copy(rope))


def _replacement(
    own: nn.Module,
    rotary: torch.nn.Module,
    config: PreTrainedConfig,
    layer_type: str | None,
    in_indexer: bool,
) -> Rope | None:
    """The right module in place of `own`, or None if that is right."""
    rope = Rope(*_wanted(rotary, config, layer_type))
    if rope.dims > _width(own) and getattr(config, "auto_map", None):
        return None  # the model's own code has a name for the rotated part that only mlx-lm reads
    rope.traditional = _pairs_neighbours(own)
    if is_read(config, "rope_interleave") and not in_indexer:
        rope.traditional = bool(config.rope_interleave)
    has_limits = min(rope.stable_length, rope.max_length) < positions.UNLIMITED
    return rope if has_limits or not _agree(own, rope) else None


def _describe(rope: nn.Module) -> tuple[object, ...]:
    settings = [repr(item) for item in vars(rope).items() if item[0] != "_training"]
    periods = rope["_freqs"].tolist() if "_freqs" in rope else ()
    return type(rope), *settings, *periods


def _find_ropes(model: nn.Module) -> dict[str, nn.Module]:
    return {n: m for n, m in model.named_modules() if n.rpartition(".")[2] in ROPE_NAMES}


def _transformers_rotary(config: PreTrainedConfig) -> torch.nn.Module | None:
    """The module in which transformers keeps the frequencies for text, if the family has one."""
    names = vars(importlib.import_module(modeling_module(config)))
    kinds = [name for name in names if re.fullmatch(r"(?!.*(Vision|Audio)).+RotaryEmbedding", name)]
    return names[kinds[0]](config) if kinds and positions.rope_settings(config) else None


def _layer_type(config: PreTrainedConfig, name: str) -> str | None:
    """The type of the layer that holds the module `name`, if each type has its own settings."""
    if "rope_type" in config.rope_parameters:
        return None
    layer = int(re.findall(r"\.(\d+)\.", name)[0])
    return str(config.layer_types[layer % len(config.layer_types)])  # the user may have added some


def _wanted(
    rotary: torch.nn.Module, config: PreTrainedConfig, layer_type: str | None
) -> tuple[Rotation, Rotation, int, int]:
    """The arguments of `Rope` for one type of layer."""
    prefix = f"{layer_type}_" if layer_type else ""
    settings = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    scale = getattr(rotary, f"{prefix}attention_scaling", 1.0)
    short = _rotation(getattr(rotary, f"{prefix}inv_freq"), scale)
    kind, stable = positions.rope_type(settings), positions.longrope_length(config)
    if config.model_type == "phimoe" and kind != "default":
        # Past that length transformers keeps the short factors, unlike the model's own code.
        short = short._replace(scale=settings["short_mscale"])
        return short, short, stable, stable
    if kind == "longrope":
        long = ROPE_INIT_FUNCTIONS[kind](config, seq_len=stable + 1, layer_type=layer_type)
        return short, _rotation(*long), stable, positions.UNLIMITED
    limit = positions.context_limit(config) if kind == "dynamic" else positions.UNLIMITED
    return short, short, positions.UNLIMITED, limit


def _rotation(frequencies: torch.Tensor, scale: float) -> Rotation:
    return Rotation(mx.array((1 / frequencies.cpu().double()).tolist()), float(scale))


def _width(rope: nn.Module) -> int:
    """How many of a head's numbers a module rotates. It is 0 in a layer without positions."""
    return getattr(rope, "dims", 0) or 2 * len(rope.get("_freqs", ()))


def _agree(one: nn.Module, other: nn.Module) -> bool:
    if _width(one) != _width(other):
        return False
    x = mx.linspace(0.5, 1, _width(one))[None, None, None]
    gaps = [one(mx.array(x), offset=at) - other(mx.array(x), offset=at) for at in _PROBED_POSITIONS]
    return bool(mx.abs(mx.stack(gaps)).max() < _ROUNDING)


def _pairs_neighbours(rope: nn.Module) -> bool:
    first_only = mx.eye(1, _width(rope))[None, None]
    return bool(rope(first_only, offset=1).flatten()[1] != 0)
