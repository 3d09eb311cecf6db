"""Token-exact KV reuse: a prefix tree over vLLM's KV blocks. Knows nothing else of vLLM.

Between steps nothing is held, so any block can be evicted, least recently used first. Within one:

- A sequence that continues a partly filled block appends to it in place. Only forks pay for a copy.
- Copies run before the forward pass, so they carry only what a block held before the step.
- Each layer stores the step's new KV before it attends, so a sequence may share a block that
  another fills in the same step. It may also recompute a position in place, writing the same KV.

Offsets in this file count bytes of packed tokens, unless they are named for tokens.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from ..._seam.jobs import TOKEN_BYTES

# A fork waits a step for its source rather than recompute this much of it.
_WORTH_WAITING = 8 * TOKEN_BYTES


class Placement(NamedTuple):
    """Compute tokens `start` to `stop - 1`, with the KV of all up to `stop` in `block_ids`."""

    start: int
    stop: int
    block_ids: list[int]


class _Block:
    __slots__ = ("children", "id", "keys", "origin", "parent", "settled", "step", "tokens")

    def __init__(self, block_id: int, tokens: bytes, parent: "_Block | None") -> None:
        self.id = block_id  # for a root, the adapter's
        self.tokens = tokens
        self.parent = parent
        # Only full blocks have children, and no child's tokens are a prefix of another's.
        self.children: dict[bytes, _Block] = {}
        self.keys: list[bytes] = []  # of `children`, sorted
        # The step that last pinned this. For that step, block `origin` can be copied to get the
        # first `settled` bytes of `tokens`.
        self.step = -1
        self.origin = block_id
        self.settled = 0


def common_prefix(a: bytes, b: bytes) -> int:
    """The length of the whole tokens that both start with."""
    size = min(len(a), len(b))
    difference = int.from_bytes(a[:size]) ^ int.from_bytes(b[:size])
    same = size - (difference.bit_length() + 7) // 8
    return same - same % TOKEN_BYTES


class BlockTree:
    def __init__(self, block_ids: Iterable[int], block_tokens: int) -> None:
        self._all_ids = sorted(block_ids, reverse=True)
        self._size = block_tokens * TOKEN_BYTES
        self._step = 0
        self._pinned: list[_Block] = []  # parents before children
        self._copies: list[tuple[int, int]] = []
        self.clear()

    def clear(self) -> None:
        self._free = self._all_ids.copy()
        self._roots: dict[int, _Block] = {}
        # Children come before their parents, so the first is always a leaf.
        self._idle: OrderedDict[_Block, None] = OrderedDict()

    @property
    def exhausted(self) -> bool:
        return not (self._free or self._idle)

    def lost_blocks(self) -> int:
        """How many blocks are neither free nor reachable. Call it between steps."""
        found = set(self._free)
        pending = list(self._roots.values())
        while pending:
            children = pending.pop().children.values()
            found.update(child.id for child in children if child in self._idle)
            pending += children
        return len(self._all_ids) - len(found)

    def end_step(self) -> list[tuple[int, int]]:
        """Release the step's blocks, and return the (source, target) copies that precede it."""
        for block in reversed(self._pinned):
            self._idle[block] = None
        copies, self._copies, self._pinned = self._copies, [], []
        self._step += 1
        return copies

    def place(
        self, adapter_id: int, tokens: bytes, first_token: int, max_tokens: int, may_wait: bool
    ) -> Placement | None:
        """Add as much of a sequence to this step as `max_tokens` and the free blocks allow.

        Positions from `first_token` on are computed even if their KV is there. None means that
        the sequence gets nothing in this step.
        """
        size, first = self._size, first_token * TOKEN_BYTES
        node = self._roots.get(adapter_id) or _Block(adapter_id, b"", None)
        block_ids: list[int] = []
        offset = 0
        while (child := node.children.get(tokens[offset : offset + size])) is not None:
            if child.step != self._step:
                self._pin(child)
            block_ids.append(child.id)
            offset += len(child.tokens)
            node = child

        piece = tokens[offset : offset + size]
        near, common, source, settled = self._nearest(node, piece)
        in_place = near is not None and common == min(len(piece), len(near.tokens))
        if near is not None and in_place:
            self._pin(near)
            known = common
        elif not self._free and len(self._idle) == 1 and near in self._idle:
            self._free.append(self._take_id())  # the last block is needed more as room than as KV
            return self.place(adapter_id, tokens, first_token, max_tokens, may_wait)
        elif may_wait and min(common, first - offset) - settled >= _WORTH_WAITING:
            return None
        else:
            spare = len(self._free) + len(self._idle) > 1  # for both the source and the copy
            known = settled if spare and first > offset else 0

        start = min(offset + known, first)
        stop = min(len(tokens), start + max_tokens * TOKEN_BYTES)
        if stop <= offset:
            del block_ids[-(-stop // size) :]
        elif near is not None and (in_place or stop <= offset + common):
            self._pin(near)
            if stop - offset > len(near.tokens):
                self._extend(node, near, piece[: stop - offset])
            block_ids.append(near.id)
            stop = self._grow(near, tokens, offset + size, stop, block_ids)
        else:
            if source is not None and known:
                self._pin(source)
            stop = self._grow(node, tokens, offset, stop, block_ids)
            if source is not None and known:
                copy = node.children[piece[: stop - offset]]
                copy.origin, copy.settled = source.origin, known
                self._copies.append((source.origin, copy.id))
        if stop <= start:
            return None
        return Placement(start // TOKEN_BYTES, stop // TOKEN_BYTES, block_ids)

    def _nearest(self, node: _Block, piece: bytes) -> tuple[_Block | None, int, _Block | None, int]:
        """The child that has most in common with `piece`, then the one that is best to copy, each
        with how much. Both lie next to `piece` in sorted order."""
        near, common, source, settled = None, 0, None, 0
        index = bisect_left(node.keys, piece)
        for key in node.keys[max(index - 1, 0) : index + 1]:
            child, shared = node.children[key], common_prefix(key, piece)
            if shared > common or shared == len(key):
                near, common = child, shared
                if shared == len(key):
                    break
            usable = min(shared, child.settled) if child.step == self._step else shared
            if usable > settled:
                source, settled = child, usable
        return near, common, source, settled

    def _pin(self, block: _Block) -> None:
        if block.step != self._step:
            del self._idle[block]
            block.step, block.origin, block.settled = self._step, block.id, len(block.tokens)
            self._pinned.append(block)

    def _extend(self, parent: _Block, block: _Block, tokens: bytes) -> None:
        parent.keys[bisect_left(parent.keys, block.tokens)] = tokens  # it keeps its rank
        parent.children[tokens] = parent.children.pop(block.tokens)
        block.tokens = tokens

    def _grow(
        self, node: _Block, tokens: bytes, offset: int, stop: int, block_ids: list[int]
    ) -> int:
        """Hang new blocks for `tokens[offset:stop]` under `node`. Returns how far they reach."""
        while offset < stop:
            if self.exhausted:
                return offset
            block = _Block(self._take_id(), tokens[offset : min(offset + self._size, stop)], node)
            block.step = self._step
            self._pinned.append(block)
            node.keys.insert(bisect_left(node.keys, block.tokens), block.tokens)
            node.children[block.tokens] = block
            if node.parent is None:
                self._roots[node.id] = node
            block_ids.append(block.id)
            node, offset = block, offset + self._size
        return stop

    def _take_id(self) -> int:
        if self._free:
            return self._free.pop()
        block = self._idle.popitem(last=False)[0]
        parent = block.parent
        assert parent is not None and not block.children
        del parent.keys[bisect_left(parent.keys, block.tokens)]
        del parent.children[block.tokens]
        if parent.parent is None and not parent.children:
            del self._roots[parent.id]
        return block.id
