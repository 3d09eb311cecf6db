"""Reuses whole KV blocks: each job is a request to vLLM's own scheduler."""

import itertools
from typing import Any

from ..._seam.backlog import Backlog
from ..._seam.jobs import BASE_MODEL, Job, Piece
from ..._seam.tokens import unpack
from .. import _internals
from .._messages import StepPlan
from .mode import Mode


class ByBlock(Mode):
    def __init__(self, scheduler: Any, backlog: Backlog, stock: Any) -> None:
        """`stock` has the scheduler's methods as they are without our mixin."""
        super().__init__(scheduler, backlog)
        self._stock = stock
        self._hasher = _internals.block_hasher(scheduler.vllm_config, scheduler.hash_block_size)
        self._request_ids = map(str, itertools.count())
        self._requests: dict[Job, Any] = {}  # until a step has taken their last token
        self._jobs: dict[str, Job] = {}  # the same, by request id
        self._begun: set[Job] = set()  # of those, the ones whose requests vLLM is running
        self._salt = 0
        self._new_blocks: list[int] | None = None  # recorded once a job has given NaN
        self._max_chunk = scheduler.scheduler_config.long_prefill_token_threshold

    def schedule(self, *args: Any, **kwargs: Any) -> tuple[Any, StepPlan]:
        self._follow_backlog()
        self._share_fairly()
        step = self._stock.schedule(*args, **kwargs)
        cached = step.scheduled_cached_reqs
        starts = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        starts |= {new.req_id: new.num_computed_tokens for new in step.scheduled_new_reqs}
        pieces: dict[str, Piece] = {}
        for request_id, start in starts.items():
            job, end = self._jobs[request_id], start + step.num_scheduled_tokens[request_id]
            pieces[request_id] = Piece(job, start, end)
            if end == self._requests[job].num_prompt_tokens:
                self._forget(job)
            else:
                self._begun.add(job)
        fresh = []
        if self._new_blocks:
            fresh, self._new_blocks[:] = self._new_blocks.copy(), []
        return step, StepPlan(pieces, fresh)

    def update(self, step: Any, model_output: Any) -> dict[int, Any]:
        return dict(self._stock.update_from_output(step, model_output))

    def clear(self) -> None:
        self._salt += 1

    def discard(self, job: Job) -> None:
        self.clear()
        if self._new_blocks is None:
            self._new_blocks = []
            _internals.record_new_blocks(self._scheduler, self._new_blocks)

    def lost_blocks(self) -> int:
        free = self._scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
        return int(self._scheduler.kv_cache_config.num_blocks - 1 - free)

    def cacheable_part(self, request: Any) -> Any:
        """The request, cut so that a cache hit stops short of the logits that are wanted."""
        return _internals.truncated(request, self._jobs[request.request_id].first + 1)

    def _follow_backlog(self) -> None:
        """Abort the requests whose jobs have gone, and add one for each new job."""
        self._abort([job for job in self._requests if job not in self._backlog])
        for job in self._backlog:
            if job not in self._requests:
                self._add_request(job)

    def _abort(self, jobs: list[Job]) -> None:
        _internals.abort(self._scheduler, [self._forget(job) for job in jobs])

    def _forget(self, job: Job) -> str:
        """Drop a job from our records, and return the id of its request."""
        request_id: str = self._requests.pop(job).request_id
        del self._jobs[request_id]
        self._begun.discard(job)
        return request_id

    def _add_request(self, job: Job) -> None:
        request_id = next(self._request_ids)
        params = _internals.sampling_params(request_id)
        if self._scheduler.connector is not None and job.first < job.length - 1:
            params.skip_reading_prefix_cache = True  # a connector's hit could pass `first`
        salt = f"genlm-isolated-{request_id}" if job.isolated else f"genlm-{self._salt}"
        self._jobs[request_id] = job
        self._requests[job] = request = _internals.stock_request(
            request_id,
            unpack(job.tokens).tolist(),
            params,
            _internals.lora_request(job.adapter_id),
            salt,
            self._hasher,
        )
        self._stock.add_request(request)

    def _share_fairly(self) -> None:
        """Sort the waiting requests fairly, and have long prefills leave room for short ones."""
        scheduler = self._scheduler
        budget = scheduler.max_num_scheduled_tokens
        jobs = self._backlog.in_fair_order(self._cost, budget)
        if jobs and jobs[0].progress.hurried and self._is_kept_out(jobs[0], budget):
            prefills = [job for job in jobs if job in self._begun and not job.progress.hurried]
            self._abort(prefills)  # they go on from their last whole block, in the prefix cache
            for job in prefills:
                self._add_request(job)
        costs = {job: job.progress.cost or 0 for job in jobs}
        short = sum(cost for cost in costs.values() if cost <= budget // 4)
        long = [job for job, cost in costs.items() if cost > budget // 4]
        chunk = self._max_chunk
        is_held_up = self._begun or not (jobs and jobs[0].progress.hurried)
        if short and long and is_held_up and scheduler.scheduler_config.enable_chunked_prefill:
            running = sum(job in self._begun for job in long)
            chunk = min(chunk or budget, max(budget - short, budget // 4) // max(running, 1) or 1)
        scheduler.scheduler_config.long_prefill_token_threshold = chunk
        if short or long:
            rank = {job: i for i, job in enumerate(jobs)}
            _internals.sort_waiting(scheduler, lambda request_id: rank[self._jobs[request_id]])

    def _is_kept_out(self, job: Job, budget: int) -> bool:
        """Whether the prefills that have begun, which vLLM serves first, hold what a job needs."""
        scheduler = self._scheduler
        config = scheduler.vllm_config
        if not self._begun or job in self._begun or not config.cache_config.enable_prefix_caching:
            return False
        cost = job.progress.cost or 1
        adapters = {each.adapter_id for each in (job, *self._begun)} - {BASE_MODEL}
        blocks = (cost // scheduler.block_size + 2) * len(scheduler.kv_cache_config.kv_cache_groups)
        return bool(
            cost > budget // 4
            or len(self._begun) >= scheduler.max_num_running_reqs
            or (adapters and len(adapters) > config.lora_config.max_loras)
            or blocks > scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
        )

    def _cost(self, job: Job) -> int:
        cached = job.progress.done or _internals.cached_tokens(self._scheduler, self._requests[job])
        return job.length - min(cached, job.first)
