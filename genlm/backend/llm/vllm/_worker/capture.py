"""Takes the answers out of a step's logits. It imports nothing from vLLM."""

import threading
from collections.abc import Callable, Sequence
from typing import ClassVar

import msgspec
import numpy as np
import torch

from ..._remote.blobs import BlobStore
from ..._remote.shared_rows import SharedRows
from ..._seam.jobs import Piece
from ..._seam.ops import Rows
from ..._seam.reduce import Reduction, find_picks, gather_parts, guided_draws, normalise, put_masks
from ..._seam.transfer import select_rows
from .._messages import Failure, StepPlan, StepResult


class GlobalLogprobsCapture:
    """One log-softmax over the whole batch per step, matched to jobs through the step's plan.

    A subclass for each model runner makes this a `LogitsProcessor` and tells it which request each
    row of logits belongs to.
    """

    current: ClassVar["GlobalLogprobsCapture | None"] = None  # this process's; vLLM builds it

    def __init__(self) -> None:
        self.batch: Sequence[Piece | None] = ()  # of this step, in row order
        self.hidden: torch.Tensor | None = None  # of this step's tokens; the worker sets it
        self.masks: dict[int, bytes] = {}  # of its draws under grammars; the worker sets them
        self.width = 0  # stays 0 on the ranks that do not publish
        self.alone = False  # if so, no other processor reads the logits, so they may be overwritten
        self._shared: SharedRows | None = None
        self._pieces: dict[str, Piece] = {}  # by request id
        self._captured: Sequence[str | None] = ()  # the request ids that this step's logits had
        self._blobs = BlobStore()
        self._lock = threading.Lock()
        self._reductions: list[Reduction] = []
        GlobalLogprobsCapture.current = self

    def start_publishing(self, width: int, shared: SharedRows | None) -> None:
        self.width = width
        self._shared = shared

    def begin_step(self, plan: StepPlan) -> None:
        self.batch, self._captured, self._pieces = (), (), plan.pieces
        self._blobs.apply(plan.blobs)

    def capture(self, logits: torch.Tensor, request_ids: Sequence[str | None]) -> None:
        """`logits[i]` follows the last token that this step computed for `request_ids[i]`."""
        self._captured = request_ids
        self.batch = [None if i is None else self._pieces.get(i) for i in request_ids]
        last_tokens = [
            p if p is None or p.start == p.end - 1 else Piece(p.job, p.end - 1, p.end)
            for p in self.batch
        ]
        self.publish(logits, last_tokens, self._last_hidden)

    def publish(
        self,
        logits: torch.Tensor,
        pieces: Sequence[Piece | None],
        hidden: Callable[[], torch.Tensor],
    ) -> None:
        """Normalise the logits, start copying whole rows out, and compute the other ops."""
        picks = find_picks(pieces) if self.width else []
        if not picks:  # a warm-up, or prefills that have not reached a wanted position
            return
        for pick in picks:
            read = pick.read
            if read.mask_id is not None:
                pick.op = msgspec.structs.replace(pick.op, mask=self._blobs[read.mask_id])
            if read.bias_id is not None:
                pick.op = msgspec.structs.replace(pick.op, bias=self._blobs[read.bias_id])
        put_masks(guided_draws(picks), self.masks)
        with self._lock:
            rows = {pick.read.buffer: pick.row for pick in picks if pick.read.buffer is not None}
            logprobs = self._normalise_into_buffers(logits, rows)
            has_buffers = self._shared is not None
            self._reductions.append(Reduction(Rows(logprobs, hidden), picks, has_buffers))

    def collect(self) -> StepResult:
        """Wait for the device, once, and return all that the step has published."""
        with self._lock:
            reductions, self._reductions = self._reductions, []
            parts, nan_jobs = gather_parts(reductions)
            self.hidden = None
        missed = self._pieces.keys() - self._captured
        failures: dict[int, Failure] = {self._pieces[i].job.serial: "not captured" for i in missed}
        failures.update((job.serial, "nan") for job in nan_jobs)
        return StepResult(parts, failures)

    def _last_hidden(self) -> torch.Tensor:
        assert self.hidden is not None
        ends = np.cumsum([piece.end - piece.start for piece in self.batch if piece])
        return select_rows(self.hidden, (ends - 1).tolist())

    def _normalise_into_buffers(self, logits: torch.Tensor, rows: dict[int, int]) -> torch.Tensor:
        low, count = min(rows, default=0), len(logits)
        if self._shared and logits.is_cpu and rows == {low + row: row for row in range(count)}:
            return normalise(logits, self.width, out=self._shared.tensor(low, count))  # no copy
        fits = logits.dtype == torch.float32 and logits.shape[1] == self.width
        in_place = self.alone and logits.is_cpu and fits  # which spares a CPU's caches
        logprobs = normalise(logits, self.width, out=logits if in_place else None)
        if self._shared and rows:
            self._shared.write(logprobs, rows)
        return logprobs
