"""What the caller's process, the scheduler and the worker say to each other.

A wave crosses as one `AsyncLLM` request with an `Order` in its `extra_args`. The scheduler runs the
order's jobs as requests of their own, and finishes the carrier with a `Reply`.
"""

from typing import Any, Literal

import msgspec

from .._seam.jobs import Job

KEY = "genlm"  # under which our data rides in vLLM's dictionaries
MASKS_KEY = "genlm-masks"

Command = Literal["clear_kv", "use_blocks", "report"]
MaskChanges = dict[int, bytes | None]  # by mask id; None drops the mask


class Header(msgspec.Struct, array_like=True, gc=False):
    """What the worker needs to know of an order. Its dictionaries are by read index."""

    serial: int  # never reused
    slots: dict[int, int] = {}  # where whole rows go
    mask_ids: dict[int, int] = {}  # stand in for the masks of draws


class Order(msgspec.Struct, array_like=True, gc=False):
    header: Header
    jobs: list[Job] = []
    adapter_paths: dict[int, str] = {}
    masks: MaskChanges = {}
    command: Command | None = None


class Ticket(Job):
    """Travels with a job's request, and tells the capture whose row it is looking at."""

    header: Header
    # The positions in the current step; set by the worker.
    start: int = 0
    stop: int = 0


class Parcel(msgspec.Struct, array_like=True, gc=False):
    """Part of an answer that travels by vLLM's own channel instead of shared memory."""

    serial: int
    index: int
    offset: int
    values: bytes


class Report(msgspec.Struct):
    max_context_length: int
    block_size: int
    no_token_reuse: str | None  # the reason, if the scheduler reuses whole blocks only
    open_orders: int  # besides this one
    lost_blocks: int  # neither free nor cached; 0 when idle


class Reply(msgspec.Struct, array_like=True, gc=False):
    parcels: list[Parcel]
    work: tuple[int, int, int]  # the fields of `Work`, since this engine's last reply
    report: Report | None = None


encode = msgspec.msgpack.encode
decode_order = msgspec.msgpack.Decoder(Order).decode
decode_reply = msgspec.msgpack.Decoder(Reply).decode


def ticket_of(sampling_params: Any) -> Ticket | None:
    """None for vLLM's own warm-up requests."""
    extra_args = sampling_params.extra_args
    return extra_args.get(KEY) if extra_args else None
