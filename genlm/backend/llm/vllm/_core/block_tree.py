"""Token-exact KV reuse: a prefix tree over vLLM's KV blocks. Knows nothing else of vLLM.

Within one step:

- A sequence that continues a partly filled block appends to it in place. Only forks pay for a copy.
- Copies run before the model, so they carry only what a block held before the step.
- Each layer stores the step's new KV before it attends, so a sequence may share a block that
  another fills in the same step. It may also recompute a position in place, writing the same KV.
"""

from bisect import bisect_left
from collections.abc import Hashable, Iterator
from enum import Enum, auto
from typing import NamedTuple

from ..._seam.tokens import TOKEN_BYTES, common_length
from .block_pool import BlockPool, Holder, Ids, Tables

_WORTH_WAITING = 8  # a fork waits a step for its source rather than recompute this many tokens


class _Block(Holder):
    __slots__ = ("children", "keys", "origin", "parent", "settled", "tokens")

    def __init__(self, tokens: bytes, parent: "_Block | None") -> None:
        self.tokens = tokens
        self.parent = parent
        # Only full blocks have children, and no child's tokens are a prefix of another's.
        self.children: dict[bytes, _Block] = {}
        self.keys: list[bytes] = []  # of `children`, sorted
        # While this is pinned: the blocks to copy for a fork, and how many of this block's
        # tokens they hold before the step runs.
        self.origin: Ids = ()
        self.settled = 0

    def unlink(self) -> None:
        assert self.parent is not None and not self.children
        del self.parent.keys[bisect_left(self.parent.keys, self.tokens)]
        del self.parent.children[self.tokens]

    def descendants(self) -> Iterator["_Block"]:
        """Parents before their children."""
        pending = list(self.children.values())
        while pending:
            block = pending.pop()
            pending += block.children.values()
            yield block


class Case(Enum):
    """Where a sequence continues, after the blocks that it matches whole."""

    APPEND = auto()  # in a cached block that is a prefix of its tail, or has its tail as a prefix
    FORK = auto()  # in a copy of a cached block from which it parts
    WAIT = auto()  # not in this step, which is still filling the block that it would copy
    FRESH = auto()  # in an empty block


class BlockMatch(NamedTuple):
    case: Case
    known: int  # how many of the tokens need not be computed
    tokens: bytes
    path: list[_Block]  # the root, then the blocks that match whole
    offset: int  # the tokens in those
    near: _Block | None  # the child of the last that has most in common with the rest
    common: int
    source: _Block | None  # the child that is best to copy


