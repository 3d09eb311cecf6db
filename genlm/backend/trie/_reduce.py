"""Reducing leaf weights up a trie, a whole level at a time.

A node with one child has that child's value, so only items and forks get a slot in the working
table. Items come first; a fork's level is one above the highest fork beneath it. Values are only
ever combined, in float64: a difference of running totals would wipe out small weights.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from ._build import Edges
from ._weights import Row, snapshot, to_numpy

Op: TypeAlias = Literal["sum", "amax"]

_IDENTITY = {"sum": 0.0, "amax": -np.inf}
_UFUNC: dict[Op, np.ufunc] = {"sum": np.add, "amax": np.maximum}


class Plan(NamedTuple):
    """The order of work for one trie."""

    num_items: int
    num_slots: int
    levels: list[NDArray[np.intp]]  # each [2, edges]: the slots of forks, and of their children
    slot_of_node: NDArray[np.intp]


def make_plan(children: Sequence[Edges], leaves: Sequence[int]) -> Plan:
    """Plan the reduction of a trie whose nodes are numbered children first."""
    slot = [-1] * len(children)
    for position, leaf in enumerate(leaves):
        slot[leaf] = position
    height = [0] * len(leaves)  # by slot
    levels: defaultdict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for node, edges in enumerate(children):
        if len(edges) == 1:
            slot[node] = slot[node - 1]  # in post-order, the last child comes just before
        elif slot[node] < 0:
            below = [slot[child] for child in edges.values()]
            slot[node] = len(height)
            height.append(1 + max(map(height.__getitem__, below), default=0))
            targets, sources = levels[height[-1]]
            targets += [slot[node]] * len(below)
            sources += below
    return Plan(
        num_items=len(leaves),
        num_slots=len(height),
        levels=[np.array(levels[level], dtype=np.intp) for level in sorted(levels)],
        slot_of_node=np.array(slot, dtype=np.intp),
    )


class HostReducer:
    """Runs a plan in NumPy, on one thread, leaving the other cores to the model."""

    def __init__(self, plan: Plan, dtype: DTypeLike) -> None:
        self._plan = plan
        self._dtype = dtype

    def __call__(self, rows: Sequence[Row], op: Op) -> NDArray[np.floating]:
        plan = self._plan
        out = np.empty((len(rows), len(plan.slot_of_node)), self._dtype)
        table = np.empty(plan.num_slots)
        # Row by row, so that the table stays in cache. One row's NaN must not raise for all.
        with np.errstate(all="ignore"):
            for row, result in zip(rows, out, strict=True):
                table[: plan.num_items] = to_numpy(row)
                table[plan.num_items :] = _IDENTITY[op]
                for targets, sources in plan.levels:
                    _UFUNC[op].at(table, targets, table.take(sources))
                # The default mode would copy the result through a buffer.
                table.astype(out.dtype, copy=False).take(plan.slot_of_node, out=result, mode="clip")
        return out


class DeviceReducer:
    """Runs a plan in torch, on all rows at once, giving float32."""

    def __init__(self, plan: Plan, device: str) -> None:
        self._plan = plan
        self._levels = [torch.from_numpy(level).to(device) for level in plan.levels]
        self._slot_of_node = torch.from_numpy(plan.slot_of_node).to(device)

    def __call__(self, rows: Sequence[Row], op: Op) -> NDArray[np.floating]:
        plan, device = self._plan, self._slot_of_node.device
        shape = (len(rows), plan.num_slots)
        table = torch.full(shape, _IDENTITY[op], dtype=torch.float64, device=device)
        for row, slots in zip(rows, table, strict=True):
            slots[: plan.num_items] = torch.as_tensor(snapshot(row, str(device)))
        for targets, sources in self._levels:
            table.scatter_reduce_(1, targets.expand(len(rows), -1), table[:, sources], op)
        return table.float()[:, self._slot_of_node].cpu().numpy()
