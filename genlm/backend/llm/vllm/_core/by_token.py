"""Reuses KV token by token: our planner builds each step, and vLLM's scheduler stays empty."""

import itertools
from typing import Any

from ..._seam.backlog import Backlog
from ..._seam.jobs import Job
from .. import _internals
from .kv_layout import KvLayout
from .mode import Mode, Scheduled
from .planner import Limits, Planner, RecurrentPlanner


class ByToken(Mode):
    def __init__(
        self, scheduler: Any, backlog: Backlog, loras: dict[int, Any], layout: KvLayout
    ) -> None:
        super().__init__(scheduler, backlog, loras)
        lora_config = scheduler.vllm_config.lora_config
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
        self._request_ids = map(str, itertools.count())
        self._last_request_ids: set[str] = set()

    def schedule(self, *args: Any, **kwargs: Any) -> Scheduled:
        placements, fresh, copies = self._planner.plan(self._backlog)
        pieces, requests = {}, []
        for job, start, stop, tables in placements:
            request_id = next(self._request_ids)
            pieces[request_id] = job, start, stop
            tokens, lora = job.slice(0, stop), self._loras.get(job.adapter_id)
            requests.append(_internals.new_request_data(request_id, tokens, start, tables, lora))
        step = _internals.step_output(requests, copies, self._last_request_ids)
        self._last_request_ids = set(pieces)
        return Scheduled(step, pieces, fresh if self._zeroing else [])

    def update(self, step: Any, model_output: Any) -> dict[int, Any]:
        return {}

    def clear(self) -> None:
        self._planner.clear()

    def discard(self, job: Job) -> None:
        self._planner.discard(job)
        self._zeroing = True

    def lost_blocks(self) -> int:
        return self._planner.lost_blocks()
