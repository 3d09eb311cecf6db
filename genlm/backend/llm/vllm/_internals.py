"""All that we import from vLLM, apart from each runner's processor interface.

Importing this loads vLLM, so only code that runs during or after a launch may.
"""

import contextlib
import copy
import dataclasses
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from vllm import SamplingParams
from vllm.distributed import get_pp_group, get_tp_group
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.request import Request

__all__ = [
    "AsyncEngineArgs",
    "AsyncModelRunnerOutput",
    "EngineCoreOutput",
    "EngineCoreOutputs",
    "FinishReason",
    "NewRequestData",
    "OwnedAsyncLLM",
    "Request",
    "SamplingParams",
    "SchedulerOutput",
    "block_hasher",
    "current_platform",
    "get_pp_group",
    "get_tp_group",
    "lora_request",
    "moved_seam",
    "new_request_data",
    "step_output",
    "truncated",
]

SCHEDULER = "vllm.v1.core.sched.scheduler.Scheduler"
ASYNC_SCHEDULER = "vllm.v1.core.sched.async_scheduler.AsyncScheduler"


class OwnedAsyncLLM(AsyncLLM):
    def __del__(self) -> None:
        """Its owner shuts it down. vLLM's own finalizer prints an error at interpreter exit."""

    async def call_all_workers(self, method: str, args: tuple[Any, ...]) -> list[Any]:
        """`collective_rpc`, which alone would return only the first engine's results."""
        if self.vllm_config.parallel_config.data_parallel_size == 1:
            return list(await self.collective_rpc(method, args=args))
        call = self.engine_core.call_utility_all_async("collective_rpc", method, None, args, None)
        return [result for results in await call for result in results]


def lora_request(adapter_id: int, path: str) -> Any:
    # vLLM keys cached KV by name and path, so both are unique to the registration.
    return LoRARequest(f"genlm-{adapter_id}", adapter_id, path)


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


def new_request_data(
    request_id: str, tokens: bytes, computed: int, block_ids: list[int], params: Any, lora: Any
) -> Any:
    ids = array("i", tokens)  # the runners copy a buffer much faster than a list
    return NewRequestData(
        req_id=request_id,
        prompt_token_ids=ids,
        prefill_token_ids=ids,
        mm_features=[],
        sampling_params=params,
        pooling_params=None,
        block_ids=(block_ids,),
        num_computed_tokens=computed,
        lora_request=lora,
    )


def step_output(requests: list[Any], copies: Sequence[tuple[int, int]], finished: set[str]) -> Any:
    """A step of new requests only, each computed to its end."""
    counts = {r.req_id: len(r.prompt_token_ids) - r.num_computed_tokens for r in requests}
    output = SchedulerOutput.make_empty()
    output.scheduled_new_reqs = requests
    output.num_scheduled_tokens = counts
    output.total_num_scheduled_tokens = sum(counts.values())
    output.finished_req_ids = finished
    output.kv_cache_block_copies = [kv_cache_utils.KVCacheBlockCopy(*c) for c in copies] or None
    return output


def moved_seam() -> str | None:
    """What has changed, if this vLLM cannot take the steps that `step_output` builds."""
    try:
        output = step_output([new_request_data("", b"", 0, [], None, None)], [(1, 2)], set())
    except (TypeError, AttributeError) as error:
        return str(error)
    unknown = vars(output).keys() - {field.name for field in dataclasses.fields(output)}
    return f"SchedulerOutput has no {unknown.pop()}" if unknown else None


def model_config(args: dict[str, Any]) -> Any:
    """What vLLM makes of a model's config under these engine arguments."""
    return AsyncEngineArgs(**args).create_model_config()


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
