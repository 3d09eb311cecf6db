"""Answers top-k, chosen ids and draws from rows in the row cache."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from .._reduce.ops import Answer, Chosen, Draw, Pick, Rows, Top
from .._tokens import unpack
from .engine import Outcome

OneRowOp = Top | Chosen | Draw
ONE_ROW_OPS = frozenset([Top, Chosen, Draw])

# A CPU draws from this many logprobs in about the time of an accelerator's whole step.
CELLS_AT_ONCE = 1 << 22
_SORTING_COST = 8  # of a draw that sorts its row, against one that does not


class CachedRead(NamedTuple):
    read_id: int
    op: OneRowOp
    row: Answer


def suit_an_accelerator(reads: Iterable[CachedRead]) -> bool:
    """Whether an accelerator's step would answer these sooner than a CPU does from their rows."""
    return sum(len(row) * _cost(op) for _, op, row in reads) > CELLS_AT_ONCE


def _cost(op: OneRowOp) -> int:
    if isinstance(op, Draw) and (op.top_k or op.top_p < 1):
        return _SORTING_COST
    return 0 if isinstance(op, Chosen) else 1


def answer_from_rows(reads: Sequence[CachedRead]) -> Iterator[Outcome]:
    by_kind: defaultdict[Hashable, list[CachedRead]] = defaultdict(list)
    for read in reads:
        if isinstance(read.op, Chosen):  # which needs no copy of its row
            yield read.read_id, read.row[unpack(read.op.ids)]
        else:
            by_kind[read.op.kind].append(read)
    for alike in by_kind.values():
        size = max(1, CELLS_AT_ONCE // len(alike[0].row))
        for start in range(0, len(alike), size):
            chunk = alike[start : start + size]
            answers: Sequence[Answer | Exception]
            try:
                answers = _compute(chunk)
            except (MemoryError, RuntimeError) as error:  # torch's lack of memory is the latter
                answers = [error] * len(chunk)
            yield from zip((read.read_id for read in chunk), answers, strict=True)


def _compute(reads: list[CachedRead]) -> list[Answer]:
    logprobs, first = torch.from_numpy(np.stack([read.row for read in reads])), reads[0].op
    dead = logprobs.amax(1, keepdim=True) == -torch.inf if type(first) is Draw else None
    rows = Rows(logprobs, _no_hidden_states, dead)
    picks = [Pick(read.op, row, 0, 1) for row, read in enumerate(reads)]
    values = first.compute(rows, picks).numpy()  # type: ignore[arg-type]
    ends = itertools.accumulate(read.op.values_per_row(rows) for read in reads)
    return np.split(values, list(ends)[:-1])


def _no_hidden_states() -> torch.Tensor:
    raise NotImplementedError("hidden states are not cached")
