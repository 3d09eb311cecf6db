"""Knows which tokens of a step use which LoRA adapter."""

import math
from collections.abc import Iterator
from typing import Generic

import numpy as np

from .._batch import BASE_MODEL
from .._checkpoints.adapter_files import Factors, Matrix
from .._reduce.reduce import Indices


class Adapters(Generic[Matrix]):
    """The loaded adapters, and the runs of the current step's tokens that use each."""

    def __init__(self) -> None:
        self.loaded: dict[int, dict[str, Factors[Matrix]]] = {}
        self.reached: set[str] = set()  # the adapted layers that the model has called
        self._runs: list[tuple[int, slice]] = []
        self._size = 0

    def route(self, adapter_ids: Indices) -> None:
        """Set the adapter of each token that the layers will see next."""
        self._size = len(adapter_ids)
        self._runs = []
        if not adapter_ids.any():
            return
        starts = [0, *(np.flatnonzero(np.diff(adapter_ids)) + 1).tolist()]
        for start, stop in zip(starts, [*starts[1:], self._size], strict=True):
            if adapter_ids[start] != BASE_MODEL:
                run = slice(start, stop) if len(starts) > 1 else slice(None)
                self._runs.append((int(adapter_ids[start]), run))

    def updates(self, name: str, shape: tuple[int, ...]) -> Iterator[tuple[slice, Factors[Matrix]]]:
        """Yield the factors that a layer must apply, each with the slice of tokens that it is for.

        The tokens are the last axis but one of the layer's output, which has this `shape`.
        """
        self.reached.add(name)
        for adapter_id, run in self._runs:
            if (factors := self.loaded[adapter_id].get(name)) is None:
                continue
            if run != slice(None) and not shape[-2] == math.prod(shape[:-1]) == self._size:
                # Raising makes the engine retry in halves, until each half has one adapter.
                raise RuntimeError(
                    f"{name} can't mix adapters: its output is not one row per token"
                )
            yield run, factors
