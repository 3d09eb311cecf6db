"""What the scheduler needs of a way to reuse KV: by token, or by block."""

from abc import ABC, abstractmethod

from ..._schedule.backlog import Backlog
from ..._schedule.jobs import Job, Piece
from .._internals import core
from .._messages import StepPlan
from .ahead import RunAhead
from .readings import Answered

# A step in vLLM's form, our plan for it so far, its jobs' pieces by request id, and what it answers
# from earlier steps.
Scheduled = tuple[core.SchedulerOutput, StepPlan, dict[str, Piece], Answered]


class Mode(ABC):
    """Chooses each step's work from the backlog, and manages the KV blocks for it."""

    ahead: RunAhead | None = None  # set while steps may overlap
    has_unread = False  # the last step's pieces have answers that are still to be read

    def __init__(self, stock: core.StockScheduler, backlog: Backlog) -> None:
        self._stock = stock
        self._backlog = backlog

    @abstractmethod
    def schedule(self, *args: object, **kwargs: object) -> Scheduled:
        """Choose the next step's work. The arguments are those of vLLM's `schedule`."""

    @abstractmethod
    def allow_overlap(self, is_allowed: bool) -> None:
        """Set `ahead` if steps can overlap, or unset it. The engine must be idle."""

    @abstractmethod
    def update(self, step: core.SchedulerOutput, output: core.ModelRunnerOutput) -> core.Outputs:
        """Take note that a step has run. Returns vLLM's own outputs, by client."""

    @abstractmethod
    def clear(self) -> None:
        """Forget all KV state."""

    @abstractmethod
    def discard(self, job: Job) -> None:
        """Forget the KV state of a job that gave NaN, and zero every block handed out after this.

        Attention kernels read a block's unused tail, so an old NaN would reach its next owner.
        """

    @abstractmethod
    def take_evicted(self) -> int:
        """How many tokens' KV state has been dropped to make room, since the last call."""

    @abstractmethod
    def lost_blocks(self) -> int:
        """How many blocks of an idle engine are neither free nor cached."""
