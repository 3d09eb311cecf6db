"""Ops: the things that a query can ask of next-token rows, such as a score or a draw.

An op's `compute` runs beside the logits and gives flat float32 values, the *answer*. Its `decode`
runs in the caller's process and turns that into the result. Since every answer has that form, one
transport serves all ops. Token ids are exact in float32 below 2**24.

To add an op, subclass `Op` and add it to `CallersOp`. A server checks it in `_served/checks.py`.
"""

import bisect
import struct
from collections.abc import Callable, Hashable, Sequence
from typing import ClassVar, Generic, NamedTuple, Self, TypeVar

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from .._batch import Answer, Floats, Step
from .._tokens import TOKEN_BYTES, unpack
from ..results import Analysis, SampledToken, TopLogprobs
from .draw import draw, mask_bias
from .transfer import select_rows, upload

T = TypeVar("T", covariant=True)
OpType = TypeVar("OpType")
Value = TypeVar("Value")
Integers = NDArray[np.integer]

_DRAW = struct.Struct("4f")  # the answer of one draw; see `draw`
DRAW_BYTES = _DRAW.size
NO_DRAW = np.array([-1, -np.inf, -np.inf, -np.inf], np.float32)  # the answer at a dead end

_CELLS_AT_ONCE = 1 << 23  # bounds the temporaries of an op over many rows


class Rows(NamedTuple):
    """The model's output for some positions, still on its device."""

    logprobs: torch.Tensor  # [positions, width]
    hidden: Callable[[], torch.Tensor]  # [positions, hidden size], fetched only if an op asks
    dead: torch.Tensor | None = None  # [positions, 1]: where no token has any probability


class Op(
    msgspec.Struct, Generic[T], frozen=True, array_like=True, tag=True, gc=False, cache_hash=True
):
    """A question about the rows at `span` consecutive positions, whose result is a `T`."""

    generates: ClassVar[bool] = False  # it is, or is part of, a generation
    blob_fields: ClassVar[tuple[str, ...]] = ()  # of large bytes that many queries may share

    @property
    def span(self) -> int:
        return 1

    @property
    def steps(self) -> int:
        """The most engine steps that its answer takes once the context has been computed."""
        return 1

    @property
    def kind(self) -> Hashable:
        """A key for grouping ops: those of one kind go to `compute` together."""
        return type(self)

    def values_per_row(self, rows: Rows) -> int:
        raise NotImplementedError

    @classmethod
    def compute(cls, rows: Rows, step: Step[Self]) -> torch.Tensor:
        """Compute the answers of all the step's queries, as one flat tensor in their order.

        The number of tensor operations must not grow with the number of queries.
        """
        raise NotImplementedError

    def rows_read(self, answer: Answer) -> int:
        """How many rows went into a whole answer."""
        return self.span

    def decode(self, answer: Answer) -> T:
        """Turn an answer into the caller's result, which shares no memory with it."""
        raise NotImplementedError


def per_op(function: Callable[[OpType], Value], ops: Sequence[OpType]) -> list[Value]:
    """Map `function` over the ops. It is called just once if all are equal, as they mostly are."""
    if ops and ops.count(ops[0]) == len(ops):
        return [function(ops[0])] * len(ops)
    return list(map(function, ops))


def floats(answer: Answer) -> Floats:
    """A view of an answer."""
    return np.frombuffer(answer, np.float32)


class _TensorOp(Op[torch.Tensor], frozen=True):
    def decode(self, answer: Answer) -> torch.Tensor:
        return _tensor(floats(answer))


class Row(_TensorOp, frozen=True):
    """The whole row."""

    def values_per_row(self, rows: Rows) -> int:
        return rows.logprobs.shape[1]

    @classmethod
    def compute(cls, rows: Rows, step: Step[Self]) -> torch.Tensor:
        values = select_rows(rows.logprobs, step.rows).flatten()
        is_small_part = values.is_cpu and 2 * len(step.rows) < len(rows.logprobs)
        return values.clone() if is_small_part else values  # a view would keep all rows in memory


class Score(_TensorOp, frozen=True):
    """The logprob of `targets[i]` in the i-th row."""

    targets: bytes

    @property
    def span(self) -> int:
        return len(self.targets) // TOKEN_BYTES

    def values_per_row(self, rows: Rows) -> int:
        return 1

    @classmethod
    def compute(cls, rows: Rows, step: Step[Self]) -> torch.Tensor:
        targets = _targets(step, [op.targets for op in step.ops])
        return _take(rows.logprobs, _each_row(step) * rows.logprobs.shape[1] + targets)


