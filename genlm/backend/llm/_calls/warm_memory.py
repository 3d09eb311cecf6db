"""Memory for the rows that callers get. Filling fresh pages takes several times as long."""

import math
import weakref
from collections import defaultdict

import numpy as np

from .._batch import Floats

_FEWEST = 1 << 14  # values; the C allocator keeps smaller blocks warm by itself
_MAX_IDLE = 1 << 27  # values, so 512 MiB


class WarmMemory:
    """Hands out arrays, and reuses an array's memory once the array has been dropped.

    A tensor from `torch.from_numpy`, and any view of that tensor, holds the array. A NumPy view of
    the array does not. Any thread may use this: lists and dicts need no lock for what it does.
    """

    def __init__(self) -> None:
        self._idle: defaultdict[int, list[Floats]] = defaultdict(list)  # by size
        self._idle_values = 0  # a race may make it wrong, until it next reaches the limit
        self._in_use: dict[int, weakref.ref[Floats]] = {}  # by the id of the memory

    def take(self, *shape: int) -> Floats:
        """An uninitialised array of float32."""
        count = math.prod(shape)
        if count < _FEWEST:
            return np.empty(shape, np.float32)
        step = 1 << count.bit_length() - 4  # so that batches of about one size share memory
        size = -(-count // step) * step
        try:
            memory = self._idle[size].pop()
            self._idle_values -= size
        except IndexError:
            memory = np.empty(size, np.float32)
        array = memory[:count].reshape(shape)
        self._in_use[id(memory)] = weakref.ref(array, lambda _: self._give_back(memory))
        return array

    def copy(self, row: Floats) -> Floats:
        if len(row) < _FEWEST:
            return row.copy()
        duplicate = self.take(len(row))
        duplicate[:] = row
        return duplicate

    def release(self) -> None:
        """Free the idle memory. What is in use now is freed with its array."""
        self._in_use, self._idle, self._idle_values = {}, defaultdict(list), 0

    def _give_back(self, memory: Floats) -> None:
        self._in_use.pop(id(memory), None)
        size = len(memory)
        if self._idle_values + size > _MAX_IDLE:  # the other sizes are older, so they go
            self._idle = defaultdict(list, {size: self._idle[size]})
            self._idle_values = size * len(self._idle[size])
        if self._idle_values + size <= _MAX_IDLE:
            self._idle[size].append(memory)
            self._idle_values += size
