"""A network's pool of KV, with one slot for each token, and the tree that hands the slots out."""

from collections.abc import Callable

import numpy as np

from ..._schedule.jobs import Job
from ..network import Branch, Network, Packed
from .tree import KVTree

_MIN_SLOTS = 256
_MIN_SLOT_BYTES = 64  # for a model with no attention: the tree's own records take memory too
_MAX_MASK = 1 << 25  # tokens in a step times the slots that it reads


def measure_slot(network: Network, run: Callable[[Packed], object]) -> int:
    """The bytes of KV for one token, found by having `run` compute one."""
    zero = np.zeros(1, dtype=np.int64)
    try:
        run(Packed([Branch(0, zero, zero)], zero, zero, zero, zero, pool_size=1))
        return network.pool_bytes()
    finally:
        network.release_pool()


class SlotPool(KVTree):
    _size: int  # the slots that the network's pool has

    def __init__(self, network: Network, budget: int, slot_bytes: int) -> None:
        self.slot_bytes, self._network = slot_bytes, network
        self._reserve = network.lazy_bytes // slot_bytes if slot_bytes else 0
        super().__init__(budget // (slot_bytes or _MIN_SLOT_BYTES))

    @property
    def nbytes(self) -> int:
        """The memory that is resident."""
        return (self.extent if self._reserve else self._size) * self.slot_bytes

    def known(self, job: Job) -> int:
        """How many of a job's tokens have KV here, up to its first wanted position."""
        return min(job.first, self.cached(job.adapter_id, job.tokens.packed()))

    def token_limit(self, max_tokens: int) -> int:
        """`max_tokens`, or fewer if the step's attention mask would be too large."""
        return min(max_tokens, max(1, _MAX_MASK // (self.pinned + max_tokens)))

    def size(self) -> int:
        """How many slots the network's pool must have for the tree as it is now."""
        if self.extent > self._size:
            self._size = min(self.capacity, max(_MIN_SLOTS, self._reserve, self.extent * 3 // 2))
        return self._size

    def clear(self) -> None:
        super().clear()
        self._size = 0
        self._network.release_pool()
