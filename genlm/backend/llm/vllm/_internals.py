"""All that we import from vLLM, apart from each runner's processor interface.

Importing this loads vLLM, so only code that runs during or after a launch may.
"""

import contextlib
import copy
import dataclasses
import functools
import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from vllm import SamplingParams
from vllm.config import LoadConfig
from vllm.distributed import get_pp_group, get_tp_group
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, EngineCoreRequest
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from .._seam.transfer import upload
from ._messages import KEY, NextToken, StepPlan, StepResult

__all__ = ["AsyncEngineArgs", "current_platform"]

SCHEDULER = "vllm.v1.core.sched.scheduler.Scheduler"
ASYNC_SCHEDULER = "vllm.v1.core.sched.async_scheduler.AsyncScheduler"


class OwnedAsyncLLM(AsyncLLM):
    def __del__(self) -> None:
        """Its owner shuts it down. vLLM's own finalizer prints an error at interpreter exit."""

    def listen(self, on_reply: Callable[[bytes], None], on_death: Callable[[], None]) -> None:
        """Take our scheduler's replies from the output stream. Call it on the loop."""
        process_outputs = self.output_processor.process_outputs

        def take_replies(outputs: list[Any], *args: Any, **kwargs: Any) -> Any:
            for output in outputs:
                on_reply(output.kv_transfer_params[KEY])
            return process_outputs([], *args, **kwargs)

        self.output_processor.process_outputs = take_replies
        self._run_output_handler()
        self.output_handler.add_done_callback(lambda _: on_death())

    async def send(self, request_id: str, message: bytes, rank: int | None) -> None:
        """Send our scheduler a message, as a request that skips the input processor."""
        params = SamplingParams(max_tokens=1, extra_args={KEY: message})
        request = EngineCoreRequest(
            request_id=request_id,
            prompt_token_ids=[0],
            mm_features=None,
            sampling_params=params,
            pooling_params=None,
            arrival_time=time.time(),
            lora_request=None,
            cache_salt=None,
            data_parallel_rank=rank,
        )
        await self.engine_core.add_request_async(request)

    async def call_all_workers(self, method: str, args: tuple[Any, ...]) -> list[Any]:
        """`collective_rpc`, which alone would return only the first engine's results."""
        if self.vllm_config.parallel_config.data_parallel_size == 1:
            return list(await self.collective_rpc(method, args=args))
        call = self.engine_core.call_utility_all_async("collective_rpc", method, None, args, None)
        return [result for results in await call for result in results]


@functools.lru_cache(maxsize=256)
def lora_request(adapter_id: int) -> Any:
    """How vLLM refers to an adapter, or None for id 0. Each worker puts in the path of its copy."""
    # vLLM keys cached KV by the name, so that is unique to the registration.
    return LoRARequest(f"genlm-{adapter_id}", adapter_id, KEY) if adapter_id else None


# For the engine core.

Tables = Sequence[list[int]]  # the block ids of each group of layers

_GREEDY = SamplingParams(max_tokens=1, temperature=0, detokenize=False)


def sampling_params(request_id: str) -> Any:
    """The cheapest sampling, and the id by which the capture knows the request's row."""
    params = copy.copy(_GREEDY)
    params.extra_args = {KEY: request_id}
    return params


def clear_outputs(outputs: dict[int, Any]) -> None:
    """Take out what the stock scheduler says of its own requests, and keep its statistics."""
    for client, batch in list(outputs.items()):
        batch.outputs, batch.finished_requests = [], None
        if batch.scheduler_stats is None:
            del outputs[client]


def set_reply(outputs: dict[int, Any], client: int, reply: bytes, messages: set[str]) -> None:
    """Make a reply the step's only output, and finish the requests that carried `messages`."""
    clear_outputs(outputs)
    batch = outputs.setdefault(client, EngineCoreOutputs())
    batch.outputs = [EngineCoreOutput(KEY, [], kv_transfer_params={KEY: reply})]
    batch.finished_requests = messages or None


