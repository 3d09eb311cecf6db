"""For models with recurrent layers: snapshots of their state alone, over a shared pool of KV."""

from collections.abc import Hashable, Iterator

import numpy as np
import torch

from ..._reduce.reduce import Indices
from ..._schedule.jobs import Job, Piece
from ..engine import Chunks
from ..network import Branch, Network, Packed
from .slots import SlotPool, measure_slot
from .snapshot import SnapshotStrategy
from .states import State


class HybridStrategy(SnapshotStrategy):
    """Contexts of any lengths share a step, if each computes as many tokens."""

    name = "hybrid"

    def __init__(self, network: Network, budget: int, one_by_one: bool) -> None:
        slot_bytes = measure_slot(network, lambda one: network.run_hybrid(one, 1, [], None))
        for_slots = budget // (2 if slot_bytes else 16)
        super().__init__(network, budget - for_slots, one_by_one)
        self.pool = SlotPool(network, for_slots, slot_bytes)
        self._stores.append(self.pool)
        self.max_length = self.pool.capacity
        self._branches: list[Branch] = []  # of the step being planned

    def forward(self, jobs: list[Job], pieces: list[Piece], max_tokens: int) -> Chunks:
        self.pool.begin_step()
        self._branches = []
        try:
            yield from super().forward(jobs, pieces, max_tokens)
        except BaseException:
            self.clear()  # the tree lists slots that were never written
            raise

    def _known(self, job: Job) -> int:
        return self.pool.known(job)

    def _shape(self, piece: Piece[State | None]) -> Hashable:
        job, start, end, state = piece
        return end - start, job.adapter_id, state and state.layout

    def _admit(self, piece: Piece[State | None]) -> bool:
        job, start, end, _ = piece
        tree = self.pool
        node, path = tree.match(job.adapter_id, job.tokens.slice(0, end))
        if end - len(path) > tree.capacity - tree.pinned:
            return False
        if end > len(path):
            node, slots = tree.append(node, job.tokens.slice(len(path), end))
            path = np.concatenate([path, slots])
        if job.favoured and end == job.length:
            tree.favour(node)
        inputs = self._network.inputs
        runs = inputs.runs(job.tokens) if inputs.kinds else ()
        self._branches.append(Branch(job.adapter_id, path, np.arange(start, end), runs))
        return True

    def _run(
        self, batch: list[Piece[State | None]], tokens: Indices, rows: list[Indices], cache: object
    ) -> tuple[Iterator[torch.Tensor], object]:
        packed = Packed(
            self._branches,
            tokens=tokens.ravel(),
            positions=np.concatenate([branch.positions for branch in self._branches]),
            slots=np.concatenate([branch.path[branch.positions] for branch in self._branches]),
            adapter_ids=np.full(tokens.size, batch[0].job.adapter_id),
            pool_size=self.pool.size(),
        )
        return self._network.run_hybrid(packed, len(batch), rows, cache)
