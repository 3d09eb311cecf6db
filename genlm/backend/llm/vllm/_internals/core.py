"""For the engine core: vLLM's own scheduler, the steps that it makes, and its outputs."""

import copy
import dataclasses
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.kv_cache_interface import KVCacheSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from .._messages import KEY, StepPlan, StepResult
from .common import lora_request

__all__ = ["ModelRunnerOutput", "Request", "SchedulerOutput"]

Tables = Sequence[list[int]]  # the block ids of each group of layers
Outputs = dict[int, EngineCoreOutputs]  # of a step, by client

_MAX_HIT = f"{KEY}_max_hit"
_GREEDY = SamplingParams(max_tokens=1, temperature=0, detokenize=False)


class SchedulerMixin:
    """The base of our scheduler. `mix` adds vLLM's scheduler class after it in the MRO."""

    stock_class: type

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self._genlm_stock = StockScheduler(self, super())

    def _get_local_prefix_cache_hit(self, request: Request, *args: object, **kwargs: object) -> Any:
        return self._genlm_stock.find_cache_hit(request, *args, **kwargs)


class StockScheduler:
    """vLLM's own scheduler: its limits, its KV blocks, and the requests that we hand to it.

    Args:
        scheduler: The scheduler object, which also has our methods.
        methods: Its methods as they are without ours.
    """

    def __init__(self, scheduler: Scheduler, methods: Scheduler) -> None:
        self._scheduler, self._methods = scheduler, methods
        self._pool = scheduler.kv_cache_manager.block_pool
        self.config: VllmConfig = scheduler.vllm_config
        self.kind: type = scheduler.stock_class
        self.max_length: int = scheduler.max_model_len
        self.block_size: int = scheduler.block_size
        self.block_ids = range(1, scheduler.kv_cache_config.num_blocks)  # 0 is vLLM's padding
        self.group_count = len(scheduler.kv_cache_config.kv_cache_groups)
        self.has_connector = scheduler.connector is not None
        self.needs_zeroed_blocks = bool(scheduler.needs_kv_cache_zeroing)
        self._hasher = None  # as the engine core gives to the requests that it builds itself
        cache = self.config.cache_config
        if cache.enable_prefix_caching or self.config.kv_transfer_config:
            function = get_hash_fn_by_name(cache.prefix_caching_hash_algo)
            size = scheduler.hash_block_size
            self._hasher = kv_cache_utils.get_request_block_hasher(size, function)

    @property
    def max_sequences(self) -> int:
        """In one step."""
        return int(self._scheduler.max_num_running_reqs)

    @property
    def max_tokens(self) -> int:
        """In one step."""
        return int(self._scheduler.max_num_scheduled_tokens)

    @property
    def free_blocks(self) -> int:
        return int(self._pool.get_num_free_blocks())

    def kv_specs(self) -> list[tuple[str, list[KVCacheSpec]]]:
        """For each group of layers with a block table: its manager's class name, and its specs."""
        managers = self._scheduler.kv_cache_manager.coordinator.single_type_managers
        groups = self._scheduler.kv_cache_config.kv_cache_groups
        return [(type(m).__name__, _specs_of(g)) for m, g in zip(managers, groups, strict=True)]

    def add(
        self, request_id: str, ids: list[int], adapter_id: int, salt: str, max_hit: int
    ) -> Request:
        """Queue a request. At most its first `max_hit` tokens may come from the prefix cache."""
        params = _sampling_params(request_id)
        if self.has_connector and max_hit < len(ids) - 1:
            params.skip_reading_prefix_cache = True  # a connector's hit can't be limited
        params.extra_args[_MAX_HIT] = max_hit
        request = Request(
            request_id=request_id,
            prompt_token_ids=ids,
            sampling_params=params,
            pooling_params=None,
            lora_request=lora_request(adapter_id),
            cache_salt=salt,
            block_hasher=self._hasher,
        )
        self._methods.add_request(request)
        return request

    def abort(self, request_ids: list[str]) -> None:
        self._scheduler.finish_requests(request_ids, RequestStatus.FINISHED_ABORTED)

    def schedule(self, *args: object, **kwargs: object) -> SchedulerOutput:
        return self._methods.schedule(*args, **kwargs)

    def update(self, step: SchedulerOutput, output: ModelRunnerOutput) -> Outputs:
        return dict(self._methods.update_from_output(step, output))

    def find_cache_hit(self, request: Request, *args: object, **kwargs: object) -> Any:
        """Look a request up in the prefix cache as vLLM does, but within its `max_hit`."""
        length = request.sampling_params.extra_args[_MAX_HIT] + 1  # vLLM skips the last token
        if length < request.num_tokens:
            request = copy.copy(request)
            request._all_token_ids = request._all_token_ids[:length]
            request.num_prompt_tokens = length
        return self._methods._get_local_prefix_cache_hit(request, *args, **kwargs)

    def cached_tokens(self, request: Request) -> int:
        return int(self.find_cache_hit(request)[1])

    def limit_prefills(self, tokens: int) -> None:
        """Give each prefill at most this many tokens of the next step. 0 means no limit."""
        self._scheduler.scheduler_config.long_prefill_token_threshold = tokens

    def sort_waiting(self, rank: Callable[[str], int]) -> None:
        """Reorder the waiting requests by the rank of their ids.

        vLLM's priority policy can't do this: it fixes a request's rank when it is queued.
        """
        waiting = self._scheduler.waiting
        requests = sorted(waiting, key=lambda request: rank(request.request_id))
        waiting.remove_requests(requests)
        for request in requests:
            waiting.add_request(request)

    def on_eviction(self, notify: Callable[[], None]) -> None:
        """From now on, call `notify` for each block that leaves the prefix cache."""
        maybe_evict = self._pool._maybe_evict_cached_block

        def evict_and_notify(*args: object, **kwargs: object) -> object:
            if was_cached := maybe_evict(*args, **kwargs):
                notify()
            return was_cached

        self._pool._maybe_evict_cached_block = evict_and_notify

    def record_new_blocks(self, block_ids: list[int]) -> None:
        """From now on, append to `block_ids` each block that is handed out."""
        get_new_blocks = self._pool.get_new_blocks

        def get_and_record(*args: object, **kwargs: object) -> object:
            blocks = get_new_blocks(*args, **kwargs)
            block_ids.extend(block.block_id for block in blocks)
            return blocks

        self._pool.get_new_blocks = get_and_record


