"""Token-exact KV reuse: a prefix tree over vLLM's KV blocks. Knows nothing else of vLLM.

A search starts from the `Anchor` of a sequence's prefix, so it reads only the suffix.

Within one step:

- A sequence that continues a partly filled block appends to it in place. Only forks pay for a copy.
- Copies run before the model, so they carry only what a block held before the step.
- Each layer stores the step's new KV before it attends, so a sequence may share a block that
  another fills in the same step. It may also recompute a position in place, writing the same KV.

A guessed token is computed before it is known, so the tree only reserves a slot for it. It joins
the tree by `adopt`, once somebody asks about it. Until then, real sequences may take its slot.
"""

import operator
from bisect import bisect_left
from collections.abc import Hashable, Iterable, Iterator, Mapping
from enum import Enum, auto

import msgspec

from ..._recent import Recent
from ..._tokens import PREFIX_UNIT, TOKEN_BYTES, Tokens, common_length
from .block_pool import BlockPool, Holder, Tables

_WORTH_WAITING = 8  # a fork waits a step for its source rather than recompute this many tokens
_UNKNOWN = b"?"  # a guessed token that has not reached the host

_tokens = operator.attrgetter("tokens")


class Block(Holder):
    """A node of the tree. A root has no tokens, no ids and no parent."""

    __slots__ = ("children", "depth", "grown_in", "guessed", "parent", "settled", "tokens")

    def __init__(self, tokens: bytes, parent: "Block | None") -> None:
        self.tokens = tokens
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else 0
        # Only full blocks have children, and no child's tokens are a prefix of another's.
        # So they stay sorted by their tokens, also when one of them gains more.
        self.children: list[Block] = []
        self.grown_in = -1  # the last step that has given it tokens
        self.settled = 0  # how many tokens it had before that step
        self.guessed = b""  # the token, if any, whose KV a guess has put in the slot after `tokens`

    @property
    def has_dependants(self) -> bool:
        return bool(self.children)

    @property
    def length(self) -> int:
        return len(self.tokens) // TOKEN_BYTES

    def rank(self, tokens: bytes) -> int:
        """The index of the first child whose tokens do not sort before these."""
        return bisect_left(self.children, tokens, key=_tokens)

    def child(self, tokens: bytes) -> "Block | None":
        index = self.rank(tokens)
        is_there = index < len(self.children) and self.children[index].tokens == tokens
        return self.children[index] if is_there else None

    def unlink(self) -> "Block | None":
        parent, self.parent = self.parent, None
        assert parent is not None and not self.children
        if not self.tokens:  # it was only reserved
            return None
        removed = parent.children.pop(parent.rank(self.tokens))
        assert removed is self
        return parent if parent.depth and not parent.children else None

    def descendants(self) -> Iterator["Block"]:
        """Parents before their children."""
        pending = self.children.copy()
        while pending:
            block = pending.pop()
            pending += block.children
            yield block


class Anchor(msgspec.Struct, gc=False):
    """A remembered place to start a search: the last full block within a prefix, or a root.

    `tables` has the block ids on the path from the root to `block`.
    """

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
    """What the tree has of a sequence, and how the sequence can continue from there."""

    case: Case
    known: int  # how many of the tokens need not be computed
    anchor: Anchor
    node: Block  # the last of the blocks that match whole, or the root
    offset: int  # how many tokens those whole blocks hold
    rest: bytes  # the tokens after those
    near: Block | None  # the child of `node` that has most in common with the rest
    common: int  # how many tokens `near` shares with the rest
    source: Block | None  # the child that is best to copy


