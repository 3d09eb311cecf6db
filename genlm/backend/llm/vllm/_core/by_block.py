"""Reuses whole KV blocks: each job is a request to vLLM's own scheduler."""

import itertools
from typing import Any

from ..._seam.backlog import Backlog, put_oldest_first
from ..._seam.jobs import Job
from ..._seam.tokens import unpack
from .. import _internals
from .mode import Mode, Scheduled


class ByBlock(Mode):
    def __init__(self, scheduler: Any, backlog: Backlog, loras: dict[int, Any], stock: Any) -> None:
        """`stock` has the scheduler's methods as they are without our mixin."""
        super().__init__(scheduler, backlog, loras)
        self._stock = stock
        self._hasher = _internals.block_hasher(scheduler.vllm_config, scheduler.hash_block_size)
        self._request_ids = map(str, itertools.count())
        self._requests: dict[Job, Any] = {}  # until a step has taken their last token
        self._jobs: dict[str, Job] = {}  # the same, by request id
        self._salt = 0
        self._new_blocks: list[int] | None = None  # recorded once a job has given NaN
        self._max_chunk = scheduler.scheduler_config.long_prefill_token_threshold

    def schedule(self, *args: Any, **kwargs: Any) -> Scheduled:
        self._follow_backlog()
        self._share_fairly()
        step = self._stock.schedule(*args, **kwargs)
        cached = step.scheduled_cached_reqs
        starts = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        starts |= {new.req_id: new.num_computed_tokens for new in step.scheduled_new_reqs}
        pieces = {}
        for request_id, start in starts.items():
            job, stop = self._jobs[request_id], start + step.num_scheduled_tokens[request_id]
            pieces[request_id] = job, start, stop
            if stop == self._requests[job].num_prompt_tokens:
                del self._requests[job], self._jobs[request_id]
        fresh = []
        if self._new_blocks:
            fresh, self._new_blocks[:] = self._new_blocks.copy(), []
        return Scheduled(step, pieces, fresh, [])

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
        gone = [i for i, job in self._jobs.items() if job not in self._backlog]
        _internals.abort(self._scheduler, gone)
        for request_id in gone:
            del self._requests[self._jobs.pop(request_id)]
        for job in self._backlog:
            if job not in self._requests:
                self._add_request(job)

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
            self._loras.get(job.adapter_id),
            salt,
            self._hasher,
        )
        self._stock.add_request(request)

    def _share_fairly(self) -> None:
        """Sort the waiting requests fairly, and have long prefills leave room for short ones."""
        scheduler = self._scheduler
        budget = scheduler.max_num_scheduled_tokens
        jobs = self._backlog.in_fair_order(self._cost)
        short = sum(job.cost for job in jobs if job.cost and job.cost <= budget // 4)
        long = [job for job in jobs if job.cost and job.cost > budget // 4]
        chunk = self._max_chunk
        if short and long and scheduler.scheduler_config.enable_chunked_prefill:
            running = sum(job.done > 0 for job in long)
            chunk = min(chunk or budget, max(budget - short, budget // 4) // max(running, 1) or 1)
        scheduler.scheduler_config.long_prefill_token_threshold = chunk
        if short or long:
            if not any(job.done for job in long):  # or one of them is advancing already
                put_oldest_first(jobs, budget)
            rank = {job: i for i, job in enumerate(jobs)}
            _internals.sort_waiting(scheduler, lambda request_id: rank[self._jobs[request_id]])

    def _cost(self, job: Job) -> int:
        cached = job.done or _internals.cached_tokens(self._scheduler, self._requests[job])
        return job.length - min(cached, job.first)
