"""Takes the answers out of a step's logits. It imports nothing from vLLM."""

import itertools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ClassVar

import msgspec
import numpy as np
import torch

from ..._batch import Answer, Answers
from ..._reduce.ops import Rows
from ..._reduce.reduce import AnyStep, Draws, Reduction, drawn_tokens, normalise, with_masks
from ..._reduce.transfer import select_rows
from .._messages import Reading, StepPlan
from .._shared_rows import SharedRows

Unread = dict[int, Reduction]  # by the number of their reading. The device may still be at work.
RowIndex = Mapping[str | None, int]  # of each request's last row


def read(unread: Unread) -> dict[int, Answers[Answer]]:
    """Return each reading's answers, by its number. The device must have finished them."""
    return {number: reduction.answers() for number, reduction in unread.items()}


class GlobalLogprobsCapture:
    """Takes one log-softmax over each step's whole batch, and answers the plan's queries from it.

    A subclass for each model runner makes this a `LogitsProcessor` and tells it which request each
    row of logits belongs to.
    """

    current: ClassVar["GlobalLogprobsCapture | None"] = None  # this process's; vLLM builds it

    def __init__(self) -> None:
        self.hidden: torch.Tensor | None = None  # of this step's tokens; the worker sets it
        self.plan = StepPlan()  # of this step; the worker sets it again once it has readings
        self.width = 0  # stays 0 on the ranks that do not publish
        self.alone = False  # if so, no other processor reads the logits, so they may be overwritten
        self._shared: SharedRows | None = None
        self._lengths: Mapping[str, int] = {}  # how many tokens each request has in this step
        self._captured: Sequence[str | None] = ()  # the request id of each row of logits
        self._lock = threading.Lock()
        self._unread: Unread = {}
        self._last_draws: list[Draws] = []
        # The rows of overlapped steps, by number. They stay on the device for later queries.
        self._kept: dict[int, tuple[Rows, RowIndex]] = {}
        GlobalLogprobsCapture.current = self

    def start_publishing(self, width: int, shared: SharedRows | None) -> None:
        """Make this rank the one that *publishes*: it computes the answers for the engine core."""
        self.width = width
        self._shared = shared

    @property
    def inner(self) -> list[Reading]:
        """This step's readings of earlier positions, for which the runner computes no logits."""
        return self.plan.inner if self._captured else []

    def begin_step(self, plan: StepPlan, lengths: Mapping[str, int]) -> None:
        """Take in a step's plan, and start on the answers that come from earlier steps' rows."""
        self.plan, self._lengths, self._captured = plan, lengths, ()
        if plan.overlap is not None and self.width:
            for number in sorted(plan.overlap.kept.keys() & self._kept):
                reading, (rows, index) = plan.overlap.kept[number], self._kept[number]
                if (step := _located(reading, index)) is not None:
                    with self._lock:
                        if self._shared and (by_buffer := self._rows_by_buffer(step)):
                            self._shared.write(rows.logprobs, by_buffer)
                        self._reduce(reading.number, rows, step)
        self._kept = {n: rows for n, rows in self._kept.items() if n in plan.kept_steps}

    def capture(self, logits: torch.Tensor, request_ids: Sequence[str | None]) -> None:
        """Answer the queries for each request's last row, or keep the rows if the step overlaps.

        `logits[i]` follows the last token that this step computed for `request_ids[i]`.
        """
        self._captured, plan = request_ids, self.plan
        index = dict(zip(request_ids, itertools.count()))
        if plan.overlap is not None and self.width:
            hidden = self._last_hidden().clone()  # the next step may overwrite the runner's
            with self._lock:
                rows = Rows(self._normalise_into_buffers(logits, {}), hidden.detach)
            self._kept[plan.overlap.number] = rows, index
        # There is no reading in a warm-up, or in prefills that have not reached a wanted position.
        elif plan.last is not None and (step := _located(plan.last, index)) is not None:
            self.publish(plan.last.number, logits, step, self._last_hidden)

    def publish(
        self, number: int, logits: torch.Tensor, step: AnyStep, hidden: Callable[[], torch.Tensor]
    ) -> None:
        """Normalise a reading's logits, start copying whole rows out, and compute the other ops."""
        if self.width:
            with self._lock:
                logprobs = self._normalise_into_buffers(logits, self._rows_by_buffer(step))
                self._reduce(number, Rows(logprobs, hidden), step)

    def token_indices(self, reading: Reading) -> np.ndarray:
        """Return the indices, among this step's tokens, of an `inner` reading's positions."""
        starts = dict(zip(self._captured, self._edges(), strict=False))
        return np.concatenate([starts[i] + at + np.arange(n) for i, at, n, _ in reading.runs])

    def end_step(self) -> None:
        self.plan, self.hidden = StepPlan(), None

    def drawn_tokens(self, ids: Iterable[int]) -> torch.Tensor | None:
        """Return these queries' drawn tokens, on the device, from the latest reductions."""
        return drawn_tokens(self._unread_draws() or self._last_draws, ids)

    def take_unread(self) -> Unread:
        """Hand over the reductions that were started since the last call, for `read`."""
        with self._lock:
            self._last_draws = self._unread_draws()
            unread, self._unread = self._unread, {}
        return unread

    def _unread_draws(self) -> list[Draws]:
        return [draws for reduction in self._unread.values() for draws in reduction.draws]

    def _reduce(self, number: int, rows: Rows, step: AnyStep) -> None:
        in_buffers = self.plan.buffers if self._shared else ()
        self._unread[number] = Reduction(rows, with_masks(step, self.plan.masks), in_buffers)

    def _edges(self) -> list[int]:
        """Where each request's tokens start among this step's, and where the last one's end."""
        if None in self._captured:
            raise RuntimeError("a request that we did not schedule shares a step with ours")
        lengths = map(self._lengths.__getitem__, self._captured)  # type: ignore[arg-type]
        return list(itertools.accumulate(lengths, initial=0))

    def _last_hidden(self) -> torch.Tensor:
        assert self.hidden is not None
        return select_rows(self.hidden, [end - 1 for end in self._edges()[1:]])

    def _rows_by_buffer(self, step: AnyStep) -> dict[int, int]:
        buffers = self.plan.buffers
        return {buffers[i]: row for i, row in zip(step.ids, step.rows, strict=True) if i in buffers}

    def _normalise_into_buffers(self, logits: torch.Tensor, rows: dict[int, int]) -> torch.Tensor:
        """Return the logprobs, and write `rows`, a row index by buffer, to shared memory."""
        low, count = min(rows, default=0), len(logits)
        if self._shared and logits.is_cpu and rows == {low + row: row for row in range(count)}:
            return normalise(logits, self.width, out=self._shared.tensor(low, count))  # no copy
        fits = logits.dtype == torch.float32 and logits.shape[1] == self.width
        in_place = self.alone and logits.is_cpu and fits  # which spares a CPU's caches
        logprobs = normalise(logits, self.width, out=logits if in_place else None)
        if self._shared and rows:
            self._shared.write(logprobs, rows)
        return logprobs


def _located(reading: Reading, index: RowIndex) -> AnyStep | None:
    """Return a reading's step with `rows` filled in, or None if one of its requests has no row."""
    if not index.keys() >= set(reading.requests):
        return None
    return msgspec.structs.replace(reading.step, rows=list(map(index.get, reading.requests)))
