"""Token-exact KV reuse: a prefix tree over vLLM's KV blocks. Knows nothing else of vLLM.

A search starts from the *anchor* of a sequence's prefix, so it reads only the suffix.

Within one step:

- A sequence that continues a partly filled block appends to it in place. Only forks pay for a copy.
- Copies run before the model, so they carry only what a block held before the step.
- Each layer stores the step's new KV before it attends, so a sequence may share a block that
  another fills in the same step. It may also recompute a position in place, writing the same KV.

A guessed token is computed before it is known, so the tree only `reserve`s a slot for it. It joins
the tree by `adopt`, once somebody asks about it. Until then, real sequences may take its slot.
"""

from bisect import bisect_left
from collections.abc import Hashable, Iterator
from enum import Enum, auto

import msgspec

from ..._recent import Recent
from ..._tokens import PREFIX_UNIT, TOKEN_BYTES, Tokens, common_length
from .block_pool import BlockPool, Holder, Tables

_WORTH_WAITING = 8  # a fork waits a step for its source rather than recompute this many tokens
_UNKNOWN = b"?"  # a guessed token that has not reached the host


class Block(Holder):
    """A node of the tree. A root has no tokens, no ids and no parent."""

    __slots__ = ("children", "depth", "guessed", "keys", "parent", "settled", "tokens")

    def __init__(self, tokens: bytes, parent: "Block | None") -> None:
        self.tokens = tokens
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else 0
        # Only full blocks have children, and no child's tokens are a prefix of another's.
        self.children: dict[bytes, Block] = {}
        self.keys: list[bytes] = []  # of `children`, sorted
        self.settled = 0  # while this is pinned: how many of its tokens its `origin` holds
        self.guessed = b""  # the token, if any, whose KV a guess has put in the slot after `tokens`

    @property
    def has_dependants(self) -> bool:
        return bool(self.children)

    @property
    def length(self) -> int:
        return len(self.tokens) // TOKEN_BYTES

    def unlink(self) -> "Block | None":
        parent, self.parent = self.parent, None
        assert parent is not None and not self.children
        if not self.tokens:  # it was only reserved
            return None
        del parent.keys[bisect_left(parent.keys, self.tokens)]
        del parent.children[self.tokens]
        return parent if parent.depth and not parent.children else None

    def descendants(self) -> Iterator["Block"]:
        """Parents before their children."""
        pending = list(self.children.values())
        while pending:
            block = pending.pop()
            pending += block.children.values()
            yield block


class Anchor(msgspec.Struct, gc=False):
    """A full block, or a root, with the tables of the path to it."""

    block: Block
    tables: Tables

    def tables_to(self, last: Block) -> Tables:
        """The tables of the path to a block that is below this one, or on the way to it."""
        below, block = [], last
        while block.depth > self.block.depth:
            below.append(block.ids)
            assert block.parent is not None
            block = block.parent
        tables = [table[: block.depth] for table in self.tables]
        for table, ids in zip(tables, zip(*reversed(below), strict=True), strict=False):
            table += ids
        return tables


class Case(Enum):
    """Where a sequence continues, after the blocks that it matches whole."""

    APPEND = auto()  # in a cached block that is a prefix of its rest, or has its rest as a prefix
    FORK = auto()  # in a copy of a cached block from which it parts
    WAIT = auto()  # not in this step, which is still filling the block that it would copy
    FRESH = auto()  # in an empty block


_APPEND, _FORK, _WAIT, _FRESH = Case  # looking them up on the class is slow


class BlockMatch(msgspec.Struct, gc=False):
    case: Case
    known: int  # how many of the tokens need not be computed
    anchor: Anchor
    node: Block  # the last of the blocks that match whole, or the root
    offset: int  # the tokens in those
    rest: bytes  # the tokens after those
    near: Block | None  # the child of `node` that has most in common with the rest
    common: int
    source: Block | None  # the child that is best to copy


