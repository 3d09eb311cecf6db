"""The messages between a server and its clients, and the limits on them.

Each is msgpack, in one binary WebSocket message. A client sends a `Greeting` and gets a `Hello`.
Then it sends `Submit`, `Drop` and `Request`, and a `Reply` has each id's value or error.
"""

from collections.abc import Callable
from typing import Annotated, Literal

import msgspec

from .._batch import Answers
from .._reduce.ops import Analyze, Chosen, Drawing, Generate, Hidden, Op, Row, ScoreWithMass, Top
from .._schedule.engine import ModelInfo
from .._wire import Packet, decoder

# Raise this with any change to these messages or to the ops.
PROTOCOL = 8

MAX_CONNECTIONS = 256
MAX_MESSAGE = 32 << 20  # bytes from a client
MAX_QUERY = 128 << 20  # the `weight` of one query
MAX_OPEN = 512 << 20  # that of a client's queries whose outcomes have not been sent
MAX_NAME = 1 << 10  # an adapter's name has fewer characters
MAX_INPUT = 256 << 20  # bytes that one add of images or embeddings may send
MAX_PIXELS = 1 << 26  # of its images in all
MAX_IMAGES = 1 << 10
MAX_TEXT = 1 << 22  # characters of its text
LEAST_WEIGHT = 32 << 10
_GENERATED_TOKENS = 4096  # as many as count towards a weight; a longer generation grows slowly

SHARED = ""  # the owner of the adapters that clients share by name
KEEP_SECONDS = 600  # how long a client's adapters wait for it or its copies to connect again
NO_COPIES = "it has closed for good"  # why a client closes, if no copy of it can come back

Action = Literal[
    "stats",
    "count_updates",
    "clear_kv",
    "clear_cache",
    "upload",
    "discard_upload",
    "add_lora",
    "remove_lora",
    "update_weights",
    "upload_input",
    "add_images",
    "add_embeddings",
    "cancel_add",
    "remove_inputs",
]
# What an uploaded file is. The server chooses its name.
FileKind = Literal["adapter_config", "adapter", "config", "shard"]


class Greeting(msgspec.Struct):
    """A client's first message. Every version of the protocol must keep `protocol` in it."""

    protocol: int
    owner: str = SHARED  # whose adapters its names mean: a secret of the client and its copies
    client: str = ""  # likewise for its images and soft prompts, which are never shared


class Hello(msgspec.Struct):
    server_id: str  # random, so that a copy of a client notices another server at its address
    info: ModelInfo
    width: int
    vocabulary_digest: str
    tokenizer_files: dict[str, bytes]
    tokenizer_flags: dict[str, bool | str | None]  # which transformers does not save
    probe_ids: list[int]  # how the tokenizer encodes a sample text
    option_digests: list[str]  # of the options that the model was loaded with


class Pin(msgspec.Struct, array_like=True, gc=False):
    adapter: str | None
    inputs: list[tuple[int, int]] = []  # sorted ranges of ids


class Submit(msgspec.Struct, tag=True, omit_defaults=True, gc=False):
    """Queries. A client's caller stays one caller on the server, however many messages it takes.

    An adapter id here is a *pin*, which stands for the adapter that a name has when the server
    learns of the pin, and for the inputs that some ids then have. Each call has its own, so it
    keeps one adapter while the name gets another, and keeps inputs that are removed.
    """

    packet: Packet = msgspec.field(default_factory=Packet)
    pins: dict[int, Pin] = {}  # new ones
    released_pins: list[int] = []  # these queries may still use them
    logs_steps: bool = False  # answers are to bring the steps' lines of the log
    has_more: bool = False  # a call has queries that are still to be sent; see `gate.py`


class Drop(msgspec.Struct, tag=True):
    ids: list[int]


class Request(msgspec.Struct, tag=True):
    """Anything but a query. A connection's requests are carried out in order."""

    id: int
    action: Action
    name: str = ""  # of an adapter
    # For "upload". The next action that takes files gets those since the last of number 0.
    # The requests about one add of inputs have the same number.
    kind: FileKind = "shard"
    number: int = 0
    offset: int = 0
    data: bytes = b""


class Pixels(msgspec.Struct, array_like=True):
    width: Annotated[int, msgspec.Meta(gt=0)]
    height: Annotated[int, msgspec.Meta(gt=0)]
    rgb: memoryview


class ImagePrompt(msgspec.Struct):
    """What is uploaded for "add_images". For "add_embeddings", it is their values alone."""

    text: Annotated[str, msgspec.Meta(max_length=MAX_TEXT)]
    images: Annotated[list[Pixels], msgspec.Meta(max_length=MAX_IMAGES)]
    options: Annotated[bytes, msgspec.Meta(max_length=MAX_NAME)]  # JSON


class Reply(msgspec.Struct, array_like=True):
    answers: Answers[memoryview] = msgspec.field(default_factory=Answers)  # of requests too
    shortages: int = 0  # of the server's KV memory, since this client connected
    step_lines: list[str] = []
    update_waits: bool = False  # for a `Submit` without `has_more`
    is_partial: bool = False  # the next reply has more answers that were ready with these


decode_from_client: Callable[[bytes], Submit | Drop | Request]
decode_from_client = decoder(Submit | Drop | Request)  # type: ignore[arg-type]
decode_reply = decoder(Reply)


def weight(op: Op[object], mask: bytes | None, length: int, width: int, info: ModelInfo) -> int:
    """About how many bytes a query takes up on a server, with its context and its answer."""
    if type(op) is Row:
        values = width
    elif isinstance(op, Drawing):
        values = (len(mask or b"") + len(op.bias or b"")) // 4
        if isinstance(op, Generate):
            texts = len(op.grammar) + len(op.stop_ids) + sum(map(len, op.stop_strings))
            values += texts // 4 + 4 * min(op.max_tokens, _GENERATED_TOKENS)
    elif isinstance(op, Analyze | Top):
        values = op.span * (4 + 2 * op.k)
    elif isinstance(op, ScoreWithMass):
        values = 3 * op.span + len(op.mask or b"") // 4
    elif isinstance(op, Chosen):
        values = len(op.ids) // 2
    else:
        values = (info.hidden_size or 0) if isinstance(op, Hidden) else 2 * op.span
    return max(LEAST_WEIGHT, 4 * (values + length))


def too_heavy(size: int) -> ValueError:
    return ValueError(
        f"this query and its answer take {size >> 20} MiB, and a server takes at most "
        f"{MAX_QUERY >> 20} MiB for one; ask for less, such as a smaller top_k"
    )
