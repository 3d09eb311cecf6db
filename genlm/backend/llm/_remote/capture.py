"""Takes the answers out of a step's logits. Runs in vLLM's worker; knows nothing of vLLM."""

import threading
from collections.abc import Sequence
from typing import ClassVar, cast

import msgspec
import torch

from .._seam.jobs import Draw, Row
from .._seam.reduce import Download, Part, Span, normalise, reduce
from .shared_rows import SharedRows
from .wire import MaskChanges, Parcel, Ticket


class GlobalLogprobsCapture:
    """One log-softmax over the whole batch per step, matched to requests by their tickets.

    A subclass for each model runner makes this a `LogitsProcessor` and tells it which ticket each
    row of logits belongs to.
    """

    current: ClassVar["GlobalLogprobsCapture | None"] = None  # this process's; vLLM builds it

    def __init__(self) -> None:
        self.batch: Sequence[Ticket | None] = ()  # of the last step, in row order
        self._width = 0  # stays 0 on the ranks that do not publish
        self._shared: SharedRows | None = None
        self._masks: dict[int, bytes] = {}
        self._lock = threading.Lock()
        self._parts: list[Part] = []
        GlobalLogprobsCapture.current = self

    def start_publishing(self, width: int, shared: SharedRows | None) -> None:
        self._width = width
        self._shared = shared

    def change_masks(self, changes: MaskChanges) -> None:
        for mask_id, mask in changes.items():
            if mask is None:
                self._masks.pop(mask_id, None)
            else:
                self._masks[mask_id] = mask

    def capture(self, logits: torch.Tensor, batch: Sequence[Ticket | None]) -> None:
        """`logits[i]` follows the last token that this step computed for `batch[i]`."""
        self.batch = batch
        # A prefill that has not yet reached `first` yields a row that nobody asked for.
        spans = [
            Span(ticket, ticket.stop - 1, ticket.stop, row)
            for row, ticket in enumerate(batch)
            if ticket is not None and ticket.stop > ticket.first
        ]
        self.publish(logits, spans)

    def publish(self, logits: torch.Tensor, spans: Sequence[Span]) -> None:
        if not self._width or not spans:
            return
        with self._lock:
            if self._write_in_place(logits, spans):
                return
            for span in spans:
                self._restore_masks(cast(Ticket, span.job))
            self._parts += reduce(normalise(logits, self._width), spans)

    def collect(self) -> list[Parcel]:
        """Send off all that has been published: rows to their slots, the rest as parcels."""
        parcels = []
        with self._lock:
            parts, self._parts = self._parts, []
            arrays = Download([part.values for part in parts]).wait()
            for part, values in zip(parts, arrays, strict=True):
                header = cast(Ticket, part.job).header
                if self._shared is not None and part.index in header.slots:
                    self._shared.write(header.slots[part.index], header.serial, values)
                else:
                    parcels.append(Parcel(header.serial, part.index, part.offset, values.tobytes()))
        return parcels

    def _write_in_place(self, logits: torch.Tensor, spans: Sequence[Span]) -> bool:
        """The usual step on a CPU is all whole rows for consecutive slots, and needs no copy."""
        if self._shared is None or logits.device.type != "cpu" or len(spans) != len(logits):
            return False
        slots, serials = [], []
        for job, start, _, _ in spans:
            read, header = job.reads[0], cast(Ticket, job).header
            if len(job.reads) > 1 or not isinstance(read.op, Row) or read.position != start:
                return False
            slots.append(header.slots[read.index])
            serials.append(header.serial)
        low, high = slots[0], slots[0] + len(slots)
        if slots != list(range(low, high)):
            return False
        normalise(logits, self._width, out=torch.from_numpy(self._shared.rows[low:high]))
        self._shared.stamps[low:high] = serials
        return True

    def _restore_masks(self, ticket: Ticket) -> None:
        mask_ids = ticket.header.mask_ids
        for read in ticket.reads if mask_ids else ():
            if isinstance(read.op, Draw) and read.index in mask_ids:
                read.op = msgspec.structs.replace(read.op, mask=self._masks[mask_ids[read.index]])