class ScoreWithMass(Score, frozen=True):
    """For each row: the target's logprob, and the log of the total probability of `mask`."""

    mask: bytes | None  # as for a draw

    blob_fields: ClassVar = ("mask",)

    @property
    def kind(self) -> Hashable:
        return ScoreWithMass, self.mask

    def values_per_row(self, rows: Rows) -> int:
        return 2

    @classmethod
    def compute(cls, rows: Rows, step: Step[Self]) -> torch.Tensor:
        logprobs = rows.logprobs
        bias = mask_bias([step.ops[0].mask], logprobs.shape[1], logprobs.device)
        distinct, places = np.unique(_each_row(step), return_inverse=True)
        size, masses = (
            max(1, _CELLS_AT_ONCE // logprobs.shape[1]),
            logprobs.new_empty(len(distinct)),
        )
        for start in range(0, len(distinct), size):
            some = select_rows(logprobs, distinct[start : start + size].tolist())
            torch.logsumexp(some + bias, 1, out=masses[start : start + size])
        columns = super().compute(rows, step), select_rows(masses, places.tolist())
        return torch.stack(columns, dim=1).flatten()

    def decode(self, answer: Answer) -> torch.Tensor:
        return super().decode(answer).view(self.span, 2)


class Analyze(Op[Analysis], frozen=True):
    """For each row: the target's logprob, the entropy, the target's rank, and the top `k`."""

    targets: bytes
    k: int

    @property
    def span(self) -> int:
        return len(self.targets) // TOKEN_BYTES

    @property
    def kind(self) -> Hashable:
        return Analyze, _size_class(self.k)

    def values_per_row(self, rows: Rows) -> int:
        return 3 + 2 * self.k

    @classmethod
    def compute(cls, rows: Rows, step: Step[Self]) -> torch.Tensor:
        indices, targets = _each_row(step), _targets(step, [op.targets for op in step.ops])
        ks = np.repeat([op.k for op in step.ops], step.sizes)
        table = torch.cat(
            [
                _analyse(rows.logprobs, indices, targets),
                _top_pairs(rows.logprobs, indices, ks.max()),
            ],
            dim=1,
        )
        return _take_leading(table, 3 + 2 * ks)

    def decode(self, answer: Answer) -> Analysis:
        table = floats(answer).reshape(self.span, 3 + 2 * self.k)
        return Analysis(
            logprobs=_tensor(table[:, 0]),
            entropy=_tensor(table[:, 1]),
            rank=_ints(table[:, 2]),
            top_ids=_ints(table[:, 3::2]),
            top_logprobs=_tensor(table[:, 4::2]),
        )


class Hidden(_TensorOp, frozen=True):
    """The last layer's hidden state."""

    def values_per_row(self, rows: Rows) -> int:
        return rows.hidden().shape[1]

    @classmethod
    def compute(cls, rows: Rows, step: Step[Self]) -> torch.Tensor:
        return select_rows(rows.hidden(), step.rows).float().flatten()


class Chosen(_TensorOp, frozen=True):
    """The logprobs of `ids`."""

    ids: bytes

    def values_per_row(self, rows: Rows) -> int:
        return len(self.ids) // TOKEN_BYTES

    @classmethod
    def compute(cls, rows: Rows, step: Step[Self]) -> torch.Tensor:
        ids = [op.ids for op in step.ops]
        indices = np.repeat(step.rows, [len(each) // TOKEN_BYTES for each in ids])
        return _take(rows.logprobs, indices * rows.logprobs.shape[1] + unpack(b"".join(ids)))


class Top(Op[TopLogprobs], frozen=True):
    """The `k` likeliest tokens, as pairs of an id and its logprob."""

    k: int

    @property
    def kind(self) -> Hashable:
        return Top, _size_class(self.k)

    def values_per_row(self, rows: Rows) -> int:
        return 2 * self.k

    @classmethod
    def compute(cls, rows: Rows, step: Step[Self]) -> torch.Tensor:
        ks = np.array([op.k for op in step.ops])
        pairs = _top_pairs(rows.logprobs, np.array(step.rows), ks.max())
        return _take_leading(pairs, 2 * ks)

    def decode(self, answer: Answer) -> TopLogprobs:
        pairs = floats(answer)
        return TopLogprobs(_ints(pairs[0::2]), _tensor(pairs[1::2]))


class Drawing(Op[T], frozen=True):
    """Draws a token, with its query's mask and seed. The answer is what `draw` returns for it."""

    temperature: float
    top_k: int  # 0 for all
    top_p: float
    min_p: float
    bias: bytes | None  # int32 ids, and then a float32 for each

    blob_fields: ClassVar[tuple[str, ...]] = ("bias",)

    def values_per_row(self, rows: Rows) -> int:
        return 4

    @classmethod
    def compute(cls, rows: Rows, step: Step[Self]) -> torch.Tensor:
        table = draw(rows.logprobs, step)
        if rows.dead is not None:
            nothing = upload(NO_DRAW, table.device)
            table = torch.where(select_rows(rows.dead, step.rows), nothing, table)
        return table.flatten()


class Draw(Drawing[SampledToken], frozen=True):
    """One draw."""

    def decode(self, answer: Answer) -> SampledToken:
        token, logprob, log_mass, model_logprob = _DRAW.unpack(answer)  # type: ignore[arg-type]
        return SampledToken(None if token < 0 else int(token), logprob, log_mass, model_logprob)


class Generate(Drawing[Floats], frozen=True):
    """Draws and appends tokens, inside the engine, until a stop or `max_tokens`.

    The result is [tokens, 4]. One more row follows: under a grammar its `Ending`, and else
    `NO_DRAW` at a dead end.
    """

    max_tokens: int
    stop_ids: bytes  # sorted
    stop_strings: tuple[bytes, ...]
    tail: bytes = b""  # the last bytes of `so_far`, in which a stop string may have begun
    so_far: int = 0  # how many of the context's last tokens count as generated
    grammar: bytes = b""  # its source. The engine then runs a `Guided` in place of this op.
    is_streamed: bool = False  # under a grammar: it ends at its first draw

    generates: ClassVar = True
    blob_fields: ClassVar = ("bias", "grammar")

    @property
    def span(self) -> int:
        return 1 if self.max_tokens or self.grammar else 0  # a grammar must check `so_far`

    @property
    def steps(self) -> int:
        return 1 if self.is_streamed else self.max_tokens

    def decode(self, answer: Answer) -> Floats:
        return floats(answer).reshape(-1, 4).copy()

    def rows_read(self, answer: Answer) -> int:
        return len(floats(answer)) // 4 - bool(self.grammar)

    def is_stop_id(self, token: int) -> bool:
        ids = memoryview(self.stop_ids).cast("i")
        index = bisect.bisect_left(ids, token)
        return index < len(ids) and ids[index] == token

    def first_step(self) -> Self:
        """Return a copy of this op that ends after its first draw."""
        if self.grammar:
            return msgspec.structs.replace(self, is_streamed=True)
        return msgspec.structs.replace(self, max_tokens=1, stop_ids=b"", stop_strings=(), tail=b"")


class GuidedStep(Drawing[Floats], frozen=True):
    """One step under a grammar: it scores the `forced` tokens, and then it may draw one.

    Each row gives the four values of a draw. The mask is put in while the model runs.
    """

    forced: bytes
    draws: bool

    generates: ClassVar = True

    @classmethod
    def of(cls, op: Generate, forced: bytes, draws: bool) -> Self:
        return cls(op.temperature, op.top_k, op.top_p, op.min_p, op.bias, forced, draws)

    @property
    def span(self) -> int:
        return len(self.forced) // TOKEN_BYTES + self.draws

    @classmethod
    def compute(cls, rows: Rows, step: Step[Self]) -> torch.Tensor:
        drawing: list[int] = []
        ids: list[int] = []
        forced_rows: list[int] = []
        is_drawn: list[bool] = []  # for each row of the answer
        places = zip(step.ops, step.rows, step.sizes, step.offsets, strict=True)
        for index, (op, row, size, offset) in enumerate(places):
            forced = memoryview(op.forced).cast("i")[offset : offset + size]
            ids += forced
            forced_rows += range(row, row + len(forced))
            is_drawn += [False] * len(forced)
            if len(forced) < size:
                drawing.append(index)
                is_drawn.append(True)
        if not ids:
            return super().compute(rows, step)
        known = np.zeros((len(ids), 3), np.float32)
        known[:, 0] = ids
        scores = _take(rows.logprobs, np.array(forced_rows) * rows.logprobs.shape[1] + ids)
        table = torch.cat([upload(known, scores.device), scores[:, None]], dim=1)
        if drawing:
            last_rows = [step.rows[i] + step.sizes[i] - 1 for i in drawing]
            draws = msgspec.structs.replace(step.take(drawing), rows=last_rows)
            table = torch.cat([table, super().compute(rows, draws).view(-1, 4)])
            table = select_rows(table, np.argsort(is_drawn, kind="stable").argsort().tolist())
        return table.flatten()


class Warm(Op[None], frozen=True):
    """Makes the engine compute a context's KV and evict it last. The answer is empty."""

    def values_per_row(self, rows: Rows) -> int:
        return 0

    @classmethod
    def compute(cls, rows: Rows, step: Step[Self]) -> torch.Tensor:
        return rows.logprobs.new_empty(0)

    def decode(self, answer: Answer) -> None:
        return None


# The ops that a caller may ask for, as a union that msgspec can decode.
CallersOp = Row | Score | ScoreWithMass | Analyze | Hidden | Chosen | Top | Draw | Generate | Warm
ROW = Row()


def _tensor(values: Floats) -> torch.Tensor:
    return torch.from_numpy(values.copy())


def _ints(values: Floats) -> torch.Tensor:
    return torch.from_numpy(values.astype(np.int64, order="C"))


def _each_row(step: Step[object]) -> Integers:
    """The rows that the queries read, end to end."""
    ends = np.cumsum(step.sizes)
    return np.repeat(step.rows - (ends - step.sizes), step.sizes) + np.arange(ends[-1])


def _targets(step: Step[object], targets: list[bytes]) -> Integers:
    """Of each query's targets, those for the rows that it reads in this step, end to end."""
    places = zip(targets, step.offsets, step.sizes, strict=True)
    parts = [ids[at * TOKEN_BYTES : (at + size) * TOKEN_BYTES] for ids, at, size in places]
    return unpack(b"".join(parts))


def _size_class(k: int) -> int:
    """Groups similar values of `k`, since each op of a group costs as much as its largest."""
    return (k // 16).bit_length()


def _analyse(logprobs: torch.Tensor, rows: Integers, targets: Integers) -> torch.Tensor:
    """For each target: its logprob, its row's entropy, and how many tokens are likelier."""
    size = max(1, _CELLS_AT_ONCE // logprobs.shape[1])  # many targets may ask about one row
    # Made first: small results left between the chunks keep a CPU's allocator from reusing those.
    table = logprobs.new_empty(len(rows), 3)
    for start in range(0, len(rows), size):
        some = select_rows(logprobs, rows[start : start + size].tolist())
        ids = upload(targets[start : start + size, None].astype(np.int64), logprobs.device)
        chosen = some.gather(1, ids)
        scratch = some.exp().mul_(some)
        entropy = -scratch.nansum(1, keepdim=True)  # an impossible token gives 0 * -inf
        rank = torch.gt(some, chosen, out=scratch).sum(1, keepdim=True)
        torch.cat([chosen, entropy, rank], dim=1, out=table[start : start + size])
    return table


def _top_pairs(logprobs: torch.Tensor, rows: Integers, k: int) -> torch.Tensor:
    """[rows, 2 k]: the id and the logprob of each of the likeliest tokens, best first."""
    distinct, places = np.unique(rows, return_inverse=True)
    best = select_rows(logprobs, distinct.tolist()).topk(int(k))
    pairs = torch.stack([best.indices.float(), best.values], dim=2).flatten(1)
    return select_rows(pairs, places.tolist())


def _take_leading(table: torch.Tensor, counts: Integers) -> torch.Tensor:
    """The first `counts[i]` values of each row, end to end."""
    if counts.min() == table.shape[1]:
        return table.flatten()
    return _take(table, np.flatnonzero(np.arange(table.shape[1]) < counts[:, None]))


def _take(source: torch.Tensor, cells: Integers) -> torch.Tensor:
    return source.flatten().index_select(0, upload(cells, source.device))
