"""A pool of KV, with the interface of mlx-lm's caches."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np

from .._local.network import Packed, Pool, UnsupportedModelError, visibility


class PackedStep:
    """The positions, slots and masks of one packed step.

    It also stands in for the caches' `offset`. Only `rotate` can read that, so a model that would
    use one offset for all tokens fails the self-check.
    """

    def __init__(self, packed: Packed) -> None:
        keys, self._depths, self._visible = visibility(packed.branches)
        self._positions = packed.positions
        self._masks: dict[int | None, mx.array] = {}
        self.pool_size = packed.pool_size
        self.keys = mx.array(keys.astype(np.int32))
        self.slots = mx.array(packed.slots.astype(np.int32))
        self.positions = mx.array(packed.positions.astype(np.int32))

    def mask(self, window: int | None) -> mx.array:
        if window not in self._masks:
            visible: Any = self._visible
            if window is not None:
                visible = visible & (self._depths > self._positions[:, None] - window)
            self._masks[window] = mx.array(visible)
        return self._masks[window]


class PoolCache:
    """One layer's view of the pool during a step."""

    def __init__(
        self, pool: Pool[mx.array], layer: int, window: int | None, step: PackedStep
    ) -> None:
        self.offset = self._step = step
        self._pool = pool
        self._layer = layer
        self._window = window
        self._written = False

    def make_mask(
        self, _: int, return_array: bool = False, window_size: int | None = None
    ) -> mx.array:
        return self._step.mask(window_size or self._window)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, ...]:
        """Store [1, key heads, tokens, size] keys and values, and return all the step reads."""
        if self._written:
            raise UnsupportedModelError("it uses one cache for several layers")
        self._written = True
        step = self._step
        new = [x[0].swapaxes(0, 1) for x in (keys, values)]
        if self._layer not in self._pool:
            self._pool[self._layer] = [mx.zeros((0, *x.shape[1:]), x.dtype) for x in new]
        stored = self._pool[self._layer]
        for i, x in enumerate(new):
            if (more := step.pool_size - stored[i].shape[0]) > 0:
                stored[i] = mx.concatenate([stored[i], mx.zeros((more, *x.shape[1:]), x.dtype)])
            stored[i][step.slots] = x
        return tuple(array[step.keys].swapaxes(0, 1)[None] for array in stored)


def rotate(rope: Callable[..., mx.array], x: mx.array, *args: object, **kwargs: object) -> mx.array:
    """Apply a rotary embedding at each token's own position.

    It takes one offset for each sequence, so each token is passed as a sequence.
    """
    step = kwargs.get("offset", args[0] if args else None)
    if not isinstance(step, PackedStep):
        return rope(x, *args, **kwargs)
    if len(args) + len(kwargs) != 1 or x.shape[0] != 1 or x.shape[-2] != step.positions.size:
        raise UnsupportedModelError("its rotary embedding is of an unknown kind")
    return rope(x.swapaxes(0, -2), offset=step.positions).swapaxes(0, -2)
