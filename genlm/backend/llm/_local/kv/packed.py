"""The fastest strategy: all contexts' new tokens in one sequence, over a shared pool of KV.

An attention mask shows each token only its own context, so a fork copies nothing. That mask covers
every cached token, so a step's cost still grows with the contexts' length.
"""

import numpy as np

from ..._reduce.reduce import Indices
from ..._schedule.jobs import Job, Piece
from ..._tokens import unpack
from ..engine import Chunks
from ..inputs import nearest_ends
from ..network import Branch, Network, Packed
from .slots import SlotPool, measure_slot
from .strategy import Strategy


class PackedStrategy(Strategy):
    name = "packed"

    def __init__(self, network: Network, budget: int) -> None:
        super().__init__(network)
        slot_bytes = measure_slot(network, lambda one: list(network.run_packed(one, [one.slots])))
        self.pool = SlotPool(network, budget, slot_bytes)
        self._stores.append(self.pool)
        self.max_length = self.pool.capacity

    def forward(self, jobs: list[Job], pieces: list[Piece], max_tokens: int) -> Chunks:
        try:
            packed, wanted = self._pack(jobs, pieces, max_tokens)
            self._note_peak()
            rows, chunks = self._in_chunks(wanted)
            yield from zip(self._network.run_packed(packed, rows), chunks, strict=True)
        except BaseException:
            self.clear()  # the tree lists slots that were never written
            raise

    def cached(self, job: Job) -> int:
        return self.pool.known(job)

    def _pack(
        self, jobs: list[Job], pieces: list[Piece], max_tokens: int
    ) -> tuple[Packed, list[tuple[Job, int, Indices]]]:
        """Take as much of the jobs as fits in one step."""
        tree, inputs = self.pool, self._network.inputs
        tree.begin_step()
        branches: list[Branch] = []
        tokens: list[Indices] = []
        wanted: list[tuple[Job, int, Indices]] = []
        row_of: dict[int, int] = {}  # by slot: a token that several contexts need goes in once
        for job in jobs:
            limit = self.stable_end(job)
            node, path = tree.match(job.adapter_id, job.tokens.slice(0, limit))
            start = min(len(path), job.first)
            room = tree.token_limit(max_tokens) - len(row_of)
            most = min(limit, len(path) + tree.capacity - tree.pinned)
            end = min(most, start + room)
            if (runs := inputs.runs(job.tokens) if inputs.kinds else ()) and end > start:
                before, after = nearest_ends(runs, end)
                end = after if after <= most else before
            if end <= start:
                break
            if end > len(path):
                node, slots = tree.append(node, job.tokens.slice(len(path), end))
                path = np.concatenate([path, slots])
            needed = path[start:end].tolist()
            positions = np.array([p for p, slot in enumerate(needed, start) if slot not in row_of])
            rows = [row_of.setdefault(slot, len(row_of)) for slot in needed]
            pieces.append(Piece(job, end - len(positions), end))
            if len(positions):
                branches.append(Branch(job.adapter_id, path[: positions[-1] + 1], positions, runs))
                ids = unpack(job.tokens.slice(start, end))
                tokens.append(ids[positions - start].astype(np.int64))
            if end > job.first:
                wanted.append((job, job.first, np.array(rows[job.first - start :])))
            if job.favoured and end == limit:
                tree.favour(node)
        packed = Packed(
            branches,
            tokens=np.concatenate(tokens),
            positions=np.concatenate([b.positions for b in branches]),
            slots=np.array(list(row_of)),
            adapter_ids=np.repeat([b.adapter_id for b in branches], [len(t) for t in tokens]),
            pool_size=self.pool.size(),
        )
        return packed, wanted
