"""Reads from a model's config how long a context may be, and how positions are encoded."""

from typing import Any

UNLIMITED = 1 << 20  # the context length of a model that states none

_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")
_ORIGINAL = "original_max_position_embeddings"

Rope = dict[str, Any]


def rope_settings(config: object) -> list[Rope]:
    """A config's or a dict's RoPE settings: one, or one for each type of layer, or none."""
    get = config.get if isinstance(config, dict) else lambda key: getattr(config, key, None)
    rope = get("rope_parameters") or get("rope_scaling") or {}
    return [each for each in rope.values() if isinstance(each, dict)] or ([rope] if rope else [])


def rope_type(rope: Rope) -> str:
    return str(rope.get("rope_type") or rope.get("type") or "default")


def scalings(config: object) -> set[str]:
    """The types of a config's RoPE, other than the plain one."""
    return set(map(rope_type, rope_settings(config))) - {"default"}


def stated_length(config: object) -> int:
    """`max_position_embeddings`, by whichever name the config has for it."""
    for key in _LENGTH_KEYS:
        if isinstance(length := getattr(config, key, None), int) and length > 0:
            return length
    return UNLIMITED


def yarn_length(config: object, rope: Rope) -> int | None:
    """The length that YaRN stretches the model to, or `None` for another type of RoPE."""
    if "yarn" not in rope_type(rope) or not rope.get("factor"):
        return None
    return int((rope.get(_ORIGINAL) or stated_length(config)) * rope["factor"])


def context_limit(config: object) -> int:
    """The most tokens that the model takes. Adding YaRN often leaves the stated length as it is."""
    stated, ropes = stated_length(config), rope_settings(config)
    if any(rope_type(rope) == "dynamic" for rope in ropes):
        return stated  # past it, the frequencies change with every token
    return max(stated, min(filter(None, (yarn_length(config, r) for r in ropes)), default=0))


def longrope_length(config: object) -> int:
    """The length past which LongRoPE turns to other frequencies, for earlier tokens too."""
    lengths = [
        rope.get(_ORIGINAL) or getattr(config, _ORIGINAL, None)
        for rope in rope_settings(config)
        if "long_factor" in rope or "long_mscale" in rope
    ]
    return int(min(filter(None, lengths), default=UNLIMITED))
