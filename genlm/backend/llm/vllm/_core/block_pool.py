"""The ids of vLLM's KV blocks: which are free, and which to evict next. Knows nothing of vLLM."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterable

Ids = tuple[int, ...]  # one block for each group of layers
Tables = list[list[int]]  # a sequence's block ids, for each group of layers
Copies = list[tuple[int, int]]  # (source, target) blocks, to copy before a step


class Holder(ABC):
    """Something that owns blocks: a node of the prefix tree, or a snapshot."""

    __slots__ = ("ids", "step")
    ids: Ids
    step: int  # the last that pinned it

    @abstractmethod
    def unlink(self) -> None:
        """Remove this from the index that finds it, because its blocks are being evicted."""


class BlockPool:
    """Hands out block ids. Those that a step uses are *pinned* until it ends.

    Any other can be evicted, the least recently used first.
    """

    def __init__(self, block_ids: Iterable[int]) -> None:
        self.step = 0
        self._all_ids = sorted(block_ids, reverse=True)
        self._pinned: list[Holder] = []
        self._fresh: list[int] = []
        self._copies: Copies = []
        self.clear()

    def clear(self) -> None:
        self.available = len(self._all_ids)  # free, or evictable
        self._free = self._all_ids.copy()
        self._idle: OrderedDict[Holder, None] = OrderedDict()

    def pin(self, holder: Holder) -> None:
        if holder.step != self.step:
            del self._idle[holder]
            holder.step = self.step
            self._pinned.append(holder)
            self.available -= len(holder.ids)

    def allocate(self, holder: Holder, count: int, source: Ids | None = None) -> None:
        """Give a new holder pinned blocks, which are filled from `source` before the step."""
        while len(self._free) < count:
            self.evict(next(iter(self._idle)))
        holder.ids, holder.step = tuple(self._free.pop() for _ in range(count)), self.step
        self._pinned.append(holder)
        self.available -= count
        if source is None:
            self._fresh += holder.ids
        else:
            self._copies += zip(source, holder.ids, strict=True)

    def evict(self, holder: Holder) -> None:
        del self._idle[holder]
        holder.unlink()
        self._free += holder.ids

    def end_step(self) -> tuple[list[int], Copies]:
        """Unpin all. Returns the new blocks that nothing fills, and the (source, target) copies."""
        for holder in reversed(self._pinned):  # so a block is evicted before its parent
            self._idle[holder] = None
        changes = self._fresh, self._copies
        self._pinned, self._fresh, self._copies = [], [], []
        self.available = len(self._all_ids)
        self.step += 1
        return changes

    def lost_blocks(self, indexed: Iterable[Holder]) -> int:
        """How many blocks are neither free nor with one of these. Call it between steps."""
        held = [i for holder in indexed if holder in self._idle for i in holder.ids]
        return len(self._all_ids) - len({*self._free, *held})
