"""Reuses KV token by token: our planner builds each step, and vLLM's scheduler stays empty."""

from ..._seam.backlog import Backlog
from ..._seam.jobs import Job
from .._internals import core
from .._internals.common import on_cpu
from .._internals.kv_layout import KvLayout
from .._messages import StepPlan
from .mode import Mode
from .planner import Limits, Planner, RecurrentPlanner
from .requests import Requests

_WIDE = 1 << 14  # from here on, a CPU takes longer to copy a row than to start a request


class ByToken(Mode):
    def __init__(self, stock: core.StockScheduler, backlog: Backlog, layout: KvLayout) -> None:
        super().__init__(stock, backlog)
        config = stock.config
        lora_config = config.lora_config
        limits = Limits(
            stock.max_sequences, stock.max_tokens, lora_config.max_loras if lora_config else 0
        )
        ids, size = stock.block_ids, layout.block_size
        self._planner = (
            RecurrentPlanner(ids, size, layout.recurrent, limits)
            if any(layout.recurrent)
            else Planner(ids, size, len(layout.recurrent), limits)
        )
        self._zeroing = stock.needs_zeroed_blocks
        # Where steps overlap, the runner passes the sampled token on by itself.
        overlaps = (
            config.scheduler_config.async_scheduling
            or config.parallel_config.pipeline_parallel_size > 1
        )
        is_wide = config.model_config.get_vocab_size() >= _WIDE
        self._requests = Requests(not overlaps, on_cpu() and is_wide)

    def schedule(self, *args: object, **kwargs: object) -> tuple[core.SchedulerOutput, StepPlan]:
        pieces, fresh, copies = self._planner.plan(self._backlog)
        requests, ended = self._requests.assign(pieces)
        step = core.empty_step(copies, ended)
        plan = StepPlan({}, fresh if self._zeroing else [])
        for piece, request in zip(pieces, requests, strict=True):
            job, start, end, placement = plan.pieces[request.id] = piece
            if request.added:
                core.extend_request(step, request.id, start, request.added, request.new_blocks)
                plan.next_tokens.append((request.id, start, job.tokens.last))
            else:
                tokens, tables = job.tokens.slice(0, end), placement.tables()
                core.add_request(step, request.id, tokens, start, tables, job.adapter_id)
        return step, plan

    def update(self, step: core.SchedulerOutput, output: core.ModelRunnerOutput) -> core.Outputs:
        return {}

    def clear(self) -> None:
        self._planner.clear()

    def discard(self, job: Job) -> None:
        self._planner.discard(job)
        self._zeroing = True

    def take_evicted(self) -> int:
        return self._planner.take_evicted()

    def lost_blocks(self) -> int:
        return self._planner.lost_blocks()
