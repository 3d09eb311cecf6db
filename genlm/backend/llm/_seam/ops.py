"""The things that a query can ask of next-token rows.

An op owns its answer: its size, how it is computed from rows, and how it is decoded. Between the
last two it is a flat float32 array, so one transport serves all. Ids are exact in it below 2**24.
"""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from ..results import SampledToken, TopLogprobs
from .draw import draw
from .tokens import TOKEN_BYTES, unpack
from .transfer import select_rows, upload

T = TypeVar("T")
Answer = NDArray[np.float32]


class Pick(NamedTuple):
    """`size` consecutive rows from `row` on, which are those of an op's span from `offset` on."""

    op: Any
    row: int
    offset: int
    size: int


class Op(msgspec.Struct, Generic[T], frozen=True, array_like=True, tag=True):
    """A question about the rows at `span` consecutive positions, whose result is a `T`."""

    @property
    def span(self) -> int:
        return 1

    def values_per_row(self, width: int) -> int:
        raise NotImplementedError

    @staticmethod
    def compute(logprobs: torch.Tensor, picks: Sequence[Pick]) -> torch.Tensor:
        """The values of all picks of this kind, end to end, in a fixed number of operations."""
        raise NotImplementedError

    def decode(self, answer: Answer) -> T:
        """The caller's result. It shares no memory with `answer`."""
        raise NotImplementedError


class _TensorOp(Op[torch.Tensor], frozen=True):
    def decode(self, answer: Answer) -> torch.Tensor:
        return torch.from_numpy(answer.copy())


class Row(_TensorOp, frozen=True):
    """The whole row."""

    def values_per_row(self, width: int) -> int:
        return width

    @staticmethod
    def compute(logprobs: torch.Tensor, picks: Sequence[Pick]) -> torch.Tensor:
        return select_rows(logprobs, [pick.row for pick in picks]).flatten()


class Score(_TensorOp, frozen=True):
    """The logprob of `targets[i]` in the i-th row."""

    targets: bytes

    @property
    def span(self) -> int:
        return len(self.targets) // TOKEN_BYTES

    def values_per_row(self, width: int) -> int:
        return 1

    @staticmethod
    def compute(logprobs: torch.Tensor, picks: Sequence[Pick]) -> torch.Tensor:
        width = logprobs.shape[1]
        cells = [
            np.arange(row, row + size) * width + unpack(op.targets)[offset : offset + size]
            for op, row, offset, size in picks
        ]
        return _take(logprobs, cells)


class Chosen(_TensorOp, frozen=True):
    """The logprobs of `ids`."""

    ids: bytes

    def values_per_row(self, width: int) -> int:
        return len(self.ids) // TOKEN_BYTES

    @staticmethod
    def compute(logprobs: torch.Tensor, picks: Sequence[Pick]) -> torch.Tensor:
        width = logprobs.shape[1]
        return _take(logprobs, [unpack(p.op.ids).astype(np.int64) + p.row * width for p in picks])


class Top(Op[TopLogprobs], frozen=True):
    """The `k` likeliest tokens, as pairs of an id and its logprob."""

    k: int

    def values_per_row(self, width: int) -> int:
        return 2 * self.k

    @staticmethod
    def compute(logprobs: torch.Tensor, picks: Sequence[Pick]) -> torch.Tensor:
        most = max(pick.op.k for pick in picks)
        best = select_rows(logprobs, [pick.row for pick in picks]).topk(most)
        pairs = torch.stack([best.indices.float(), best.values], dim=2)
        return _take(pairs, [np.arange(2 * p.op.k) + 2 * most * i for i, p in enumerate(picks)])

    def decode(self, answer: Answer) -> TopLogprobs:
        ids, logprobs = answer[0::2].astype(np.int64), answer[1::2].copy()
        return TopLogprobs(torch.from_numpy(ids), torch.from_numpy(logprobs))


class Draw(Op[SampledToken], frozen=True):
    """A drawn id (-1 for none), its logprob, and the allowed tokens' log mass."""

    mask: bytes | None  # np.packbits of the allowed tokens
    temperature: float
    seed: tuple[int, int] | None  # the caller's seed, and which of its draws this is

    def values_per_row(self, width: int) -> int:
        return 3

    @staticmethod
    def compute(logprobs: torch.Tensor, picks: Sequence[Pick]) -> torch.Tensor:
        return draw(logprobs, [pick.row for pick in picks], [pick.op for pick in picks]).flatten()

    def decode(self, answer: Answer) -> SampledToken:
        token, logprob, log_mass = answer.tolist()
        return SampledToken(None if token < 0 else int(token), logprob, log_mass)


class Warm(Op[None], frozen=True):
    """Nothing. It asks the engine to compute the context's KV and favour keeping it."""

    def values_per_row(self, width: int) -> int:
        return 0

    @staticmethod
    def compute(logprobs: torch.Tensor, picks: Sequence[Pick]) -> torch.Tensor:
        return logprobs.new_empty(0)

    def decode(self, answer: Answer) -> None:
        return None


AnyOp = Row | Score | Chosen | Top | Draw | Warm  # the kinds that can cross to another process
ROW = Row()


def _take(source: torch.Tensor, cells: Sequence[NDArray[Any]]) -> torch.Tensor:
    return source.flatten().index_select(0, upload(np.concatenate(cells), source.device))
