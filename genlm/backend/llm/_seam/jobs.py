"""What callers ask (queries), and the form in which engines get it (jobs).

Token sequences are `bytes` of native int32, which hash, compare, slice and travel at memcpy speed.
Every answer is a flat float32 array, so one transport serves all. Ids are exact in it below 2**24.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

TOKEN_BYTES = 4
BASE_MODEL = 0  # the adapter id of queries without an adapter

Answer = NDArray[np.float32]


def unpack(tokens: bytes) -> NDArray[np.int32]:
    """A read-only view of packed tokens."""
    return np.frombuffer(tokens, dtype=np.int32)


def pack(ids: Sequence[int]) -> bytes:
    return np.array(ids, dtype=np.int32).tobytes()


class _Op(msgspec.Struct, frozen=True, array_like=True, tag=True, gc=False):
    @property
    def span(self) -> int:
        """How many consecutive positions' rows the answer is made from."""
        return 1


class Row(_Op, frozen=True):
    """Answer: the whole row."""


class Score(_Op, frozen=True):
    """Answer: the logprob of `targets[i]` in the i-th row."""

    targets: bytes

    @property
    def span(self) -> int:
        return len(self.targets) // TOKEN_BYTES


class Top(_Op, frozen=True):
    """Answer: `k` ids, then their `k` logprobs."""

    k: int


class Chosen(_Op, frozen=True):
    """Answer: the logprobs of `ids`."""

    ids: bytes


class Draw(_Op, frozen=True):
    """Answer: the drawn id (-1 for none), its logprob, and the allowed tokens' log mass."""

    mask: bytes | None  # np.packbits of the allowed tokens
    temperature: float
    seed: tuple[int, int] | None  # the caller's seed, and which of its draws this is


class Warm(_Op, frozen=True):
    """Answer: empty. Asks the engine to compute the context's KV and favour keeping it."""


Op = Row | Score | Top | Chosen | Draw | Warm
ROW = Row()


@dataclass(eq=False)
class Adapter:
    """One registration of LoRA weights. They stay loaded while anything refers to this."""

    id: int


class Query(NamedTuple):
    """`op`, applied to the rows that follow the last `op.span` of `tokens`."""

    tokens: bytes
    adapter: Adapter | None
    op: Op

    @property
    def adapter_id(self) -> int:
        return self.adapter.id if self.adapter else BASE_MODEL


class Read(msgspec.Struct, array_like=True, gc=False):
    """A query's place in a job."""

    index: int  # of the query in its wave
    position: int  # of the first token whose row is read
    op: Op


class Job(msgspec.Struct, array_like=True, gc=False):
    """One sequence to put through the model. Logits are needed from position `first` to its end."""

    tokens: bytes
    adapter_id: int
    first: int
    reads: list[Read]

    @property
    def length(self) -> int:
        return len(self.tokens) // TOKEN_BYTES

    @property
    def favoured(self) -> bool:
        return any(isinstance(read.op, Warm) for read in self.reads)


def merge_into_jobs(queries: Sequence[Query]) -> list[Job]:
    """Give each query a read in one job, sharing a job wherever that computes no extra row.

    Equal contexts share one, and so do consecutive prefixes of a sequence.
    """
    jobs: list[Job] = []
    # Longest first, so that a prefix finds its extension. In sorted order, if any sequence extends
    # a prefix then its neighbour does.
    order = sorted(((q.adapter_id, q.tokens, i) for i, q in enumerate(queries)), reverse=True)
    for adapter_id, tokens, index in order:
        op = queries[index].op
        length = len(tokens) // TOKEN_BYTES
        read = Read(index, length - op.span, op)
        job = jobs[-1] if jobs else None
        if (
            job is not None
            and job.adapter_id == adapter_id
            and length >= job.first
            and job.tokens.startswith(tokens)
        ):
            job.first = min(job.first, read.position)
            job.reads.append(read)
        else:
            jobs.append(Job(tokens, adapter_id, read.position, [read]))
    jobs.reverse()
    for job in jobs:
        job.reads.reverse()
    return jobs
