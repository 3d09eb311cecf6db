"""Answers top-k, chosen ids and draws from rows in the row cache."""

from collections.abc import Sequence

import numpy as np
import torch

from .._batch import Answer, Answers, Floats, Step
from .._reduce.ops import Chosen, Draw, Op, Rows, Top
from .._reduce.reduce import Reduction
from .._tokens import unpack
from .engine import AnyBatch
from .row_cache import RowCache

_ONE_ROW_OPS = frozenset([Top, Chosen, Draw])  # list an op here to have cached rows answer it

# A CPU draws from this many logprobs in about the time of an accelerator's whole step.
CELLS_AT_ONCE = 1 << 22
_SORTING_COST = 8  # of a draw that sorts its row, against one that does not


def split_off_cached(
    batches: list[AnyBatch], cache: RowCache, epoch: int, has_accelerator: bool
) -> tuple[list[AnyBatch], list[tuple[AnyBatch, list[Floats]]]]:
    """Split the queries into those for the model, and those with a cached row, with that row.

    The row cache is used only while that is faster than a step on an accelerator.
    """
    needed, cached, cost = [], [], 0
    for batch in batches:
        ops, adapter_id = () if batch.isolated else batch.ops, batch.adapter_id
        indices = [index for index, op in enumerate(ops) if type(op) in _ONE_ROW_OPS]
        # An older call's row is that of the same weights, since updates wait for calls.
        if rows := cache.get([(epoch, adapter_id, batch.contexts[index]) for index in indices]):
            found = {indices[at]: row for at, row in rows.items()}
            cost += sum(len(row) * _cost(ops[index]) for index, row in found.items())
            cached.append((batch.take(list(found)), list(found.values())))
            batch = batch.take([index for index in range(len(ops)) if index not in found])
        if batch.ids:
            needed.append(batch)
    return (batches, []) if has_accelerator and cost > CELLS_AT_ONCE else (needed, cached)


def _cost(op: Op[object]) -> int:
    if isinstance(op, Draw) and (op.top_k or op.top_p < 1):
        return _SORTING_COST
    return 0 if isinstance(op, Chosen) else 1


def answer_from_rows(batch: AnyBatch, rows: Sequence[Floats]) -> Answers[Answer]:
    """Answer each query from its row."""
    answers: Answers[Answer] = Answers()
    others = []
    for index, op in enumerate(batch.ops):
        if isinstance(op, Chosen):  # which needs no copy of its row
            answers.ids.append(batch.ids[index])
            answers.values.append(rows[index][unpack(op.ids)])
        else:
            others.append(index)
    size = max(1, CELLS_AT_ONCE // len(rows[0]))
    for start in range(0, len(others), size):
        some = batch.take(indices := others[start : start + size])
        try:
            answers.extend(_compute(some, [rows[index] for index in indices]))
        except (MemoryError, RuntimeError) as error:  # torch's lack of memory is the latter
            answers.errors |= dict.fromkeys(some.ids, error)
    return answers


def _compute(batch: AnyBatch, rows: list[Floats]) -> Answers[Answer]:
    logprobs, count = torch.from_numpy(np.stack(rows)), len(rows)
    dead = logprobs.amax(1, keepdim=True) == -torch.inf if Draw in map(type, batch.ops) else None
    places = range(count), [1] * count, [0] * count
    step = Step(batch.ids, batch.ops, batch.masks, batch.seeds, *places)
    return Reduction(Rows(logprobs, _no_hidden_states, dead), step).answers()


def _no_hidden_states() -> torch.Tensor:
    raise NotImplementedError("hidden states are not cached")
