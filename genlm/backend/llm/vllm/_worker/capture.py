"""Takes the answers out of a step's logits. Runs in vLLM's worker; knows nothing of vLLM."""

import threading
from collections.abc import Callable, Sequence
from typing import ClassVar

import msgspec
import numpy as np
import torch

from ..._remote.shared_rows import SharedRows
from ..._seam.jobs import Job, Read
from ..._seam.ops import Pick, Rows
from ..._seam.reduce import Reduction, Span, find_picks, gather_parts, normalise
from ..._seam.transfer import select_rows
from .._messages import Ending, StepPlan, StepResult, Ticket


class GlobalLogprobsCapture:
    """One log-softmax over the whole batch per step, matched to requests by their tickets.

    A subclass for each model runner makes this a `LogitsProcessor` and tells it which request each
    row of logits belongs to.
    """

    current: ClassVar["GlobalLogprobsCapture | None"] = None  # this process's; vLLM builds it

    def __init__(self) -> None:
        self.batch: Sequence[Ticket | None] = ()  # of this step, in row order
        self.hidden: torch.Tensor | None = None  # of this step's tokens; the worker sets it
        self.width = 0  # stays 0 on the ranks that do not publish
        self.alone = False  # if so, no other processor reads the logits, so they may be overwritten
        self._shared: SharedRows | None = None
        self._tickets: dict[str, Ticket] = {}
        self._masks: dict[int, bytes] = {}
        self._lock = threading.Lock()
        self._reductions: list[Reduction] = []
        GlobalLogprobsCapture.current = self

    def start_publishing(self, width: int, shared: SharedRows | None) -> None:
        self.width = width
        self._shared = shared

    def begin_step(self, plan: StepPlan) -> None:
        self.batch, self._tickets = (), plan.tickets
        for mask_id, mask in plan.masks.items():
            if mask is None:
                self._masks.pop(mask_id, None)
            else:
                self._masks[mask_id] = mask

    def capture(self, logits: torch.Tensor, request_ids: Sequence[str | None]) -> None:
        """`logits[i]` follows the last token that this step computed for `request_ids[i]`."""
        self.batch = [None if i is None else self._tickets.get(i) for i in request_ids]
        # A prefill that has not yet reached `first` yields a row that nobody asked for.
        spans = [
            Span(ticket, ticket.stop - 1, ticket.stop, row)
            for row, ticket in enumerate(self.batch)
            if ticket is not None and ticket.stop > ticket.first
        ]
        self.publish(logits, spans, self._last_hidden)

    def publish(
        self, logits: torch.Tensor, spans: Sequence[Span], hidden: Callable[[], torch.Tensor]
    ) -> None:
        """Start whole rows on their way to their slots, and reduce the rest."""
        if not self.width or not spans:
            return
        with self._lock:
            picks = [self._with_mask(*found) for found in find_picks(spans)]
            rows = {read.slot: p.row for _, read, p in picks if read.slot is not None}
            logprobs = self._normalise_into_slots(logits, rows)
            self._reductions.append(Reduction(Rows(logprobs, hidden), picks, self._is_in_slot))

    def collect(self) -> StepResult:
        """Wait for the device, once, and return all that the step has published."""
        with self._lock:
            reductions, self._reductions = self._reductions, []
            parts, nan_jobs = gather_parts(reductions)
            self.hidden = None
        missed = set(self._tickets.values()).difference(self.batch)
        failed: dict[int, Ending] = {ticket.serial: "not captured" for ticket in missed}
        failed.update((job.serial, "nan") for job in nan_jobs)
        return StepResult(parts, failed)

    def _last_hidden(self) -> torch.Tensor:
        assert self.hidden is not None
        ends = np.cumsum([ticket.stop - ticket.start for ticket in self.batch if ticket])
        return select_rows(self.hidden, (ends - 1).tolist())

    def _normalise_into_slots(self, logits: torch.Tensor, rows: dict[int, int]) -> torch.Tensor:
        low, count = min(rows, default=0), len(logits)
        if self._shared and logits.is_cpu and rows == {low + row: row for row in range(count)}:
            return normalise(logits, self.width, out=self._shared.tensor(low, count))  # no copy
        fits = logits.dtype == torch.float32 and logits.shape[1] == self.width
        in_place = self.alone and logits.is_cpu and fits  # which spares a CPU's caches
        logprobs = normalise(logits, self.width, out=logits if in_place else None)
        if self._shared and rows:
            self._shared.write(logprobs, rows)
        return logprobs

    def _is_in_slot(self, read: Read) -> bool:
        return self._shared is not None and read.slot is not None

    def _with_mask(self, job: Job, read: Read, pick: Pick) -> tuple[Job, Read, Pick]:
        if read.mask_id is not None:
            op = msgspec.structs.replace(pick.op, mask=self._masks[read.mask_id])
            pick = pick._replace(op=op)
        return job, read, pick
