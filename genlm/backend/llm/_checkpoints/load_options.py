"""The options for loading a model by name that every backend takes."""

from collections.abc import Mapping
from typing import Any

import torch


def take_load_options(options: dict[str, Any]) -> dict[str, Any]:
    """Move `dtype`, `revision` and `trust_remote_code` out of `options`. None means not given."""
    given = {name: options.pop(name, None) for name in ("dtype", "revision", "trust_remote_code")}
    for name, kind in ("revision", str), ("trust_remote_code", bool):
        if not isinstance(given[name], kind | None):
            raise TypeError(f"{name} must be a {kind.__name__}, not {given[name]!r}")
    if given["dtype"] is not None:
        given["dtype"] = dtype_name(given["dtype"])
    return {name: value for name, value in given.items() if value is not None}


def without_dtype(common: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the common options that a tokenizer takes."""
    return {name: value for name, value in common.items() if name != "dtype"}


def nest(common: Mapping[str, Any], group: str, nested: Mapping[str, Any] | None) -> dict[str, Any]:
    """A backend's own group of options, such as `hf_opts`, with the common ones added."""
    nested = dict(nested or {})
    for name, value in common.items():
        own = nested.get(name)
        if own is None:
            nested[name] = value
        elif (dtype_name(own) if name == "dtype" else own) != value:
            raise ValueError(f"{name} is {value!r}, but {own!r} in {group}; give it once")
    return nested


def dtype_name(given: object) -> str:
    """`"auto"`, or torch's own name for a type of floats, such as `"float16"` for `"half"`."""
    if given == "auto":
        return "auto"
    dtype = getattr(torch, given.removeprefix("torch."), None) if isinstance(given, str) else given
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ValueError(f"unknown dtype {given!r}; use 'auto', 'float32', 'bfloat16' or the like")
    return str(dtype).removeprefix("torch.")
