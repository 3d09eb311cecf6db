"""The three records that carry queries from a call to the device, and their answers back.

A *query* is a context and an *op*, which says what is wanted of the context's rows. Each record
holds many queries, as one list for each field, so code can handle a whole batch in one go.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from ._inputs import Hold
from ._tokens import Tokens

OpType = TypeVar("OpType", covariant=True)
Value = TypeVar("Value")

Floats = NDArray[np.float32]
Answer = bytes | memoryview | Floats  # float32 values, which nobody writes to

BASE_MODEL = 0  # the adapter id of queries without an adapter


@dataclass(eq=False)
class Adapter:
    """A registered LoRA adapter. Its weights stay loaded while anything refers to this object."""

    id: int
    adapts_images: bool = False  # it has weights for the vision encoder, which are not applied


class Batch(msgspec.Struct, Generic[OpType], gc=False):
    """Queries of one caller under one adapter. A call makes one, and the queue joins small ones.

    Each op reads the rows after the last `op.span` tokens of its context.
    """

    contexts: list[Tokens]
    ops: list[OpType]  # mostly one object, repeated
    masks: list[bytes | None]  # for draws: token t is allowed if bit t % 8 of byte t // 8 is set
    seeds: list[int]  # for draws. A generation's seed goes up by one with each token.
    adapter: Adapter | None = None
    isolated: bool = False  # if so, the queries share no KV, and no memory that may hold a NaN
    # The queue sets these when it passes the queries on:
    ids: list[int] = []  # each query's id, which its answer carries. An id is never reused.
    caller: int = 0  # an engine shares its steps equally among callers
    # Only in a call's own batch, which the queue keeps until the engine is done with its queries:
    inputs: tuple[Hold, ...] = ()  # the images and soft prompts in its contexts

    @staticmethod
    def of(
        contexts: list[Tokens],
        ops: list[Value],
        adapter: Adapter | None = None,
        inputs: tuple[Hold, ...] = (),
    ) -> "Batch[Value]":
        """Make a batch whose ops draw nothing, and so need no masks or seeds."""
        return Batch(contexts, ops, [None] * len(ops), [0] * len(ops), adapter, inputs=inputs)

    @property
    def adapter_id(self) -> int:
        return self.adapter.id if self.adapter else BASE_MODEL

    def take(self, indices: Sequence[int]) -> Self:
        """Return a batch of the queries at these indices. `ids` must have been set."""
        columns = self.contexts, self.ops, self.masks, self.seeds, self.ids
        contexts, ops, masks, seeds, ids = [_some(column, indices) for column in columns]
        return type(self)(
            contexts, ops, masks, seeds, self.adapter, self.isolated, ids, self.caller, self.inputs
        )


class Step(msgspec.Struct, Generic[OpType], gc=False):
    """Says which queries read which rows of one step's matrix of logits.

    The scheduler makes it. A query that spans many rows, such as a long score, may be in several.
    """

    ids: Sequence[int] = ()
    ops: Sequence[OpType] = ()
    masks: Sequence[bytes | None] = ()
    seeds: Sequence[int] = ()
    rows: Sequence[int] = ()  # the first row that each query reads
    sizes: Sequence[int] = ()  # how many consecutive rows the query reads
    offsets: Sequence[int] = ()  # how many rows the query has read in earlier steps

    def take(self, indices: Sequence[int]) -> Self:
        if list(indices) == list(range(len(self.ids))):
            return self
        return type(self)(*[_some(column, indices) for column in msgspec.structs.astuple(self)])

    def __add__(self, other: Self) -> Self:
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)
        return type(self)(*[[*ours, *theirs] for ours, theirs in pairs])


class Answers(msgspec.Struct, Generic[Value], array_like=True):
    """The values of some queries, and the errors of others."""

    ids: list[int] = []
    values: list[Value] = []
    errors: dict[int, Exception] = {}  # by id

    def __bool__(self) -> bool:
        return bool(self.ids or self.errors)

    def extend(self, other: Self) -> None:
        self.ids += other.ids
        self.values += other.values
        self.errors |= other.errors


def _some(column: Sequence[Any], indices: Sequence[int]) -> list[Any]:
    return list(map(column.__getitem__, indices))