class BlockTree:
    """One tree for each owner: an adapter, or a job that shares nothing."""

    def __init__(self, pool: BlockPool, block_tokens: int, groups: int) -> None:
        self._pool = pool
        self._size = block_tokens
        self._bytes = block_tokens * TOKEN_BYTES
        self._groups = groups  # of layers; a node has one block for each
        self.clear()

    def clear(self) -> None:
        self._roots: dict[Hashable, Anchor] = {}
        self._anchors: Recent[Anchor] = Recent()  # by owner and prefix: the last block within that

    def blocks(self) -> Iterator[Holder]:
        return (block for root in self._roots.values() for block in root.block.descendants())

    def end_step(self) -> None:
        self._roots = {owner: root for owner, root in self._roots.items() if root.block.children}

    def cached(self, owner: Hashable, tokens: Tokens) -> int:
        """How many leading tokens are in the tree. It pins nothing."""
        _, node, offset, rest = self._walk(owner, tokens)
        return offset + self._nearest(node, rest[: self._bytes])[1]

    def blocks_needed(self, match: BlockMatch, end: int) -> int:
        """An upper bound on how many free blocks `place` would take."""
        has = match.node.depth + (match.case is _APPEND)
        return self._groups * max(0, -(-end // self._size) - has)

    def pin(self, block: Block) -> None:
        if block.step != self._pool.step:
            self._pool.pin(block)
            block.settled = len(block.tokens) // TOKEN_BYTES

    def match(self, owner: Hashable, tokens: Tokens, first: int, may_wait: bool) -> BlockMatch:
        """Pin the blocks that a sequence matches whole, and choose where it continues."""
        anchor, node, offset, rest = self._walk(owner, tokens)
        head, pool = rest[: self._bytes], self._pool
        near, common, source, settled = self._nearest(node, head)
        if near is not None and common * TOKEN_BYTES == min(len(head), len(near.tokens)):
            self.pin(near)
            known = offset + common
            return BlockMatch(_APPEND, known, anchor, node, offset, rest, near, common, None)
        if node.depth:
            self.pin(node)
        case, known = _FRESH, offset
        if near is not None:
            is_in_use = near.step == pool.step
            self.pin(near)
            if may_wait and min(common, first - offset) - settled >= _WORTH_WAITING:
                case = _WAIT
            elif source is not None:
                self.pin(source)
                if pool.make_room(self._groups):
                    case, known = _FORK, offset + settled
                elif not (is_in_use or near.children):
                    pool.evict(near)  # nothing else can be, so recompute its tokens
                    near, common, source = None, 0, None
        return BlockMatch(case, known, anchor, node, offset, rest, near, common, source)

    def place(self, match: BlockMatch, start: int, end: int) -> tuple[int, Block]:
        """Give blocks to a sequence that computes from `start <= match.known` on.

        Returns how far towards `end` the blocks reach, and the last of them.
        """
        last, offset, near = match.node, match.offset, match.near
        if end <= offset:  # it only recomputes
            while last.parent is not None and (last.depth - 1) * self._size >= end:
                last = last.parent
            return end, last
        rest, at = match.rest[: (end - offset) * TOKEN_BYTES], self._bytes
        if near is not None and (match.case is _APPEND or end <= offset + match.common):
            self._append(last := near, rest[:at])
        elif match.case is _FORK and start > offset:
            last = self._add(last, rest[:at], match.source)
            last.settled = match.known - offset
        else:
            at = 0
        while at < len(rest):
            if not self._pool.make_room(self._groups):
                return offset + at // TOKEN_BYTES, last
            last = self._add(last, rest[at : at + self._bytes])
            at += self._bytes
        return end, last

    def append_last(self, block: Block, tokens: Tokens) -> bool:
        """Add a sequence's last token to the block of the token before, if its place is free."""
        filled = (tokens.length - 1) % self._size
        if len(block.tokens) != filled * TOKEN_BYTES or not block.ids:
            return False
        self.pin(block)
        self._append(block, block.tokens + tokens.suffix[-TOKEN_BYTES:])
        return True

    def has_slot_after(self, last: Block, length: int) -> bool:
        """Whether a guess can follow a sequence of this length within the sequence's last block."""
        size = length % self._size * TOKEN_BYTES
        return len(last.tokens) == size and last.guessed is not _UNKNOWN

    def reserve(self, last: Block, length: int) -> Block:
        """The block for a guess after a sequence, whose last block is pinned.

        Unless that `has_slot_after` the sequence, it takes free blocks, and is outside the tree.
        Set its `guessed` before the next step is planned.
        """
        if self.has_slot_after(last, length):
            last.guessed = _UNKNOWN
            return last
        is_fork = length % self._size > 0
        block = Block(b"", last.parent if is_fork else last)
        self._pool.allocate(block, self._groups, last if is_fork else None)
        return block

    def adopt(self, last: Block, length: int, block: Block, token: bytes) -> Block | None:
        """Add a guess to the tree, given the arguments and the result of its `reserve`.

        Returns the block that now holds it, or None if its KV has been lost. Call it between steps.
        """
        if not (last.ids and block.ids):
            return None
        size = length % self._size * TOKEN_BYTES
        if len(last.tokens) == size and (block is not last or last.guessed == token):
            # For a fork too, since its source must not be a prefix of it.
            self._append(last, last.tokens + last.guessed)
        tokens = last.tokens[:size] + token
        if block is last:
            return last if last.tokens.startswith(tokens) else None
        parent = block.parent
        assert parent is not None
        index = bisect_left(parent.keys, tokens)
        if index < len(parent.keys) and parent.keys[index].startswith(tokens):
            return parent.children[parent.keys[index]]
        block.tokens, block.guessed = tokens, b""
        parent.keys.insert(index, tokens)
        parent.children[tokens] = block
        return block

    def discard(self, owner: Hashable, tokens: Tokens) -> None:
        """Free the blocks of a sequence, and all that follow from them. Call it between steps."""
        root, head = self._root(owner).block, tokens.slice(0, self._size)
        for first in [b for b in root.children.values() if common_length(b.tokens, head)]:
            for block in reversed([first, *first.descendants()]):
                self._pool.free(block)

    def anchor(self, owner: Hashable, prefix: bytes) -> Anchor:
        """The last block that lies within a prefix, as far as the tree has the prefix."""
        size = self._bytes
        if len(prefix) < size:
            return self._root(owner)
        stored = self._anchors.get((owner, prefix))
        anchor = stored or self._anchors.get((owner, prefix[: -PREFIX_UNIT * TOKEN_BYTES]))
        if anchor is None or not anchor.block.ids:
            anchor = self._root(owner)
        block = anchor.block
        at = block.depth * size
        while at + size <= len(prefix) and (child := block.children.get(prefix[at : at + size])):
            block = child
            at += size
        if block is not anchor.block:
            anchor = Anchor(block, anchor.tables_to(block))
        if block.depth and anchor is not stored:
            self._anchors.put((owner, prefix), anchor, len(prefix))
        return anchor

    def _root(self, owner: Hashable) -> Anchor:
        root = self._roots.get(owner)
        if root is None:
            root = self._roots[owner] = Anchor(Block(b"", None), [[]] * self._groups)
        return root

    def _walk(self, owner: Hashable, tokens: Tokens) -> tuple[Anchor, Block, int, bytes]:
        """A sequence's anchor, its last block that matches whole, that one's end, and the rest."""
        anchor = self.anchor(owner, tokens.prefix)
        node, at, size = anchor.block, 0, self._bytes
        start = node.depth * self._size
        rest = tokens.slice(start, tokens.length)
        while (child := node.children.get(rest[at : at + size])) is not None:
            at += len(child.tokens)
            node = child
        return anchor, node, start + at // TOKEN_BYTES, rest[at:]

    def _nearest(self, node: Block, head: bytes) -> tuple[Block | None, int, Block | None, int]:
        """Find two children of `node`: the closest to `head`, and the best to copy.

        Each is returned with how many tokens of `head` it has. They differ if this step is still
        filling the closest one. Both lie next to `head` in sorted order.
        """
        near, common, source, settled = None, 0, None, 0
        index = bisect_left(node.keys, head)
        for key in node.keys[max(index - 1, 0) : index + 1]:
            child = node.children[key]
            if head.startswith(key):
                return child, len(key) // TOKEN_BYTES, None, 0
            shared = common_length(key, head)
            if shared > common:
                near, common = child, shared
            usable = min(shared, child.settled) if child.step == self._pool.step else shared
            if usable > settled:
                source, settled = child, usable
        return near, common, source, settled

    def _append(self, block: Block, tokens: bytes) -> None:
        if len(tokens) > len(block.tokens):
            parent = block.parent
            assert parent is not None
            parent.keys[bisect_left(parent.keys, block.tokens)] = tokens  # it keeps its rank
            parent.children[tokens] = parent.children.pop(block.tokens)
            block.tokens, block.guessed = tokens, b""

    def _add(self, parent: Block, tokens: bytes, source: Block | None = None) -> Block:
        block = Block(tokens, parent)
        self._pool.allocate(block, self._groups, source)
        parent.keys.insert(bisect_left(parent.keys, tokens), tokens)
        parent.children[tokens] = block
        return block