def attach_plan(step: Any, plan: StepPlan) -> None:
    vars(step)[KEY] = plan  # a step reaches the workers pickled, with all its attributes


def take_result(model_output: Any) -> StepResult | None:
    result: StepResult | None = model_output.prompt_logprobs_dict.pop(KEY, None)
    return result


def kv_specs(scheduler: Any) -> list[tuple[str, list[Any]]]:
    """For each group of layers with a block table: its manager's class name, and its specs."""
    managers = scheduler.kv_cache_manager.coordinator.single_type_managers
    return [
        # As vLLM 0.35 has them, or as earlier versions do.
        (type(m).__name__, list(getattr(g, "distinct_specs", None) or [g.kv_cache_spec]))
        for m, g in zip(managers, scheduler.kv_cache_config.kv_cache_groups, strict=True)
    ]


def stock_request(
    request_id: str, ids: list[int], params: Any, lora: Any, salt: str, hasher: Any
) -> Any:
    return Request(
        request_id=request_id,
        prompt_token_ids=ids,
        sampling_params=params,
        pooling_params=None,
        lora_request=lora,
        cache_salt=salt,
        block_hasher=hasher,
    )


def abort(scheduler: Any, request_ids: list[str]) -> None:
    scheduler.finish_requests(request_ids, RequestStatus.FINISHED_ABORTED)


def cached_tokens(scheduler: Any, request: Any) -> int:
    return int(scheduler._get_local_prefix_cache_hit(request)[1])


def sort_waiting(scheduler: Any, rank: Callable[[str], int]) -> None:
    """Reorder the stock scheduler's waiting requests by the rank of their ids."""
    requests = sorted(scheduler.waiting, key=lambda request: rank(request.request_id))
    scheduler.waiting.remove_requests(requests)
    for request in requests:
        scheduler.waiting.add_request(request)


def record_new_blocks(scheduler: Any, block_ids: list[int]) -> None:
    """From now on, append to `block_ids` each block that the stock scheduler hands out."""
    pool = scheduler.kv_cache_manager.block_pool
    get_new_blocks = pool.get_new_blocks

    def get_and_record(*args: Any, **kwargs: Any) -> Any:
        blocks = get_new_blocks(*args, **kwargs)
        block_ids.extend(block.block_id for block in blocks)
        return blocks

    pool.get_new_blocks = get_and_record


def block_hasher(vllm_config: Any, block_size: int) -> Any:
    """What the engine core gives to the requests that it builds itself."""
    if not (vllm_config.cache_config.enable_prefix_caching or vllm_config.kv_transfer_config):
        return None
    function = get_hash_fn_by_name(vllm_config.cache_config.prefix_caching_hash_algo)
    return kv_cache_utils.get_request_block_hasher(block_size, function)


def truncated(request: Any, length: int) -> Any:
    """For a cache lookup, the request as if its prompt ended sooner."""
    if length >= request.num_tokens:
        return request
    head = copy.copy(request)
    head._all_token_ids = request._all_token_ids[:length]
    head.num_prompt_tokens = length
    return head


def step_output(copies: Sequence[tuple[int, int]], finished: set[str]) -> Any:
    """A step with no requests yet. Each that is added is computed to its end."""
    step = SchedulerOutput.make_empty()
    step.finished_req_ids = finished
    step.kv_cache_block_copies = [kv_cache_utils.KVCacheBlockCopy(*c) for c in copies] or None
    return step


def add_request(
    step: Any, request_id: str, tokens: bytes, computed: int, tables: Tables, lora: Any
) -> None:
    ids = array("i", tokens)  # the runners copy a buffer much faster than a list
    request = NewRequestData(
        req_id=request_id,
        prompt_token_ids=ids,
        prefill_token_ids=ids,
        mm_features=[],
        sampling_params=sampling_params(request_id),
        pooling_params=None,
        block_ids=tuple(tables),
        num_computed_tokens=computed,
        lora_request=lora,
    )
    step.scheduled_new_reqs.append(request)
    step.num_scheduled_tokens[request_id] = len(ids) - computed
    step.total_num_scheduled_tokens += len(ids) - computed


