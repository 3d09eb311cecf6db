"""Attention in which each of an image's positions sees all of them, as in Gemma 3.

vLLM's own needs a slower attention backend to be chosen at start-up, and its CPU backend has none.
So each layer attends causally, and those positions' results are then computed again here.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from ..._reduce.transfer import upload
from .._internals.inputs import Attention, PagedKv, RunnerHooks, after_each_call


class Span(NamedTuple):
    """The positions of an image that a step computes. They include its last."""

    cell: int  # where the first is among the step's tokens
    start: int  # in the context
    end: int
    tables: Sequence[Sequence[int]]  # the context's blocks, by layer group


class TwoWayAttention:
    def __init__(self, hooks: RunnerHooks, block_size: int) -> None:
        self._block_size = block_size
        self._layers = []
        readers: dict[object, PagedKv] = {}
        for layer, group in hooks.attention_layers():
            if (kind := (type(layer.impl), layer.kv_cache.shape)) not in readers:
                readers[kind] = PagedKv(layer)
            self._layers.append((layer, group, readers[kind]))

    @contextlib.contextmanager
    def applied_to(self, spans: Sequence[Span]) -> Iterator[None]:
        """`spans` is not read until the model runs."""
        with contextlib.ExitStack() as stack:
            for layer, group, reader in self._layers:
                attend = functools.partial(self._attend, spans, layer, group, reader)
                stack.enter_context(after_each_call(layer, "forward", attend))
            yield

    def _attend(
        self,
        spans: Sequence[Span],
        layer: Attention,
        group: int,
        reader: PagedKv,
        output: torch.Tensor,
        queries: torch.Tensor,
        *_: object,
    ) -> None:
        size, device = self._block_size, output.device
        shape = layer.num_kv_heads, layer.num_heads // layer.num_kv_heads, layer.head_size
        for cell, start, end, tables in spans:
            window, cells = layer.sliding_window or end, slice(cell, cell + end - start)
            low = max(start - window + 1, 0) // size * size
            blocks = upload(np.array(tables[group][low // size : -(-end // size)]), device)
            keys, values = reader.read(layer, blocks, size)[:, None, :, : end - low]
            # As in transformers, a window limits only how far back a position sees.
            places = torch.arange(low, end, device=device)
            is_seen = places > places[start - low :, None] - window
            # The heads that share a key are further queries of one head, so that no key is copied.
            own = queries[cells].reshape(-1, *shape).permute(1, 2, 0, 3).flatten(1, 2)
            result = scaled_dot_product_attention(
                own[None], keys, values, is_seen.repeat(shape[1], 1), scale=layer.impl.scale
            )
            output[cells] = (
                result.reshape(layer.num_heads, end - start, -1).transpose(0, 1).flatten(1)
            )
