"""For the caller's process: vLLM's configs, and a channel through `AsyncLLM` to our scheduler."""

import contextlib
import copy
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from transformers import PreTrainedConfig
from vllm import SamplingParams
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest
from vllm.v1.engine.async_llm import AsyncLLM

from .._messages import KEY

SCHEDULER = "vllm.v1.core.sched.scheduler.Scheduler"
_ONE_TOKEN = SamplingParams(max_tokens=1)
_FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


class OwnedAsyncLLM(AsyncLLM):
    """An `AsyncLLM` that carries our messages and replies, and no ordinary requests."""

    def __del__(self) -> None:
        """Do nothing. `Launch` shuts it down, and vLLM's finalizer prints an error at exit."""

    def listen(self, on_reply: Callable[[bytes], None], on_death: Callable[[], None]) -> None:
        """Take our scheduler's replies from the output stream. Call it on the loop."""
        process_outputs = self.output_processor.process_outputs

        def take_replies(
            outputs: list[EngineCoreOutput], *args: object, **kwargs: object
        ) -> object:
            for output in outputs:
                on_reply(output.kv_transfer_params[KEY])
            return process_outputs([], *args, **kwargs)

        self.output_processor.process_outputs = take_replies
        self._run_output_handler()
        self.output_handler.add_done_callback(lambda _: on_death())

    async def send(self, request_id: str, message: bytes, rank: int | None) -> None:
        """Send our scheduler a message, as a request that skips the input processor."""
        params = copy.copy(_ONE_TOKEN)
        params.extra_args = {KEY: message}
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

    async def call_all_workers(self, method: str, args: tuple[object, ...]) -> list[Any]:
        """Call a method of every worker. `collective_rpc` gives only one engine's results."""
        if self.vllm_config.parallel_config.data_parallel_size == 1:
            return list(await self.collective_rpc(method, args=args))
        call = self.engine_core.call_utility_all_async("collective_rpc", method, None, args, None)
        return [result for results in await call for result in results]


def has_engine_option(name: str) -> bool:
    return hasattr(AsyncEngineArgs, name)


def model_config(args: Mapping[str, object]) -> ModelConfig:
    """The model's config as vLLM reads it under these engine arguments."""
    return AsyncEngineArgs(**args).create_model_config()


def engine_config(args: Mapping[str, object]) -> VllmConfig:
    """The whole config, with the step limits of `vllm.LLM`. `AsyncLLM`'s own are far lower."""
    is_further = bool(args.get("node_rank") or args.get("data_parallel_start_rank"))
    return AsyncEngineArgs(**args).create_engine_config(UsageContext.LLM_CLASS, is_further)


@contextlib.contextmanager
def headless(config: VllmConfig) -> Iterator[None]:
    """Run a further host's processes: workers of another host's engine core, or whole engines."""
    from vllm.utils.network_utils import get_tcp_uri
    from vllm.v1.engine.utils import CoreEngineProcManager
    from vllm.v1.executor import Executor
    from vllm.v1.executor.multiproc_executor import MultiprocExecutor

    parallel = config.parallel_config
    if parallel.node_rank_within_dp > 0:
        owner = MultiprocExecutor(config, monitor_workers=False)
    else:
        first = get_tcp_uri(parallel.data_parallel_master_ip, parallel.data_parallel_rpc_port)
        count, start = parallel.data_parallel_size_local, parallel.data_parallel_rank
        # By position: the last, whether to collect statistics, has another name from 0.35.
        executor = Executor.get_class(config)
        owner = CoreEngineProcManager(count, start, 0, config, False, first, executor, False)
    try:
        yield
    finally:
        owner.shutdown()


def checkpoint_dtype(model_config: ModelConfig) -> torch.dtype:
    """The dtype that a checkpoint's config states, or else that most of its floats have."""
    from vllm.transformers_utils.config import get_safetensors_params_metadata
    from vllm.transformers_utils.model_arch_config_convertor import ModelArchConfigConvertorBase

    config, name, revision = model_config.hf_config, model_config.model, model_config.revision
    dtype: torch.dtype = ModelArchConfigConvertorBase.get_torch_dtype(
        config, name, revision=revision, config_format=model_config.config_format
    )
    # Where none is stated, vLLM takes the widest that it finds, which may be only that of a scale.
    # For Mistral's own format, whose config has no class of its own, it writes that in the config.
    is_stated = config.dtype or model_config.hf_text_config.dtype
    if dtype != torch.float32 or (is_stated and type(config) is not PreTrainedConfig):
        return dtype
    counts: Counter[torch.dtype] = Counter()
    for tensor in get_safetensors_params_metadata(name, revision=revision).values():
        if kind := _FLOATS.get(tensor.get("dtype")):
            counts[kind] += math.prod(tensor["shape"])
    return max(counts, key=counts.__getitem__, default=dtype)


def activation_dtypes(model_config: ModelConfig) -> list[torch.dtype]:
    """The dtypes that a quantised model's method can run in."""
    from vllm.model_executor.model_loader.weight_utils import get_quant_config

    return list(get_quant_config(model_config, LoadConfig()).get_supported_act_dtypes())


def takes_no_logits_processors() -> bool:
    """Whether vLLM would pick its runner for CPUs that are not x86, which refuses them."""
    ask = getattr(current_platform, "uses_standalone_cpu_model_runner", None)  # from 0.34
    return bool(ask and ask())
