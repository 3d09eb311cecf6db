"""Which slot of a KV pool holds which token of which context. It touches no KV itself."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..._reduce.reduce import Indices
from ..._tokens import TOKEN_BYTES, Tokens, common_length

_NO_SLOTS: Indices = np.empty(0, dtype=np.int64)


class _Node:
    """A run of tokens without a fork. A root has no tokens and no parent."""

    __slots__ = ("children", "favoured", "parent", "slots", "start", "tokens", "used")

    def __init__(self, parent: "_Node | None", tokens: bytes, slots: Indices) -> None:
        self.parent = parent
        self.start: int = parent.end if parent else 0  # the position of its first token
        self.tokens = tokens
        self.slots = slots
        self.children: dict[bytes, _Node] = {}  # by first token
        self.favoured = False  # if so, its ancestors are too
        self.used = -1  # the last step that used it

    @property
    def end(self) -> int:
        return self.start + len(self.slots)

    def walk(self) -> Iterator["_Node"]:
        stack = [self]
        while stack:
            node = stack.pop()
            stack.extend(node.children.values())
            yield node


class _Match(NamedTuple):
    adapter_id: int
    tokens: bytes
    node: _Node  # the last that they reached
    slots: Indices


class KVTree:
    """A radix tree per adapter over `capacity` slots, with least-recently-used eviction.

    What the current step has used is pinned. Favoured contexts go last, for up to half the slots.
    A search starts where it parts from the last match, so a step walks a shared path only once.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.evicted = 0  # tokens
        self._step = 0
        self.clear()

    def clear(self) -> None:
        self.extent = 0  # no slot from here on has been handed out
        self.pinned = 0
        self._free: list[int] = []
        self._favoured_slots = 0
        self._roots: dict[int, _Node] = {}
        # The order of eviction, oldest first. A node comes after its children.
        # Pinned nodes are in neither.
        self._ordinary: OrderedDict[_Node, None] = OrderedDict()
        self._favoured: OrderedDict[_Node, None] = OrderedDict()
        self._pinned_nodes: list[_Node] = []
        self._last_match: _Match | None = None  # of this step

    def begin_step(self) -> None:
        """Unpin everything."""
        self._unpin()
        while self._favoured_slots > self.capacity // 2:
            node, _ = self._favoured.popitem(last=False)
            node.favoured = False
            self._favoured_slots -= len(node.slots)
            self._ordinary[node] = None

    def cached(self, adapter_id: int, tokens: bytes) -> int:
        """How many leading tokens are stored. It pins nothing."""
        node, slots = self._resume(adapter_id, tokens)
        at = len(slots) * TOKEN_BYTES
        while (child := node.children.get(tokens[at : at + TOKEN_BYTES])) is not None:
            if not tokens.startswith(child.tokens, at):
                return at // TOKEN_BYTES + common_length(child.tokens, tokens[at:])
            node = child
            at += len(node.tokens)
        return at // TOKEN_BYTES

    def match(self, adapter_id: int, tokens: bytes) -> tuple[_Node, Indices]:
        """Pin the longest stored prefix of `tokens`. Returns its last node and its slots."""
        node, slots = self._resume(adapter_id, tokens)
        runs, at = [slots], len(slots) * TOKEN_BYTES
        while (child := node.children.get(tokens[at : at + TOKEN_BYTES])) is not None:
            if not tokens.startswith(child.tokens, at):
                child = self._split(node, child, common_length(child.tokens, tokens[at:]))
            node = child
            runs.append(node.slots)
            at += len(node.tokens)
        self._pin(node)
        self._last_match = _Match(adapter_id, tokens, node, slots := np.concatenate(runs))
        return node, slots

    def append(self, node: _Node, tokens: bytes) -> tuple[_Node, Indices]:
        """Store `tokens` after a node just matched. They must fit in the unpinned slots."""
        slots = self._allocate(len(tokens) // TOKEN_BYTES)
        if node.parent is not None and not node.children and not node.favoured:
            node.tokens += tokens
            node.slots = np.concatenate([node.slots, slots])
            self.pinned += len(slots)
            return node, slots
        child = node.children[tokens[:TOKEN_BYTES]] = _Node(node, tokens, slots)
        self._pin(child)
        return child, slots

    def favour(self, node: _Node) -> None:
        """Favour the context that ends at a node just matched or appended."""
        while node.parent is not None and not node.favoured:
            node.favoured = True
            self._favoured_slots += len(node.slots)
            node = node.parent

    def drop(self, adapter_id: int) -> None:
        self._free_all(self._roots.pop(adapter_id, None))

    def discard(self, adapter_id: int, tokens: Tokens) -> None:
        """Forget every context that starts as `tokens` does."""
        if (root := self._roots.get(adapter_id)) is not None:
            self._free_all(root.children.pop(tokens.slice(0, 1), None))

    def audit(self) -> None:
        """Assert that every slot is free or has one owner, and that eviction finds leaves."""
        self._unpin()
        nodes = [n for root in self._roots.values() for n in root.walk() if n.parent is not None]
        owned = [slot for node in nodes for slot in node.slots.tolist()]
        assert sorted(owned + self._free) == list(range(self.extent))
        assert self.extent <= self.capacity
        assert self._favoured_slots == sum(len(n.slots) for n in nodes if n.favoured)
        rank = {node: i for i, node in enumerate([*self._ordinary, *self._favoured])}
        assert len(rank) == len(nodes)
        for node in nodes:
            assert node in self._queue_of(node)
            assert len(node.tokens) == len(node.slots) * TOKEN_BYTES > 0
            for key, child in node.children.items():
                assert child.parent is node and child.tokens.startswith(key)
                assert child.start == node.end and rank[child] < rank[node]

    def _queue_of(self, node: _Node) -> OrderedDict[_Node, None]:
        return self._favoured if node.favoured else self._ordinary

    def _free_all(self, top: _Node | None) -> None:
        self._unpin()
        for node in top.walk() if top else ():
            self._queue_of(node).pop(node, None)
            self._trim(node, len(node.slots))

    def _split(self, parent: _Node, node: _Node, length: int) -> _Node:
        cut = length * TOKEN_BYTES
        head = _Node(parent, node.tokens[:cut], node.slots[:length].copy())
        head.favoured, head.used = node.favoured, node.used
        node.parent, node.tokens, node.slots = head, node.tokens[cut:], node.slots[length:].copy()
        node.start = head.end
        if head.used == self._step:
            self._pinned_nodes.append(head)
        head.children[node.tokens[:TOKEN_BYTES]] = node
        parent.children[head.tokens[:TOKEN_BYTES]] = head
        return head

    def _resume(self, adapter_id: int, tokens: bytes) -> tuple[_Node, Indices]:
        """A node that `tokens` pass through, and the slots up to its end."""
        last = self._last_match
        if last is None or last.adapter_id != adapter_id:
            if adapter_id not in self._roots:
                self._roots[adapter_id] = _Node(None, b"", _NO_SLOTS)
            return self._roots[adapter_id], _NO_SLOTS
        node, shared = last.node, min(common_length(last.tokens, tokens), len(last.slots))
        while node.parent is not None and node.end > shared:
            node = node.parent
        return node, last.slots[: node.end]

    def _pin(self, node: _Node) -> None:
        while node.parent is not None and node.used != self._step:
            self._queue_of(node).pop(node, None)
            self._pinned_nodes.append(node)
            node.used = self._step
            self.pinned += len(node.slots)
            node = node.parent

    def _unpin(self) -> None:
        for node in sorted(self._pinned_nodes, key=lambda node: -node.start):
            self._queue_of(node)[node] = None
        self._pinned_nodes, self._last_match, self.pinned = [], None, 0
        self._step += 1

    def _allocate(self, count: int) -> Indices:
        assert count <= self.capacity - self.pinned
        fresh = min(max(count - len(self._free), 0), self.capacity - self.extent)
        self._free.extend(range(self.extent, self.extent + fresh))
        self.extent += fresh
        self.evicted += max(count - len(self._free), 0)
        for queue in (self._ordinary, self._favoured):
            while len(self._free) < count and queue:
                leaf = next(iter(queue))
                if count - len(self._free) >= len(leaf.slots):
                    assert leaf.parent is not None
                    del queue[leaf], leaf.parent.children[leaf.tokens[:TOKEN_BYTES]]
                self._trim(leaf, min(count - len(self._free), len(leaf.slots)))
        slots = np.array(sorted(self._free[-count:]), dtype=np.int64)
        del self._free[-count:]
        return slots

    def _trim(self, node: _Node, count: int) -> None:
        keep = len(node.slots) - count
        self._free.extend(node.slots[keep:].tolist())
        self._favoured_slots -= count * node.favoured
        node.tokens, node.slots = node.tokens[: keep * TOKEN_BYTES], node.slots[:keep]
