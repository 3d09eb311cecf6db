"""The fast path: the new tokens of all contexts in one sequence, over a shared pool of KV."""

from collections import deque

import numpy as np

from ..._seam.engine import Work
from ..._seam.jobs import Job, unpack
from ..network import Branch, Network, Packed
from .strategy import Ask, Chunks, Path, in_chunks
from .tree import Indices, KVTree

_MAX_MASK = 1 << 25  # tokens in a pass times the slots that it reads
_MIN_POOL = 256


class PackedPath(Path):
    name = "packed"

    def __init__(self, network: Network, budget: int, step_size: int) -> None:
        self._network = network
        self._step_size = step_size
        self._pool_size = 0
        zero = np.zeros(1, dtype=np.int64)
        try:
            one_token = Packed([Branch(0, zero, zero)], zero, zero, zero, zero, pool_size=1)
            list(network.run_packed(one_token, [zero]))
            self.slot_bytes = network.pool_bytes()
        finally:
            network.release_pool()
        self.tree = KVTree(budget // self.slot_bytes)
        self.max_length = self.tree.capacity

    def forward(self, asks: list[Ask], work: Work) -> Chunks:
        pending = deque(asks)
        keep = False
        try:
            before = work.tokens_computed
            any_nan = False
            while pending:
                packed, wanted = self._next_pass(pending)
                rows, spans = in_chunks(wanted, self._network.num_embeddings)
                work.forward_steps += 1
                work.tokens_computed += len(packed.tokens)
                for logits, chunk in zip(
                    self._network.run_packed(packed, rows), spans, strict=True
                ):
                    # A mask does not stop NaN, so one context's overflow reaches its neighbours.
                    any_nan |= bool(logits[:, 0].isnan().any())
                    if any_nan and len(asks) > 1:
                        raise FloatingPointError("the model gave NaN; retry each context alone")
                    yield logits, chunk
            keep = not any_nan
            work.tokens_reused += sum(a.length for a in asks) - (work.tokens_computed - before)
        finally:
            if not keep:  # the tree lists slots that were never written, or hold NaN
                self.clear()

    def clear(self) -> None:
        self.tree.clear()
        self._pool_size = 0
        self._network.release_pool()

    def drop(self, adapter_id: int) -> None:
        self.tree.drop(adapter_id)

    def _next_pass(self, pending: deque[Ask]) -> tuple[Packed, list[tuple[Job, int, Indices]]]:
        """Take as much from the front of `pending` as fits in one pass."""
        tree = self.tree
        tree.begin_pass()
        branches: list[Branch] = []
        tokens: list[Indices] = []
        wanted: list[tuple[Job, int, Indices]] = []
        row_of: dict[int, int] = {}  # by slot: a token that several contexts need goes in once
        while pending and len(row_of) < self._step_size:
            ask = pending[0]
            job, first, length = ask
            node, path = tree.match(job.adapter_id, ask.tokens(0, length))
            start = min(len(path), first)
            limit = min(self._step_size, max(1, _MAX_MASK // (tree.pinned + self._step_size)))
            room = limit - len(row_of)
            stop = min(length, start + room, len(path) + tree.capacity - tree.pinned)
            if stop <= start:
                break
            if stop > len(path):
                node, slots = tree.append(node, ask.tokens(len(path), stop))
                path = np.concatenate([path, slots])
            needed = path[start:stop].tolist()
            positions = np.array([p for p, slot in enumerate(needed, start) if slot not in row_of])
            rows = [row_of.setdefault(slot, len(row_of)) for slot in needed]
            if len(positions):
                branches.append(Branch(job.adapter_id, path[: positions[-1] + 1], positions))
                tokens.append(unpack(job.tokens)[positions].astype(np.int64))
            if stop > first:
                wanted.append((job, first, np.array(rows[first - start :])))
            if stop < length:
                pending[0] = Ask(job, max(first, stop), length)
                break
            if job.favoured:
                tree.favour(node)
            pending.popleft()
        packed = Packed(
            branches,
            tokens=np.concatenate(tokens),
            positions=np.concatenate([b.positions for b in branches]),
            slots=np.array(list(row_of)),
            adapter_ids=np.repeat([b.adapter_id for b in branches], [len(t) for t in tokens]),
            pool_size=self._grow(),
        )
        return packed, wanted

    def _grow(self) -> int:
        extent = self.tree.extent
        reserve = self._network.lazy_bytes // self.slot_bytes
        if extent > self._pool_size:
            self._pool_size = min(self.tree.capacity, max(_MIN_POOL, reserve, extent * 3 // 2))
        resident = extent if reserve else self._pool_size
        self.peak_bytes = max(self.peak_bytes, resident * self.slot_bytes)
        return self._pool_size
