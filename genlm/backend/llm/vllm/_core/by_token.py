"""Reuses KV token by token: our planner builds each step, and vLLM's scheduler stays empty."""

from typing import Any

from ..._seam.backlog import Backlog
from ..._seam.jobs import Job
from ..._seam.tokens import last_token
from .. import _internals
from .._messages import StepPlan
from .kv_layout import KvLayout
from .mode import Mode
from .planner import Limits, Planner, RecurrentPlanner
from .requests import Requests


class ByToken(Mode):
    def __init__(self, scheduler: Any, backlog: Backlog, layout: KvLayout) -> None:
        super().__init__(scheduler, backlog)
        config = scheduler.vllm_config
        lora_config = config.lora_config
        limits = Limits(
            scheduler.max_num_running_reqs,
            scheduler.max_num_scheduled_tokens,
            lora_config.max_loras if lora_config else 0,
        )
        ids, size = layout.block_ids, layout.block_size
        self._planner = (
            RecurrentPlanner(ids, size, layout.recurrent, limits)
            if any(layout.recurrent)
            else Planner(ids, size, len(layout.recurrent), limits)
        )
        self._zeroing = bool(scheduler.needs_kv_cache_zeroing)
        # Where steps overlap, the runner passes the sampled token on by itself.
        overlaps = (
            config.scheduler_config.async_scheduling
            or config.parallel_config.pipeline_parallel_size > 1
        )
        self._requests = Requests(not overlaps, _internals.current_platform.is_cpu())

    def schedule(self, *args: Any, **kwargs: Any) -> tuple[Any, StepPlan]:
        pieces, fresh, copies = self._planner.plan(self._backlog)
        requests, ended = self._requests.assign(pieces)
        step = _internals.step_output(copies, ended)
        plan = StepPlan({}, fresh if self._zeroing else [])
        for piece, request in zip(pieces, requests, strict=True):
            job, start, _, tables = plan.pieces[request.id] = piece
            if request.added:
                _internals.extend_request(
                    step, request.id, start, request.added, request.new_blocks
                )
                plan.next_tokens.append((request.id, start, last_token(request.tokens)))
            else:
                lora = _internals.lora_request(job.adapter_id)
                _internals.add_request(step, request.id, request.tokens, start, tables, lora)
        return step, plan

    def update(self, step: Any, model_output: Any) -> dict[int, Any]:
        return {}

    def clear(self) -> None:
        self._planner.clear()

    def discard(self, job: Job) -> None:
        self._planner.discard(job)
        self._zeroing = True

    def lost_blocks(self) -> int:
        return self._planner.lost_blocks()