def extend_request(
    step: Any, request_id: str, computed: int, sampled: int, new_blocks: Tables | None
) -> None:
    """Decode one token for a request of the last step, which has `sampled` after its prompt."""
    cached = step.scheduled_cached_reqs
    cached.req_ids.append(request_id)
    cached.new_block_ids.append(new_blocks and tuple(new_blocks))
    cached.num_computed_tokens.append(computed)
    cached.num_output_tokens.append(sampled)
    step.num_scheduled_tokens[request_id] = 1
    step.total_num_scheduled_tokens += 1


def why_steps_are_unusable() -> str | None:
    """What has changed, if this vLLM cannot take the steps that we build."""
    try:
        step = step_output([(1, 2)], set())
        add_request(step, "new", b"", 0, [], None)
        extend_request(step, "old", 1, 1, None)
    except (TypeError, AttributeError) as error:
        return str(error)
    unknown = vars(step).keys() - {field.name for field in dataclasses.fields(step)}
    return f"SchedulerOutput has no {unknown.pop()}" if unknown else None


def model_config(args: dict[str, Any]) -> Any:
    """What vLLM makes of a model's config under these engine arguments."""
    return AsyncEngineArgs(**args).create_model_config()


def engine_config(args: dict[str, Any]) -> Any:
    """With the limits on a step that `vllm.LLM` gets. With no usage context they are far lower."""
    return AsyncEngineArgs(**args).create_engine_config(UsageContext.LLM_CLASS)


def activation_dtypes(model_config: Any) -> list[torch.dtype]:
    """The dtypes that a quantised model's method can run in."""
    from vllm.model_executor.model_loader.weight_utils import get_quant_config

    return list(get_quant_config(model_config, LoadConfig()).get_supported_act_dtypes())


def takes_no_logits_processors() -> bool:
    """Whether vLLM would pick its runner for CPUs that are not x86, which refuses them."""
    ask = getattr(current_platform, "uses_standalone_cpu_model_runner", None)  # from 0.34
    return bool(ask and ask())


def adapter_manager(model_runner: Any) -> Any:
    """Holds a worker's loaded adapters, its `model`, and the `modules` that take adapters."""
    return model_runner.lora_manager._adapter_manager


def vocabulary_shard(layer: Any) -> range:
    """The token ids whose rows this rank holds of an embedding or output layer, from its row 0."""
    shard = layer.shard_indices
    return range(shard.org_vocab_start_index, shard.org_vocab_end_index)


def unquantised_parts(layer: Any) -> list[int] | None:
    """The rows of each fused part of a plain linear or embedding layer; `None` for any other."""
    method = type(getattr(layer, "quant_method", None)).__name__
    if method not in ("UnquantizedLinearMethod", "UnquantizedEmbeddingMethod"):
        return None
    return list(getattr(layer, "output_partition_sizes", ()))


@contextlib.contextmanager
def around_weight_loading(wrapper: Callable[..., None]) -> Iterator[None]:
    """Have the default loader call `wrapper(load, model, text config)` in place of `load()`.

    vLLM's `enable_weights_track=False`, which turns off its own check, turns this off too.
    """
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    load_weights = DefaultModelLoader.load_weights

    def wrapped(loader: Any, model: Any, model_config: Any) -> None:
        if getattr(loader, "enable_weights_track", None) is False:
            load_weights(loader, model, model_config)
        else:
            config = model_config.hf_text_config
            wrapper(lambda: load_weights(loader, model, model_config), model, config)

    DefaultModelLoader.load_weights = wrapped
    try:
        yield
    finally:
        DefaultModelLoader.load_weights = load_weights


# For the workers.


def plan_of(step: Any) -> StepPlan | None:
    """None for vLLM's own warm-up steps."""
    return vars(step).get(KEY)


