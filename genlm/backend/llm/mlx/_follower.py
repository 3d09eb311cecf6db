"""Follows the changes to an MLX model."""

import contextlib
import copy
import ctypes
import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any

import mlx.core as mx
from mlx import nn

from .._local.code_watch import CodeWatch
from .._local.follower import Follower
from .._local.layout_watch import LayoutWatch
from .._local.network import PROBE_ERRORS, SAMPLE_TOKENS, Network
from .._local.patches import Calls, own_callables
from ._config import Config
from ._module_copy import copy_modules, evaluate
from ._network import MlxNetwork, logits_if_patched

# MLX never writes to an array's memory: `a[0] = 1` makes the object `a` point to a new array. No
# method tells of that, so this reads the object's own bytes, after Python's header.
_HEADER = object.__basicsize__
_Handle = ctypes.c_char * (mx.array.__basicsize__ - _HEADER)


class MlxFollower(Follower):
    """The copy has its own handles to the arrays, so any change takes a new copy."""

    def __init__(self, model: nn.Module, end_ids: set[int], config: Config | None) -> None:
        self._config = config
        self._end_ids = end_ids
        super().__init__(model)

    def _copy(self) -> Callable[[], Network]:
        model = self.model
        if not issubclass(type(model), nn.Module):  # a compiled one passes `isinstance`
            raise TypeError(f"mlx_lm_model must be an MLX module, not {type(model).__name__}")
        evaluate(model)
        originals_logits = logits_if_patched(model)  # first, since a pass may set attributes
        modules = model.modules()
        containers: list[Collection[Any]] = []
        arrays: list[mx.array] = []
        _gather([model], containers, arrays)
        roots = [*set(map(type, modules)), *(f for each in modules for f in own_callables(each))]
        calls, copied = Calls(roots), copy_modules(model)
        run = functools.partial(self._between_steps, functools.partial(_try_pass, copied))
        self._code = CodeWatch([], calls.foreign, modules, run, _version)
        read = [value for value in self._code.values if isinstance(value, mx.array)]
        mx.eval(read)  # which the engine's thread could not do
        self._layout = LayoutWatch(modules, containers, calls.bindings.values())
        self._arrays = _ArrayWatch([*arrays, *read])
        return functools.partial(MlxNetwork, copied, originals_logits, self._end_ids, self._config)

    def _forget(self) -> None:
        self._layout, self._arrays = LayoutWatch([], [], []), _ArrayWatch([])
        self._code = CodeWatch([], [], [], bool, _version)

    def _is_rearranged(self) -> bool:
        return self._arrays.has_changed() or self._layout.has_changed() or self._code.has_changed()


class _ArrayWatch:
    def __init__(self, arrays: list[mx.array]) -> None:
        # The copies keep what the arrays now point to, so that its address is not used again.
        self._kept = arrays, list(map(copy.copy, arrays))
        self._handles = [_Handle.from_address(id(array) + _HEADER) for array in arrays]
        self._before = b"".join(self._handles)

    def has_changed(self) -> bool:
        return b"".join(self._handles) != self._before


def _try_pass(model: nn.Module, length: int) -> None:
    """Run a copy of the model on a few tokens. The self-check reports any error."""
    with contextlib.suppress(*PROBE_ERRORS):
        mx.eval(model(mx.array(SAMPLE_TOKENS)[:, :length]))


def _version(value: object) -> bytes | None:
    return bytes(_Handle.from_address(id(value) + _HEADER)) if isinstance(value, mx.array) else None


def _gather(
    values: Iterable[object], containers: list[Collection[Any]], arrays: list[mx.array]
) -> None:
    """Add all that is among the values or inside them. A module is a dict."""
    for value in values:
        if isinstance(value, mx.array):
            arrays.append(value)
        elif isinstance(value, dict | list | tuple):
            containers.append(value)
            _gather(dict.values(value) if isinstance(value, dict) else value, containers, arrays)
