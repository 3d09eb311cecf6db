"""An engine's units of work: a job for each distinct context, and one step's piece of a job."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, Generic, NamedTuple, TypeVar, cast

import msgspec

from .._batch import Batch
from .._reduce.ops import Op, Warm, per_op
from .._tokens import PREFIX_UNIT, TOKEN_BYTES, Tokens, in_order

KV = TypeVar("KV", covariant=True)

FEW_STEPS = 16  # a generation of up to this many tokens counts as a short job

span_of, steps_of = operator.attrgetter("span"), operator.attrgetter("steps")


class Read(msgspec.Struct, gc=False):
    """A query as its job holds it: it reads the rows of positions `position` to `end - 1`."""

    id: int
    op: Op[object]
    position: int
    end: int
    mask: bytes | None = None
    seed: int = 0
    parts: list[Any] = []  # its answer so far: a part for each piece, or each generated token
    tail: bytes | None = None  # a generation's last bytes, in which a stop string may have begun
    filled: int = 0  # how many of its rows have been read


class Job(msgspec.Struct, eq=False, gc=False):
    """One token sequence for the model to compute, and the queries that want its rows."""

    tokens: Tokens
    adapter_id: int
    first: int  # logits are needed from this position on. It advances as steps produce them.
    reads: list[Read]
    caller: int = 0  # this and `isolated` are as in a `Batch`
    isolated: bool = False
    steps: int = 1  # the tokens in its shortest generation; 1 if any read does not generate
    favoured: bool = False  # `cache_kv` has asked for its KV state to be evicted last
    first_serial: int = 0  # its `serial`, or that of its generation's first job
    # How many calls in a row its caller has continued from the tokens that it had just drawn.
    streak: int = 0
    # The scheduler's records:
    serial: int = 0  # in order of arrival
    done: int = 0  # how many of its tokens are computed or scheduled
    cost: int | None = None  # an estimate of the tokens left to compute
    hurried: bool = False  # whether this step takes it ahead of others, for being short

    @property
    def length(self) -> int:
        return self.tokens.length


class Piece(NamedTuple, Generic[KV]):
    """The part of a job that one step computes: positions `start` to `end - 1`.

    `kv` says where the KV state of these tokens is, in the terms of the planner that made the
    piece: block tables on vLLM, a sequence on llama.cpp, a snapshot on transformers and MLX.
    """

    job: Job
    start: int
    end: int
    kv: KV = cast(KV, None)


# For loops over a whole batch, since a named tuple's own constructor is a Python function.
as_piece: Callable[[tuple[Job, int, int, Any]], Piece[Any]] = functools.partial(
    tuple.__new__, Piece
)


def op_types(jobs: Iterable[Job]) -> set[type[Op[object]]]:
    return {type(read.op) for job in jobs for read in job.reads}


def only_generate(jobs: Iterable[Job]) -> bool:
    return all(kind.generates for kind in op_types(jobs))


def jobs_of(batches: Iterable[Batch[Op[object]]]) -> list[Job]:
    """The jobs that answer these queries, merged."""
    return merge_jobs([job for batch in batches for job in job_for_each(batch)])


def job_for_each(batch: Batch[Op[object]]) -> list[Job]:
    """Make one job for each query, without merging any."""
    adapter_id, caller, isolated = batch.adapter_id, batch.caller, batch.isolated
    columns = batch.ids, batch.contexts, batch.ops, batch.masks, batch.seeds
    sizes = per_op(span_of, batch.ops), per_op(steps_of, batch.ops)
    jobs = []
    for query_id, tokens, op, mask, seed, span, steps in zip(*columns, *sizes, strict=True):
        first = tokens.length - span
        reads = [Read(query_id, op, first, tokens.length, mask, seed)]
        jobs.append(
            Job(tokens, adapter_id, first, reads, caller, isolated, steps, type(op) is Warm)
        )
    return jobs


def merge_jobs(jobs: list[Job]) -> list[Job]:
    """Sort jobs so that common prefixes are side by side, and join those that one job can serve.

    Equal contexts are joined, and so are consecutive prefixes of a sequence. A join never makes the
    model compute logits that no query reads.
    """
    if len(jobs) < 2:
        return jobs
    order = in_order([job.adapter_id for job in jobs], [job.tokens for job in jobs])
    merged = _join_neighbours(list(map(jobs.__getitem__, order)))
    # That order can part two contexts of one sequence, if their `Tokens.prefix` differs.
    on_edges = [
        job
        for job in merged
        if job.first * TOKEN_BYTES <= len(job.tokens.prefix) or not job.tokens.length % PREFIX_UNIT
    ]
    if len({len(job.tokens.prefix) for job in on_edges}) > 1:
        on_edges.sort(key=lambda job: (job.adapter_id, job.tokens.packed()))
        joined = set(on_edges).difference(_join_neighbours(on_edges))
        return [job for job in merged if job not in joined]
    return merged


def _join_neighbours(jobs: list[Job]) -> list[Job]:
    """Join each of these sorted jobs to the next, if that one's context equals or extends it."""
    merged = [longer := jobs[-1]]
    for job in reversed(jobs[:-1]):
        theirs, ours = longer.tokens, job.tokens
        if (
            longer.first <= ours.length <= theirs.length
            and (
                theirs.suffix.startswith(ours.suffix) and theirs.prefix == ours.prefix
                if len(theirs.prefix) == len(ours.prefix)
                else theirs.prefix.startswith(ours.suffix, len(ours.prefix))
                and theirs.prefix.startswith(ours.prefix)
            )
            and longer.adapter_id == job.adapter_id
            and not (job.isolated or longer.isolated)
        ):
            longer.first = min(longer.first, job.first)
            longer.caller = max(longer.caller, job.caller)
            longer.steps = min(longer.steps, job.steps)
            longer.favoured |= job.favoured
            longer.reads[:0] = job.reads
            if job.first_serial < longer.first_serial:
                longer.first_serial, longer.streak = job.first_serial, job.streak
        else:
            merged.append(longer := job)
    merged.reverse()
    return merged