def take_block_copies(step: Any) -> list[tuple[int, int]]:
    """A step's (source, target) block copies, which the runner then leaves undone."""
    copies, step.kv_cache_block_copies = step.kv_cache_block_copies, None
    pairs = [(source, target) for source, target in copies or ()]
    if pairs and step.new_block_ids_to_zero:  # the runner would zero them after our copy
        targets = {target for _, target in pairs}
        step.new_block_ids_to_zero = [i for i in step.new_block_ids_to_zero if i not in targets]
    return pairs


@torch.inference_mode()
def replace_sampled_tokens(model_runner: Any, next_tokens: Sequence[NextToken]) -> None:
    """Make it as if the last step had sampled these tokens."""
    if (states := getattr(model_runner, "req_states", None)) is not None:  # V2
        cells = np.array([(states.req_id_to_index[i], at, token) for i, at, token in next_tokens])
        rows, positions, tokens = upload(cells, model_runner.device).T
        states.last_sampled_tokens[rows, 0] = tokens
        states.all_token_ids.gpu[rows, positions] = tokens.int()
        return
    batch = model_runner.input_batch
    for request_id, position, token in next_tokens:
        batch.token_ids_cpu[batch.req_id_to_index[request_id], position] = token
        model_runner.requests[request_id].output_token_ids[-1] = token


def attach_result(output: Any, result: StepResult) -> Any:
    if isinstance(output, AsyncModelRunnerOutput):
        output = output.get_output()
    # The scheduler only looks up request ids here, so another key passes through.
    output.prompt_logprobs_dict = {**output.prompt_logprobs_dict, KEY: result}
    return output


def has_logits() -> bool:
    return bool(get_pp_group().is_last_rank)


def is_first_tensor_rank() -> bool:
    return bool(get_tp_group().rank_in_group == 0)


def hidden_states(model_runner: Any) -> torch.Tensor | None:
    """The last layer's, for every token of a step that has run and awaits sampling."""
    state = model_runner.execute_model_state
    return None if state is None else state.hidden_states


def map_adapters(model_runner: Any, adapter_ids: tuple[int, ...], loras: set[Any]) -> None:
    """Tell the output layer the adapter of each row that it will see."""
    model_runner._set_active_loras(adapter_ids, adapter_ids, loras)


def kv_caches(model_runner: Any) -> tuple[list[torch.Tensor], int]:
    """Each layer's view of the KV memory, and how many blocks that holds."""
    return list(model_runner.kv_caches), model_runner.kv_cache_config.num_blocks


def should_copy_blocks_itself(model_runner: Any) -> bool:
    """Whether the runner has one kernel for all copies (from 0.35), or state outside its blocks."""
    from vllm.v1.worker import utils

    has_kernel = model_runner.device.type == "cuda" and hasattr(utils, "_copy_runs_kernel")
    return has_kernel or bool(getattr(model_runner, "replayssm_block_copy_tensors", None))


def flatten_rotary_inputs(model: Any) -> None:
    """Give the CPU's rotary kernel [tokens, heads * size] inputs.

    It rotates [tokens, heads, size] ones, as LFM2 passes them, by the wrong positions.
    """

    def flattened(rotate: Any, positions: Any, query: Any, key: Any = None, **options: Any) -> Any:
        if query.ndim != 3 or key is None or positions.ndim != 1:
            return rotate(positions, query, key, **options)
        rotated = rotate(positions, query.flatten(1), key.flatten(1), **options)
        return rotated[0].view_as(query), rotated[1].view_as(key)

    for layer in model.modules():
        rotate = getattr(layer, "_forward_method", None)
        if getattr(rotate, "__qualname__", None) == "RotaryEmbedding.forward_cpu":
            layer._forward_method = functools.partial(flattened, rotate)


@contextlib.contextmanager
def spare_lora_slot(lora_config: Any) -> Iterator[None]:
    """LoRA layers that are built inside this get one more slot, which stays empty.

    vLLM's CPU kernels take a base-model token's slot, -1, for the last one.
    """
    limits = lora_config.max_loras, lora_config.max_cpu_loras
    lora_config.max_loras, lora_config.max_cpu_loras = (limit + 1 for limit in limits)
    try:
        yield
    finally:
        lora_config.max_loras, lora_config.max_cpu_loras = limits