class BlockTree:
    """One tree for each owner: an adapter, or a job that shares nothing."""

    def __init__(self, pool: BlockPool, block_tokens: int, groups: int) -> None:
        self._pool = pool
        self._size = block_tokens
        self._groups = groups  # of layers; a node has one block for each
        self._roots: dict[Hashable, _Block] = {}

    def clear(self) -> None:
        self._roots.clear()

    def blocks(self) -> Iterator[Holder]:
        return (block for root in self._roots.values() for block in root.descendants())

    def end_step(self) -> None:
        self._roots = {owner: root for owner, root in self._roots.items() if root.children}

    def cached(self, owner: Hashable, tokens: bytes) -> int:
        """How many leading tokens are in the tree. It pins nothing."""
        path, offset = self._walk(owner, tokens)
        return offset + self._nearest(path[-1], self._tail(tokens, offset))[1]

    def blocks_needed(self, match: BlockMatch, end: int) -> int:
        """An upper bound on how many of the available blocks `place` would take."""
        pinned = len(match.path) - 1 + (match.case is Case.APPEND)
        return self._groups * (max(0, -(-end // self._size) - pinned) + (match.case is Case.FORK))

    def match(self, owner: Hashable, tokens: bytes, first: int, may_wait: bool) -> BlockMatch:
        """Pin the blocks that a sequence matches whole, and choose where it continues."""
        path, offset = self._walk(owner, tokens)
        for block in path[1:]:
            self._pin(block)
        tail = self._tail(tokens, offset)
        near, common, source, settled = self._nearest(path[-1], tail)
        room_to_copy = self._pool.available >= 2 * self._groups  # for the source and the copy
        case, known = Case.FRESH, offset
        if near is not None and common * TOKEN_BYTES == min(len(tail), len(near.tokens)):
            case, known = Case.APPEND, offset + common
            self._pin(near)
        elif near is not None and near.step != self._pool.step and not room_to_copy:
            # Only `near` can be evicted, so evict it and recompute.
            self._pool.evict(near)
            near, common, source = None, 0, None
        elif may_wait and min(common, first - offset) - settled >= _WORTH_WAITING:
            case = Case.WAIT
        elif settled and room_to_copy:
            case, known = Case.FORK, offset + settled
        return BlockMatch(case, known, tokens, path, offset, near, common, source)

    def place(self, match: BlockMatch, start: int, end: int) -> tuple[int, Tables]:
        """Give blocks to a sequence that computes from `start <= match.known` on.

        Returns how far towards `end` the available blocks reach, and each group's block table.
        """
        case, known, tokens, path, offset, near, common, source = match
        blocks = path[1:]
        if end <= offset:  # it only recomputes
            del blocks[-(-end // self._size) :]
        elif near is not None and (case is Case.APPEND or end <= offset + common):
            self._append(near, self._tail(tokens[: end * TOKEN_BYTES], offset))
            blocks.append(near)
            end = self._grow(near, tokens, offset + self._size, end, blocks)
        elif source is not None and case is Case.FORK and start > offset:
            self._pin(source)
            copy = self._add(path[-1], self._tail(tokens[: end * TOKEN_BYTES], offset), source)
            copy.origin, copy.settled = source.origin, known - offset
            blocks.append(copy)
            end = self._grow(copy, tokens, offset + self._size, end, blocks)
        else:
            end = self._grow(path[-1], tokens, offset, end, blocks)
        return end, [[block.ids[group] for block in blocks] for group in range(self._groups)]

    def discard(self, owner: Hashable, tokens: bytes) -> None:
        """Evict the blocks of a sequence, and all that follow from them. Call it between steps."""
        root, head = self._walk(owner, b"")[0][0], self._tail(tokens, 0)
        for first in [b for b in root.children.values() if common_length(b.tokens, head)]:
            for block in reversed([first, *first.descendants()]):
                self._pool.evict(block)

    def _tail(self, tokens: bytes, offset: int) -> bytes:
        return tokens[offset * TOKEN_BYTES : (offset + self._size) * TOKEN_BYTES]

    def _walk(self, owner: Hashable, tokens: bytes) -> tuple[list[_Block], int]:
        node = self._roots.get(owner)
        if node is None:
            node = self._roots[owner] = _Block(b"", None)
        path, at, size = [node], 0, self._size * TOKEN_BYTES
        while (child := node.children.get(tokens[at : at + size])) is not None:
            path.append(child)
            at += len(child.tokens)
            node = child
        return path, at // TOKEN_BYTES

    def _nearest(self, node: _Block, tail: bytes) -> tuple[_Block | None, int, _Block | None, int]:
        """Find two children of `node`: the closest to `tail`, and the best to copy.

        Each is returned with how many tokens of `tail` it has. They differ if this step is still
        filling the closest one. Both lie next to `tail` in sorted order.
        """
        near, common, source, settled = None, 0, None, 0
        index = bisect_left(node.keys, tail)
        for key in node.keys[max(index - 1, 0) : index + 1]:
            child = node.children[key]
            if tail.startswith(key):
                return child, len(key) // TOKEN_BYTES, None, 0
            shared = common_length(key, tail)
            if shared > common:
                near, common = child, shared
            usable = min(shared, child.settled) if child.step == self._pool.step else shared
            if usable > settled:
                source, settled = child, usable
        return near, common, source, settled

    def _pin(self, block: _Block) -> None:
        if block.step != self._pool.step:
            self._pool.pin(block)
            block.origin, block.settled = block.ids, len(block.tokens) // TOKEN_BYTES

    def _append(self, block: _Block, tokens: bytes) -> None:
        self._pin(block)
        if len(tokens) > len(block.tokens):
            parent = block.parent
            assert parent is not None
            parent.keys[bisect_left(parent.keys, block.tokens)] = tokens  # it keeps its rank
            parent.children[tokens] = parent.children.pop(block.tokens)
            block.tokens = tokens

    def _add(self, parent: _Block, tokens: bytes, source: _Block | None = None) -> _Block:
        block = _Block(tokens, parent)
        self._pool.allocate(block, self._groups, source.origin if source else None)
        parent.keys.insert(bisect_left(parent.keys, tokens), tokens)
        parent.children[tokens] = block
        return block

    def _grow(
        self, node: _Block, tokens: bytes, offset: int, end: int, blocks: list[_Block]
    ) -> int:
        """Add empty blocks below `node`, from `offset` to `end`. Returns how far they reach."""
        tokens = tokens[: end * TOKEN_BYTES] if offset < end else b""
        while offset < end:
            if self._pool.available < self._groups:
                return offset
            node = self._add(node, self._tail(tokens, offset))
            blocks.append(node)
            offset += self._size
        return end
