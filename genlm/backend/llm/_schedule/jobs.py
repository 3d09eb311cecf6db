"""The units of work: a caller's query, an engine's job, and one step's piece of a job."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar, cast

import msgspec

from .._reduce.ops import AnyOp, Op, Warm
from .._tokens import PREFIX_UNIT, TOKEN_BYTES, Tokens, outline

T = TypeVar("T", covariant=True)
KV = TypeVar("KV", covariant=True)

BASE_MODEL = 0  # the adapter id of queries without an adapter
FEW_STEPS = 16  # a generation of up to this many tokens counts as a short job


@dataclass(eq=False)
class Adapter:
    """A registered LoRA adapter. Its weights stay loaded while anything refers to this object."""

    id: int


class Query(msgspec.Struct, Generic[T], frozen=True, gc=False):
    """One question from a caller: apply `op` to the rows after the last `op.span` tokens."""

    tokens: Tokens
    adapter: Adapter | None
    op: Op[T]
    window: range | None = None  # under a stride: the part of `tokens` that is the context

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
    # These replace parts of a draw that the other process holds already; see `_wire/blobs.py`.
    mask_id: int | None = None
    bias_id: int | None = None
    grammar_id: int | None = None

    @property
    def end(self) -> int:
        return self.position + self.op.span


class Progress:
    """A scheduler's own record of a job. It is never part of a message to an engine."""

    __slots__ = ("age", "cost", "done", "hurried", "streak")

    def __init__(self, age: int = 0, streak: int = 0) -> None:
        self.age = age  # the job's serial, or for a generation that of its first job
        self.streak = streak  # how many of its caller's calls in a row went on from a drawn token
        self.done = 0  # how many of its tokens are computed or scheduled
        self.cost: int | None = None  # an estimate of the tokens left to compute
        self.hurried = False  # it is short, and goes ahead of other jobs in this step


_UNSCHEDULED = Progress()  # a default, so msgspec leaves it out of messages


class Job(msgspec.Struct, omit_defaults=True, eq=False, gc=False):
    """One token sequence for the model to compute, and the reads that want its rows."""

    tokens: Tokens
    adapter_id: int
    first: int  # logits are needed from this position on. It advances as steps produce them.
    reads: list[Read]
    caller: int = 0  # the engine shares its steps equally among callers; see the queue
    isolated: bool = False  # it must share no KV, and no memory that may hold another job's NaN
    steps: int = 1  # the tokens in its shortest generation; 1 if any read does not generate
    serial: int = 0  # the job's id, in order of arrival. `Backlog.add` sets this and `progress`.
    progress: Progress = _UNSCHEDULED
    prefix_id: int = 0  # in a message to another process, replaces the prefix of `tokens`

    @property
    def length(self) -> int:
        return self.tokens.length

    @property
    def favoured(self) -> bool:
        """Whether `cache_kv` has asked for this job's KV state to be evicted last."""
        return any(isinstance(read.op, Warm) for read in self.reads)

    @property
    def only_generates(self) -> bool:
        return all(read.op.generates for read in self.reads)


class Piece(NamedTuple, Generic[KV]):
    """The part of a job that one step computes: positions `start` to `end - 1`.

    `kv` says where the KV state of these tokens is, in the terms of the planner that made the
    piece: block tables on vLLM, a sequence on llama.cpp, a snapshot on transformers and MLX.
    """

    job: Job
    start: int
    end: int
    kv: KV = cast(KV, None)


def make_job(read_id: int, query: Query[object], caller: int = 0, isolated: bool = False) -> Job:
    """A job that answers just this query."""
    op, tokens = cast(AnyOp, query.op), query.tokens
    if query.window is not None:
        tokens = Tokens.of(tokens.slice(query.window.start, query.window.stop))
    first = tokens.length - op.span
    reads = [Read(read_id, first, op)]
    return Job(tokens, query.adapter_id, first, reads, caller, isolated, op.steps)


def merge_jobs(jobs: Iterable[Job]) -> list[Job]:
    """Put jobs with a common prefix side by side, and join those that need no extra row for it.

    Equal contexts are joined, and so are consecutive prefixes of a sequence.
    """
    jobs = list(jobs)
    if len(jobs) < 2:
        return jobs
    outlines = {prefix: outline(prefix) for prefix in {job.tokens.prefix for job in jobs}}

    def by_prefix_and_suffix(job: Job) -> tuple[int, bytes, bytes, bytes]:
        prefix = job.tokens.prefix  # its outline comes first, to spare comparing long prefixes
        return job.adapter_id, outlines[prefix], prefix, job.tokens.suffix

    merged = _join_neighbours(sorted(jobs, key=by_prefix_and_suffix))
    # That order can part two prefixes that have different prefixes.
    on_edges = [job for job in merged if _reaches_another_prefix(job)]
    if len({len(job.tokens.prefix) for job in on_edges}) > 1:
        on_edges.sort(key=lambda job: (job.adapter_id, job.tokens.packed()))
        joined = set(on_edges).difference(_join_neighbours(on_edges))
        return [job for job in merged if job not in joined]
    return merged


def _reaches_another_prefix(job: Job) -> bool:
    tokens = job.tokens
    return job.first * TOKEN_BYTES <= len(tokens.prefix) or not tokens.length % PREFIX_UNIT


def _join_neighbours(jobs: list[Job]) -> list[Job]:
    """Join sorted jobs. If any of them extends a prefix, then the prefix's neighbour does."""
    merged: list[Job] = []
    longer = None
    for job in reversed(jobs):
        if (
            longer is not None
            and longer.first <= job.tokens.length
            and longer.tokens.starts_with(job.tokens)
            and longer.adapter_id == job.adapter_id
            and not (job.isolated or longer.isolated)
        ):
            longer.first = min(longer.first, job.first)
            longer.caller = max(longer.caller, job.caller)
            longer.steps = min(longer.steps, job.steps)
            longer.reads[:0] = job.reads
            if job.progress.age < longer.progress.age:
                longer.progress = job.progress
        else:
            merged.append(longer := job)
    merged.reverse()
    return merged
