"""What callers ask (queries), and the form in which engines get it (jobs)."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from .ops import AnyOp, Generate, Op, Warm
from .tokens import TOKEN_BYTES

T = TypeVar("T")

BASE_MODEL = 0  # the adapter id of queries without an adapter
FEW_STEPS = 16  # a generation of more tokens is never short


@dataclass(eq=False)
class Adapter:
    """One registration of LoRA weights. They stay loaded while anything refers to this."""

    id: int


class Query(NamedTuple, Generic[T]):
    """`op`, applied to the rows that follow the last `op.span` of `tokens`."""

    tokens: bytes
    adapter: Adapter | None
    op: Op[T]

    @property
    def adapter_id(self) -> int:
        return self.adapter.id if self.adapter else BASE_MODEL


class Read(msgspec.Struct, array_like=True, gc=False):
    """A query's place in a job."""

    id: int  # never reused by its engine
    position: int  # of the first token whose row is read
    op: AnyOp
    # Only for an engine in another process:
    slot: int | None = None  # of the shared rows, where a whole row goes
    mask_id: int | None = None  # stands in for the mask of a draw

    @property
    def stop(self) -> int:
        return self.position + self.op.span


class Job(msgspec.Struct, array_like=True, eq=False, gc=False):
    """One sequence to put through the model. Logits are needed from position `first` to its end."""

    tokens: bytes
    adapter_id: int
    first: int  # moves on as the engine produces them
    reads: list[Read]
    wave: int = 0  # jobs of different waves share the engine fairly
    isolated: bool = False  # it must share no KV, and no memory that may hold another's NaN
    steps: int = 1  # the `Op.steps` of the quickest query that it serves
    # Kept by the engine's `Backlog`:
    serial: int = 0  # in order of arrival
    age: int = 0  # the serial of the first job that it follows from, or else its own
    done: int = 0  # the tokens that passes have covered so far
    cost: int | None = None  # an estimate of the tokens left to compute
    hurried: bool = False  # it is short, and goes ahead of other work in this pass

    @property
    def length(self) -> int:
        return len(self.tokens) // TOKEN_BYTES

    @property
    def favoured(self) -> bool:
        return any(isinstance(read.op, Warm) for read in self.reads)

    @property
    def only_generates(self) -> bool:
        return all(isinstance(read.op, Generate) for read in self.reads)

    def slice(self, start: int, stop: int) -> bytes:
        """The packed tokens at positions `start` to `stop - 1`."""
        return self.tokens[start * TOKEN_BYTES : stop * TOKEN_BYTES]


def make_job(read_id: int, query: Query[Any], wave: int = 0, isolated: bool = False) -> Job:
    op: Any = query.op
    first = len(query.tokens) // TOKEN_BYTES - op.span
    reads = [Read(read_id, first, op)]
    return Job(query.tokens, query.adapter_id, first, reads, wave, isolated, op.steps)


def merge_jobs(jobs: Iterable[Job]) -> list[Job]:
    """Sort jobs by their tokens, and join them wherever that computes no extra row.

    Equal contexts are joined, and so are consecutive prefixes of a sequence.
    """
    merged: list[Job] = []
    # Longest first, so that a prefix finds its extension. In sorted order, if any sequence extends
    # a prefix then its neighbour does.
    for job in reversed(sorted(jobs, key=lambda job: (job.adapter_id, job.tokens))):
        longer = merged[-1] if merged else None
        if (
            longer is not None
            and longer.adapter_id == job.adapter_id
            and job.length >= longer.first
            and longer.tokens.startswith(job.tokens)
            and not (job.isolated or longer.isolated)
        ):
            longer.first = min(longer.first, job.first)
            longer.wave = max(longer.wave, job.wave)
            longer.age = min(longer.age, job.age)
            longer.steps = min(longer.steps, job.steps)
            longer.reads += job.reads
        else:
            merged.append(job)
    merged.reverse()
    for job in merged:
        job.reads.reverse()
    return merged