class BlockTree:
    """Finds and stores KV blocks, in one tree for each *owner*: an adapter or an isolated job."""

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

    def match(self, owner: Hashable, tokens: Tokens, first: int, may_wait: bool) -> BlockMatch:
        """Pin the blocks that a sequence matches whole, and choose where it continues."""
        anchor, node, offset, rest = self._walk(owner, tokens)
        head, pool = rest[: self._bytes], self._pool
        near, common, source, settled = self._nearest(node, head)
        if near is not None and common * TOKEN_BYTES == min(len(head), len(near.tokens)):
            pool.pin([near])
            known = offset + common
            return BlockMatch(_APPEND, known, anchor, node, offset, rest, near, common, None)
        if node.depth:
            pool.pin([node])
        case, known = _FRESH, offset
        if near is not None:
            is_in_use = near.step == pool.step
            pool.pin([near])
            if may_wait and min(common, first - offset) - settled >= _WORTH_WAITING:
                case = _WAIT
            elif source is not None:
                pool.pin([source])
                if pool.make_room(self._groups):
                    case, known = _FORK, offset + settled
                elif not (is_in_use or near.children):
                    pool.evict(near)  # nothing else can be evicted, so recompute its tokens
                    (near, common, _, _), source = self._nearest(node, head), None
                    pool.pin([near] if near else [])  # a cut piece may end within this one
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
            self.fill({(last := near): rest[:at]})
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

    def fill(self, contents: Mapping[Block, bytes]) -> None:
        """Give each block these tokens, if they go on from those that it has."""
        step = self._pool.step
        for block, tokens in contents.items():
            if len(tokens) > (before := len(block.tokens)):
                if block.grown_in != step:
                    block.grown_in, block.settled = step, before // TOKEN_BYTES
                block.tokens, block.guessed = tokens, b""

    def reserve_slots(self, ends: Iterable[tuple[Block | None, int]]) -> list[bool]:
        """Reserve a guess's slot after each sequence, given as its pinned last block and length.

        The result is false where that block has no such slot. Set each reserved block's `guessed`
        before the next step is planned.
        """
        fits = []
        for last, length in ends:
            size = length % self._size * TOKEN_BYTES
            fits.append(last is None or (len(last.tokens) == size and last.guessed is not _UNKNOWN))
            if last is not None and fits[-1]:
                last.guessed = _UNKNOWN
        return fits

    def reserve_block(self, last: Block, length: int) -> Block:
        """Take free blocks, outside the tree, for a guess that found no slot."""
        is_fork = length % self._size > 0
        block = Block(b"", last.parent if is_fork else last)
        self._pool.allocate(block, self._groups, last if is_fork else None)
        return block

    def adopt(self, guesses: Iterable[tuple[Block, Block, Tokens]]) -> list[Block | None]:
        """Add guesses to the tree. Each has its source's last block, its own, and its context.

        Returns the block that now holds each, or None if its KV is lost. Call it between steps.
        """
        holders: list[Block | None] = []
        for last, block, tokens in guesses:
            size = (tokens.length - 1) % self._size * TOKEN_BYTES
            token = tokens.suffix[-TOKEN_BYTES:]
            if not (last.ids and block.ids):
                holders.append(None)
                continue
            # A fork's source takes its own guess too, since it must not be a prefix of the fork.
            if len(last.tokens) == size and (block is not last or last.guessed == token):
                last.tokens, last.guessed = last.tokens + last.guessed, b""
            if block is last:
                holders.append(last if last.tokens.startswith(token, size) else None)
            else:
                holders.append(self._link(block, last.tokens[:size] + token))
        return holders

    def discard(self, owner: Hashable, tokens: Tokens) -> None:
        """Free the blocks of a sequence, and all that follow from them. Call it between steps."""
        root, head = self._root(owner).block, tokens.slice(0, self._size)
        for first in [b for b in root.children if common_length(b.tokens, head)]:
            for block in reversed([first, *first.descendants()]):
                self._pool.free(block)

    def anchor(self, owner: Hashable, prefix: bytes) -> Anchor:
        """Find and remember the anchor of a prefix, as far as the tree has that prefix."""
        size = self._bytes
        if len(prefix) < size:
            return self._root(owner)
        stored = self._anchors.get((owner, prefix))
        anchor = stored or self._anchors.get((owner, prefix[: -PREFIX_UNIT * TOKEN_BYTES]))
        if anchor is None or not anchor.block.ids:
            anchor = self._root(owner)
        block = anchor.block
        at = block.depth * size
        while at + size <= len(prefix) and (child := block.child(prefix[at : at + size])):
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
        """Return the anchor, the last wholly matching block, its end, and the remaining tokens."""
        anchor = self.anchor(owner, tokens.prefix)
        node, at, size = anchor.block, 0, self._bytes
        start = node.depth * self._size
        rest = tokens.slice(start, tokens.length)
        while (child := node.child(rest[at : at + size])) is not None:
            at += len(child.tokens)
            node = child
        return anchor, node, start + at // TOKEN_BYTES, rest[at:]

    def _nearest(self, node: Block, head: bytes) -> tuple[Block | None, int, Block | None, int]:
        """Find two children of `node`: the closest to `head`, and the best to copy.

        Each is returned with how many tokens of `head` it has. They differ if this step is still
        filling the closest one. Both lie next to `head` in sorted order.
        """
        near, common, source, settled = None, 0, None, 0
        index = node.rank(head)
        for child in node.children[max(index - 1, 0) : index + 1]:
            if head.startswith(key := child.tokens):
                return child, len(key) // TOKEN_BYTES, None, 0
            shared = common_length(key, head)
            if shared > common:
                near, common = child, shared
            usable = min(shared, child.settled) if child.grown_in == self._pool.step else shared
            if usable > settled:
                source, settled = child, usable
        return near, common, source, settled

    def _link(self, block: Block, tokens: bytes) -> Block:
        """Put a reserved block in the tree, unless another has these tokens. Returns the holder."""
        parent = block.parent
        assert parent is not None
        siblings, index = parent.children, parent.rank(tokens)
        if index < len(siblings) and siblings[index].tokens.startswith(tokens):
            return siblings[index]
        block.tokens, block.guessed = tokens, b""
        siblings.insert(index, block)
        return block

    def _add(self, parent: Block, tokens: bytes, source: Block | None = None) -> Block:
        block = Block(tokens, parent)
        block.grown_in = self._pool.step
        self._pool.allocate(block, self._groups, source)
        parent.children.insert(parent.rank(tokens), block)
        return block
