"""What the caller's process, the engine core and the workers say to each other.

The caller sends the core `Message`s. The core gives the workers a `StepPlan` with each step, gets a
`StepResult` back, and sends the caller a `Reply` unless the step has only moved generations on.
"""

from typing import Any, Literal

import msgspec

from .._remote.masks import MaskChanges
from .._seam.backlog import Work
from .._seam.jobs import Job
from .._seam.reduce import Part

KEY = "genlm"  # under which our data rides in vLLM's dictionaries

NextToken = tuple[str, int, int]  # a request id, a position, and the token that belongs there
Ending = Literal["dropped", "nan", "not captured"]  # why a read has no answer


class Message(msgspec.Struct, array_like=True, gc=False):
    jobs: list[Job] = []
    masks: MaskChanges = {}
    vocab: list[bytes] = []  # sent once, with the first job that has a stop string
    drop: list[int] = []  # read ids
    clear_kv: bool = False
    report_id: int | None = None  # asks for a `Report`
    counts_path: str | None = None  # of the `SharedCounts`
    rank: int = 0  # of the data-parallel engine that it goes to


class Report(msgspec.Struct):
    max_context_length: int
    block_size: int
    window: int  # how far back the farthest-sighted windowed layer attends, or 0
    recurrent: bool
    why_by_block: str | None  # None if KV is reused by token
    open_reads: int
    lost_blocks: int  # neither free nor cached


class Reply(msgspec.Struct, array_like=True, gc=False):
    """What one step has settled. No worker writes to these reads' slots again."""

    answers: list[tuple[int, bytes]]  # by read id; empty for a row that is in its slot
    endings: dict[int, Ending]
    rank: int  # of this data-parallel engine
    work: Work  # its totals
    reports: dict[int, Report]  # by `report_id`


class Ticket(Job, eq=False):
    """A job's share of one step: positions `start` to `stop - 1`. It carries no tokens."""

    start: int = 0
    stop: int = 0
    lora: Any = None


class StepPlan(msgspec.Struct):
    tickets: dict[str, Ticket]  # by request id
    masks: MaskChanges
    blocks_to_zero: list[int]  # before the step's copies
    next_tokens: list[NextToken] = []  # for the requests that go on from the last step


class StepResult(msgspec.Struct):
    parts: list[Part]
    failed: dict[int, Ending]  # by job serial


encode = msgspec.msgpack.encode
decode_message = msgspec.msgpack.Decoder(Message).decode
decode_reply = msgspec.msgpack.Decoder(Reply).decode


def request_id_of(sampling_params: Any) -> str | None:
    """None for vLLM's own warm-up requests."""
    extra_args = sampling_params.extra_args
    return extra_args.get(KEY) if extra_args else None
