"""Gives mlx-lm the weights that transformers saves in another layout than the published model's."""

import contextlib
import importlib
import re
import threading
from collections.abc import Iterator

import mlx.core as mx

Arrays = dict[str, mx.array]

_ONE_EXPERT = re.compile(r"(.+)\.experts\.(\d+)\.(\w+\.weight)")
_lock = threading.Lock()


@contextlib.contextmanager
def accepting_saved_layout(family: str) -> Iterator[None]:
    """Rearrange a family's weights while it loads. `mlx_lm.load` has no argument for that."""
    if family not in _REARRANGE:
        yield
        return
    model_class = importlib.import_module(f"mlx_lm.models.{family}").Model
    with _lock:
        sanitize = model_class.sanitize
        model_class.sanitize = lambda model, weights: sanitize(model, rearranged(family, weights))
        try:
            yield
        finally:
            model_class.sanitize = sanitize


def rearranged(family: str, weights: Arrays) -> Arrays:
    """A checkpoint's weights, in the layout that mlx-lm's `sanitize` expects of this family."""
    return _REARRANGE[family](weights) if family in _REARRANGE else weights


def _without_prefix(weights: Arrays) -> Arrays:
    return {name.removeprefix("transformer."): array for name, array in weights.items()}


def _with_stacked_experts(weights: Arrays) -> Arrays:
    others: Arrays = {}
    stacks: dict[str, dict[int, mx.array]] = {}
    for name, array in weights.items():
        if match := _ONE_EXPERT.fullmatch(name):
            stacks.setdefault(f"{match[1]}.switch_mlp.{match[3]}", {})[int(match[2])] = array
        else:
            others[name] = array
    return others | {name: mx.stack([by[i] for i in sorted(by)]) for name, by in stacks.items()}


def _with_transposed_experts(weights: Arrays) -> Arrays:
    names = [
        name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))
    ]
    others = {name: array for name, array in weights.items() if name not in names}
    return others | {f"{name}.weight": weights[name].swapaxes(1, 2) for name in names}


_REARRANGE = {
    "gpt2": _without_prefix,
    "gpt_oss": _with_transposed_experts,
    "qwen3_5_moe": _with_stacked_experts,
}
