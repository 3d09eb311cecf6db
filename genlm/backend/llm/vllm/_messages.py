"""What the caller's process, vLLM's engine core and its workers send each other.

The caller sends the core `Message`s. With each step the core gives the workers a `StepPlan`, and
gets a `StepResult` back. `StepMasks` may follow the plan while the model runs. The core then
sends the caller a `Reply`, unless the step only added tokens to generations that have not ended.

If the plan has an `Overlap`, its own rows wait for the next step, and the result is the last one's.
"""

from typing import TYPE_CHECKING, Literal

import msgspec

from .._grammars.vocabulary import TokenizerFacts
from .._reduce.reduce import Part
from .._schedule.jobs import Job, Piece
from .._schedule.work import Work
from .._wire.blobs import BlobChanges
from .._wire.prefixes import PrefixChanges

if TYPE_CHECKING:
    from vllm import SamplingParams

KEY = "genlm"  # the key of our data in vLLM's dictionaries
SCRATCH = "GENLM_SCRATCH"  # the environment variable with this host's private folder

NextToken = tuple[str, int, int]  # a request id, a position, and the token that belongs there
# The same for a token that is still on the device: the last is the id of the read that draws it.
FedToken = tuple[str, int, int]
Failure = Literal["dropped", "nan", "not captured"]  # why a read has no answer


class Message(msgspec.Struct, array_like=True, gc=False):
    """From the caller to an engine core."""

    jobs: list[Job] = []
    prefixes: PrefixChanges = msgspec.field(default_factory=PrefixChanges)
    blobs: BlobChanges = {}
    vocab: list[bytes] = []  # sent once, with the first job that has a stop string or a grammar
    tokenizer_facts: TokenizerFacts | None = None  # sent once, with the first that has a grammar
    drop: list[int] = []  # the ids of reads that nobody wants any more
    clear_kv: bool = False
    overlaps: bool | None = None  # whether steps may overlap from now on
    report_id: int | None = None  # asks for a `Report`
    counts_path: str | None = None  # the file of the `SharedCounts`
    rank: int = 0  # of the data-parallel engine that it goes to
    logs_steps: bool = False  # from now on, every step is replied to, with its line of the log


class Report(msgspec.Struct):
    """What only the engine core knows, for the start-up check and for audits."""

    max_context_length: int
    block_size: int
    window: int  # the largest attention window of any layer, or 0 if none has one
    recurrent: bool
    why_by_block: str | None  # None if KV is reused by token
    overlaps: bool  # whether steps may overlap
    open_reads: int
    lost_blocks: int  # neither free nor cached


class Reply(msgspec.Struct, array_like=True, gc=False):
    """From an engine core to the caller: the reads that a step has finished.

    No worker writes to these reads' row buffers again, so the caller may reuse them.
    """

    answers: list[tuple[int, bytes]] = []  # by read id; empty for a row that is in its buffer
    failures: dict[int, Failure] = {}  # by read id
    refusals: dict[int, str] = {}  # by read id: what is wrong with its grammar or its `so_far`
    report_ids: list[int] = []  # of the messages that asked for `report`
    report: Report | None = None
    rank: int = 0  # of this data-parallel engine
    work: Work = msgspec.field(default_factory=Work)  # its totals so far
    step_line: str = ""  # for the log


class Overlap(msgspec.Struct):
    """The part of a plan by which a step is launched before the last one's answers are read."""

    # The pieces that guessed rows answer, by the step and then the request that computed the row.
    answered: dict[int, list[tuple[str, Piece]]]
    fed_tokens: list[FedToken]  # one for each of this step's guesses
    number: int  # under which this step's rows are kept
    masks: dict[int, bytes] = {}  # in place of `StepMasks`, for all that the step reduces


class StepPlan(msgspec.Struct):
    """From the engine core to the workers: what to do before a step, and what to read from it."""

    pieces: dict[str, Piece]  # by request id. The workers get them without tokens or block tables.
    blocks_to_zero: list[int] = []  # this is done before the step's block copies
    next_tokens: list[NextToken] = []  # for the requests that continue from the last step
    blobs: BlobChanges = {}
    overlap: Overlap | None = None
    kept_steps: list[int] = []  # the earlier steps whose rows are still wanted after this one


class StepMasks(msgspec.Struct):
    """From the engine core to the workers, while the model runs: the masks of a step's grammars."""

    by_read_id: dict[int, bytes]


class StepResult(msgspec.Struct):
    """From a worker to the engine core."""

    parts: list[Part]
    failures: dict[int, Failure]  # by job serial
    fed_tokens: list[int] = []  # the ids that went into the model for `Overlap.fed_tokens`
    # If the plan had `Overlap.answered`: whether the device had run out of work by then.
    is_late: bool | None = None


encode = msgspec.msgpack.encode
decode_message = msgspec.msgpack.Decoder(Message).decode
decode_reply = msgspec.msgpack.Decoder(Reply).decode


def request_id_of(sampling_params: "SamplingParams") -> str | None:
    """The id that our scheduler gave a request, or None for one of vLLM's warm-up requests."""
    extra_args = sampling_params.extra_args
    return extra_args.get(KEY) if extra_args else None
