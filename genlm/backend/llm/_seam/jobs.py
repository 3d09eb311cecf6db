"""The units of work: a caller's query, an engine's job, and one step's piece of a job."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar, cast

import msgspec

from .ops import AnyOp, Generate, Op, Warm
from .tokens import TOKEN_BYTES

T = TypeVar("T", covariant=True)
KV = TypeVar("KV", covariant=True)

BASE_MODEL = 0  # the adapter id of queries without an adapter
FEW_STEPS = 16  # a generation of up to this many tokens counts as a short job


@dataclass(eq=False)
class Adapter:
    """A registered LoRA adapter. Its weights stay loaded while anything refers to this object."""

    id: int


class Query(NamedTuple, Generic[T]):
    """One question from a caller: apply `op` to the rows after the last `op.span` tokens."""

    tokens: bytes
    adapter: Adapter | None
    op: Op[T]

    @property
    def adapter_id(self) -> int:
        return self.adapter.id if self.adapter else BASE_MODEL


class Read(msgspec.Struct, array_like=True, gc=False):
    """A query as its job holds it: which positions' rows to read, and the op to apply to them."""

    id: int  # answers are matched to queries by this, so an engine never reuses one
    position: int  # of the first token whose row is read
    op: AnyOp
    # Only for an engine in another process:
    buffer: int | None = None  # the row buffer in shared memory that a whole row is written to
    mask_id: int | None = None  # replaces a draw's mask, which the workers already hold

    @property
    def end(self) -> int:
        return self.position + self.op.span


class Progress:
    """A scheduler's own record of a job. It is never part of a message to an engine."""

    __slots__ = ("age", "cost", "done", "hurried")

    def __init__(self, age: int = 0) -> None:
        self.age = age  # the job's serial, or for a generation that of its first job
        self.done = 0  # how many of its tokens are computed or scheduled
        self.cost: int | None = None  # an estimate of the tokens left to compute
        self.hurried = False  # it is short, and goes ahead of other jobs in this step


_UNSCHEDULED = Progress()  # a default, so msgspec leaves it out of messages


class Job(msgspec.Struct, omit_defaults=True, eq=False, gc=False):
    """One token sequence for the model to compute, and the reads that want its rows."""

    tokens: bytes
    adapter_id: int
    first: int  # logits are needed from this position on. It advances as steps produce them.
    reads: list[Read]
    lane: int = 0  # the engine shares its steps equally among lanes; see the dispatcher
    isolated: bool = False  # it must share no KV, and no memory that may hold another job's NaN
    steps: int = 1  # the tokens in its shortest generation; 1 if any read does not generate
    serial: int = 0  # the job's id, in order of arrival. `Backlog.add` sets this and `progress`.
    progress: Progress = _UNSCHEDULED

    @property
    def length(self) -> int:
        return len(self.tokens) // TOKEN_BYTES

    @property
    def favoured(self) -> bool:
        """Whether `cache_kv` has asked for this job's KV state to be evicted last."""
        return any(isinstance(read.op, Warm) for read in self.reads)

    @property
    def only_generates(self) -> bool:
        return all(isinstance(read.op, Generate) for read in self.reads)

    def slice(self, start: int, end: int) -> bytes:
        """The packed tokens at positions `start` to `end - 1`."""
        return self.tokens[start * TOKEN_BYTES : end * TOKEN_BYTES]


class Piece(NamedTuple, Generic[KV]):
    """The part of a job that one step computes: positions `start` to `end - 1`.

    `kv` says where the KV state of these tokens is, in the terms of the planner that made the
    piece: block tables on vLLM, a sequence on llama.cpp, a snapshot on transformers and MLX.
    """

    job: Job
    start: int
    end: int
    kv: KV = cast(KV, None)


def make_job(read_id: int, query: Query[object], lane: int = 0, isolated: bool = False) -> Job:
    """A job that answers just this query."""
    op = cast(AnyOp, query.op)
    first = len(query.tokens) // TOKEN_BYTES - op.span
    reads = [Read(read_id, first, op)]
    return Job(query.tokens, query.adapter_id, first, reads, lane, isolated, op.steps)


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
            longer.lane = max(longer.lane, job.lane)
            longer.steps = min(longer.steps, job.steps)
            longer.reads += job.reads
            if job.progress.age < longer.progress.age:
                longer.progress = job.progress
        else:
            merged.append(job)
    merged.reverse()
    for job in merged:
        job.reads.reverse()
    return merged