def _specs_of(group: Any) -> list[KVCacheSpec]:
    """The KV specs of a group's layers, on all pipeline stages."""
    if hasattr(group, "distinct_specs"):  # 0.35, whose `kv_cache_specs` are one stage's
        return list(group.distinct_specs)
    if hasattr(group, "kv_cache_specs"):  # 0.36
        return list(group.kv_cache_specs.values())
    return [group.kv_cache_spec]


def open_request(request: Request) -> tuple[str, int, bytes]:
    """A request's id, the client that sent it, and the message that it carries."""
    return request.request_id, request.client_index, request.sampling_params.extra_args[KEY]


def scheduled_ranges(step: SchedulerOutput) -> Iterator[tuple[str, int, int]]:
    """The id of each request in a step, with the start and end of the tokens that it computes."""
    cached = step.scheduled_cached_reqs
    starts = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
    starts |= {new.req_id: new.num_computed_tokens for new in step.scheduled_new_reqs}
    for request_id, start in starts.items():
        yield request_id, start, start + step.num_scheduled_tokens[request_id]


def empty_step(copies: Sequence[tuple[int, int]], finished: set[str]) -> SchedulerOutput:
    """A step with these (source, target) block copies and finished requests, and no others yet."""
    step = SchedulerOutput.make_empty()
    step.finished_req_ids = finished
    step.kv_cache_block_copies = [kv_cache_utils.KVCacheBlockCopy(*c) for c in copies] or None
    return step


def add_request(
    step: SchedulerOutput,
    request_id: str,
    tokens: bytes,
    computed: int,
    tables: Tables,
    adapter_id: int,
) -> None:
    """Have a step compute all but the first `computed` tokens of a new request."""
    ids = array("i", tokens)  # the runners copy a buffer much faster than a list
    request = NewRequestData(
        req_id=request_id,
        prompt_token_ids=ids,
        prefill_token_ids=ids,
        mm_features=[],
        sampling_params=_sampling_params(request_id),
        pooling_params=None,
        block_ids=tuple(tables),
        num_computed_tokens=computed,
        lora_request=lora_request(adapter_id),
    )
    step.scheduled_new_reqs.append(request)
    step.num_scheduled_tokens[request_id] = len(ids) - computed
    step.total_num_scheduled_tokens += len(ids) - computed


def extend_requests(
    step: SchedulerOutput, requests: Sequence[tuple[str, int, int, Tables | None]]
) -> None:
    """Decode one token for each of some requests of the last step.

    Each has its id, how many tokens are computed, how many follow its prompt, and any new blocks.
    """
    if not requests:
        return
    cached = step.scheduled_cached_reqs
    ids, computed, sampled, new_blocks = zip(*requests, strict=True)
    cached.req_ids += ids
    cached.new_block_ids += [blocks and tuple(blocks) for blocks in new_blocks]
    cached.num_computed_tokens += computed
    cached.num_output_tokens += sampled
    step.num_scheduled_tokens |= dict.fromkeys(ids, 1)
    step.total_num_scheduled_tokens += len(ids)


def why_steps_are_unusable() -> str | None:
    """What has changed, if this vLLM cannot take the steps that we build."""
    try:
        step = empty_step([(1, 2)], set())
        add_request(step, "new", b"", 0, [], 0)
        extend_requests(step, [("old", 1, 1, None)])
    except (TypeError, AttributeError) as error:
        return str(error)
    unknown = vars(step).keys() - {field.name for field in dataclasses.fields(step)}
    return f"SchedulerOutput has no {unknown.pop()}" if unknown else None


def go_on_at_once(step: SchedulerOutput) -> None:
    """Keep the core from sleeping for a millisecond after a step that has computed nothing."""
    step.total_num_scheduled_tokens = step.total_num_scheduled_tokens or 1


def attach_plan(step: SchedulerOutput, plan: StepPlan) -> None:
    vars(step)[KEY] = plan  # a step reaches the workers pickled, with all its attributes


def take_result(output: ModelRunnerOutput) -> StepResult | None:
    result: StepResult | None = output.prompt_logprobs_dict.pop(KEY, None)
    return result


def clear_outputs(outputs: Outputs) -> None:
    """Take out what the stock scheduler says of its own requests, and keep its statistics."""
    for client, batch in list(outputs.items()):
        batch.outputs, batch.finished_requests = [], None
        if batch.scheduler_stats is None:
            del outputs[client]


def set_reply(outputs: Outputs, client: int, reply: bytes, messages: set[str]) -> None:
    """Make a reply the step's only output, and finish the requests that carried `messages`."""
    clear_outputs(outputs)
    batch = outputs.setdefault(client, EngineCoreOutputs())
    batch.outputs = [EngineCoreOutput(KEY, [], kv_transfer_params={KEY: reply})]
    batch.finished_requests = messages or None


def _sampling_params(request_id: str) -> SamplingParams:
    """The cheapest sampling, with the id by which the capture knows the request's row."""
    params = copy.copy(_GREEDY)
    params.extra_args = {KEY: request_id}
    return params
