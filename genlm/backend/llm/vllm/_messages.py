"""What the caller's process, vLLM's engine core and its workers send each other.

The caller sends the core `Message`s. With each step the core gives the workers a `StepPlan`, and
gets a `StepResult` back. The core then sends the caller a `Reply`, unless the step only added
tokens to generations that have not ended.

If the plan has an `Overlap`, the step's rows stay on the device, and its result has the answers
from earlier steps' rows. Otherwise the step is launched first, and a second plan follows while the
model runs, to say what to read from it.
"""

from typing import TYPE_CHECKING

import msgspec

from .._batch import Answer, Answers
from .._grammars.vocabulary import TokenizerFacts
from .._reduce.reduce import AnyStep
from .._schedule.work import Work
from .._wire import Packet, decoder

if TYPE_CHECKING:
    from vllm import SamplingParams

KEY = "genlm"  # the key of our data in vLLM's dictionaries
SCRATCH = "GENLM_SCRATCH"  # the environment variable with this host's private folder

# A request id, a position, and the id of the query that draws the token which belongs there.
FedToken = tuple[str, int, int]


class Message(msgspec.Struct, array_like=True, gc=False):
    """From the caller to an engine core."""

    packet: Packet = msgspec.field(default_factory=Packet)
    buffers: dict[int, int] = {}  # by id: where in shared memory a query's whole row goes
    vocab: list[bytes] = []  # sent once, with the first query that has a stop string or a grammar
    tokenizer_facts: TokenizerFacts | None = None  # sent once, with the first that has a grammar
    drop: list[int] = []  # the ids of queries that nobody wants any more
    clear_kv: bool = False
    overlaps: bool | None = None  # whether steps may overlap from now on
    report_id: int | None = None  # asks for a `Report`
    counts_path: str | None = None  # the file of the `SharedCounts`
    rank: int = 0  # of the data-parallel engine that it goes to
    two_way: list[tuple[int, int]] | None = None  # id ranges of images; see `_core/two_way.py`
    logs_steps: bool = False  # from now on, every step is replied to, with its line of the log


class Report(msgspec.Struct):
    """What only the engine core knows, for the start-up check and for audits."""

    max_context_length: int
    block_size: int
    step_tokens: int  # the most that a step holds
    window: int  # the largest attention window of any layer, or 0 if none has one
    recurrent: bool
    why_by_block: str | None  # None if KV is reused by token
    overlaps: bool  # whether steps may overlap
    open_reads: int
    lost_blocks: int  # neither free nor cached


class Reply(msgspec.Struct, array_like=True):
    """From an engine core to the caller: the queries that a step has finished.

    No worker writes to these queries' row buffers again, so the caller may reuse them.
    """

    answers: Answers[bytes] = msgspec.field(default_factory=Answers)  # empty if in a buffer
    report_ids: list[int] = []  # of the messages that asked for `report`
    report: Report | None = None
    rank: int = 0  # of this data-parallel engine
    work: Work = msgspec.field(default_factory=Work)  # its totals so far
    step_line: str = ""  # for the log


class Reading(msgspec.Struct, gc=False):
    """Tells the workers to answer a `Step`'s queries, and where to find their rows.

    Rows at the end of a piece are given by `requests`, and rows inside pieces by `runs`.
    """

    number: int  # the key of its answers in `StepResult.answers`
    step: AnyStep
    requests: list[str] = []  # for each query: the request whose last row it reads
    # Runs of consecutive rows. Each has a request id, the index of the run's first token among that
    # request's tokens in this step, the number of tokens, and the adapter id.
    runs: list[tuple[str, int, int, int]] = []


class Overlap(msgspec.Struct):
    """Tells the workers to launch a step before they read the last step's answers."""

    fed_tokens: list[FedToken]  # one for each of this step's guesses
    number: int  # the workers keep this step's rows under this number
    kept: dict[int, Reading] = {}  # what to read from earlier steps' rows, by step number
    asks_if_late: bool = False  # see `StepResult.is_late`


class StepPlan(msgspec.Struct):
    """From the engine core to the workers: what to do before a step, and what to read from it."""

    blocks_to_zero: list[int] = []  # this is done before the step's block copies
    # The new token of each request that continues from the last step. Guesses come last, and have
    # none. It is None if vLLM's own scheduler made the step, or if the model does not run.
    next_tokens: list[int] | None = None
    inner: list[Reading] = []  # of the positions before each request's last
    last: Reading | None = None  # of the last positions, unless the step overlaps
    buffers: dict[int, int] = {}  # as in a `Message`
    masks: dict[int, bytes] = {}  # by id, of the draws under grammars
    overlap: Overlap | None = None
    kept_steps: list[int] = []  # the earlier steps whose rows are still wanted after this one


class StepResult(msgspec.Struct):
    """From a worker to the engine core."""

    answers: dict[int, Answers[Answer]] = {}  # by the number of their `Reading`
    fed_tokens: list[int] = []  # the ids that went into the model for `Overlap.fed_tokens`
    # If queries were answered from guessed rows: whether the device had run out of work by then.
    is_late: bool | None = None


decode_message, decode_reply = decoder(Message), decoder(Reply)


def request_id_of(sampling_params: "SamplingParams") -> str | None:
    """The id that our scheduler gave a request, or None for one of vLLM's warm-up requests."""
    extra_args = sampling_params.extra_args
    return extra_args.get(KEY) if extra_args else None
