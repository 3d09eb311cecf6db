"""Reads the YaRN settings that llama.cpp's converter writes, and that llama.cpp mostly ignores."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

_PREFIX = "rope.scaling."
YARN_KEYS = {
    f"{_PREFIX}yarn_{name}"
    for name in ("beta_fast", "beta_slow", "attn_factor", "ext_factor", "truncate")
}


class Yarn(NamedTuple):
    """Settings that a file states, as transformers would read them from the original's config."""

    betas: dict[str, float]  # `beta_fast` and `beta_slow`
    gain: float | None  # `attention_factor`, as a multiple of its default
    truncate: bool


def read_yarn(settings: Mapping[str, Any]) -> Yarn:
    """`settings` are a file's metadata, without the architecture's prefix."""
    scaling = {key.removeprefix(_PREFIX): v for key, v in settings.items() if _PREFIX in key}
    if scaling.get("type") != b"yarn" or scaling.get("factor", 1) <= 1:
        return Yarn({}, None, True)
    names = ("beta_fast", "beta_slow")
    betas = {name: beta for name in names if (beta := scaling.get(f"yarn_{name}"))}
    return Yarn(betas, _gain(scaling), bool(scaling.get("yarn_truncate", True)))


def default_attention_factor(factor: float) -> float:
    return 1 + 0.1 * math.log(max(factor, 1))


def _gain(scaling: Mapping[str, Any]) -> float | None:
    stated, default = scaling.get("yarn_attn_factor"), default_attention_factor(scaling["factor"])
    if stated is None or {"attn_factor", "yarn_log_multiplier"} & scaling.keys():
        return None  # llama.cpp reads those instead
    # The converter puts a config's `attn_factor`, which transformers ignores, under the same key.
    # That one comes with an `extrapolation_factor`, or is there to cancel the default.
    if "yarn_ext_factor" in scaling or math.isclose(stated * default, 1, rel_tol=1e-3):
        return None
    return float(stated / default)
