"""The ids of vLLM's KV blocks: which are free, and which to evict next. Knows nothing of vLLM."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterable

Ids = tuple[int, ...]  # one block for each group of layers
Tables = list[list[int]]  # a sequence's block ids, for each group of layers
Copies = list[tuple[int, int]]  # (source, target) blocks, to copy before a step


class Holder(ABC):
    """Something that owns blocks: a node of the prefix tree, or a snapshot."""

    __slots__ = ("ids", "origin", "step")
    ids: Ids  # empty once it is evicted
    origin: Ids  # while it is pinned: the blocks that hold its contents before the step runs
    step: int  # the last step that pinned it

    @property
    def has_dependants(self) -> bool:
        """Whether other holders need this one, which keeps it from being evicted."""
        return False

    @property
    @abstractmethod
    def length(self) -> int:
        """How many tokens' state it holds."""

    @abstractmethod
    def unlink(self) -> "Holder | None":
        """Leave the index that finds this. Returns a holder that has lost its last dependant."""


class BlockPool:
    """Hands out block ids. Those that a step uses are *pinned* until it ends.

    An unpinned holder can be evicted, the least recently used first, unless it has dependants. So
    a step need pin only a sequence's last block, which protects all the blocks before it.
    """

    def __init__(self, block_ids: Iterable[int]) -> None:
        self.step = 0
        self.evicted = 0  # tokens
        self._all_ids = sorted(block_ids, reverse=True)
        self._pinned: dict[Holder, None] = {}
        self._fresh: list[int] = []
        self._copies: Copies = []
        self.clear()

    def clear(self) -> None:
        self._free = self._all_ids.copy()
        # Least recently used first. A holder with dependants may be missing.
        self._idle: OrderedDict[Holder, None] = OrderedDict()

    def pin(self, holders: Iterable[Holder]) -> None:
        for holder in holders:
            if holder.step != self.step:
                self._idle.pop(holder, None)
                holder.step, holder.origin = self.step, holder.ids
                self._pinned[holder] = None

    @property
    def free_blocks(self) -> int:
        return len(self._free)

    def evict_first(self, holder: Holder) -> None:
        """Put an unpinned holder next in line for eviction."""
        self._idle[holder] = None
        self._idle.move_to_end(holder, last=False)

    def make_room(self, count: int) -> bool:
        """Evict until this many blocks are free. Returns whether that was possible."""
        while len(self._free) < count:
            if not self._idle:
                return False
            holder, _ = self._idle.popitem(last=False)
            if not holder.has_dependants:
                self.evict(holder)
        return True

    def allocate(self, holder: Holder, count: int, source: Holder | None = None) -> None:
        """Pin a new holder with free blocks, which get a copy of `source` if that is given."""
        holder.ids = holder.origin = tuple(self._free[: -count - 1 : -1])
        del self._free[-count:]
        holder.step = self.step
        self._pinned[holder] = None
        if source is None:
            self._fresh += holder.ids
        else:
            holder.origin = source.origin
            self._copies += zip(source.origin, holder.ids, strict=True)

    def evict(self, holder: Holder) -> None:
        """`free` a holder to make room for another."""
        self.evicted += holder.length
        self.free(holder)

    def free(self, holder: Holder) -> None:
        """Free the blocks of a holder that has no dependants, and that this step does not use."""
        self._idle.pop(holder, None)
        self._pinned.pop(holder, None)
        self._free += holder.ids
        holder.ids = ()
        freed = holder.unlink()
        if freed is not None and freed.step != self.step and freed not in self._idle:
            self.evict_first(freed)

    def end_step(self) -> tuple[list[int], Copies]:
        """Unpin everything. Return the new blocks that get no copy, and the copies to make."""
        idle = self._idle
        for holder in reversed(self._pinned):  # so the step's first job is evicted last
            idle[holder] = None
        changes = self._fresh, self._copies
        self._pinned, self._fresh, self._copies = {}, [], []
        self.step += 1
        return changes

    def lost_blocks(self, indexed: Iterable[Holder]) -> int:
        """Count leaked blocks, neither free nor evictable from `indexed`. Call it between steps."""
        held = [i for h in indexed if h in self._idle or h.has_dependants for i in h.ids]
        return len(self._all_ids) - len({*self._free, *held})
