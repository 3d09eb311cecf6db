"""The engine's configuration: our defaults, the user's options, and what we must plug in."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..._calls.validation import check_int, check_number
from ..._checkpoints.load_options import nest, take_load_options
from ...errors import EngineStartError
from .._messages import KEY
from .._mixins import PACKAGE, mixed_name
from .adapters import check_lora_slots
from .cluster import Cluster
from .dtypes import float32_environment, use_float32_head
from .model_options import cpu_kv_bytes, options_for_model
from .rope import limit_positions
from .versions import check_release

if TYPE_CHECKING:
    from vllm.config import VllmConfig

JOIN_SECONDS = 600.0  # how long hosts wait for each other, by default

_LENGTH = "max_context_length"  # ours, which travels among vLLM's options
_LEAST_MODEL_LENGTH = 1024  # under a lower limit too, so that the start-up check has room

_INEXACT = {
    "speculative_config": "speculative decoding does not run logits processors once per row",
    "enable_batch_sharded_sampling": "no one rank would see the whole batch's logits",
    "kv_sharing_fast_prefill": "it skips layers for all but a prompt's last token",
    "enable_dbo": "a micro-batch could read KV that a later one has yet to write",
    "ubatch_size": "a micro-batch could read KV that a later one has yet to write",
    "masked_token_ids": "it changes the logits before they are captured",
    "mm_encoder_only": "the engine would compute no logits",
    "swa_bounded_replay": "it zeroes the hidden states of all but a long prompt's last tokens",
}


def check_engine_opts(
    engine_opts: Mapping[str, Any] | None, common: dict[str, Any]
) -> dict[str, Any]:
    """The options for `make_config`, after the checks that can be made without importing vLLM.

    It moves `dtype`, `revision` and `trust_remote_code` into them from `common`.
    """
    check_release()
    opts = nest(take_load_options(common), "engine_opts", engine_opts)
    if (length := common.get(_LENGTH)) is not None:
        opts[_LENGTH] = check_int(length, _LENGTH, 1)
    for name, reason in _INEXACT.items():
        if opts.get(name):
            raise ValueError(f"{name} cannot be used with exact rows: {reason}")
    if opts.get("prefill_context_parallel_size", 1) > 1:
        raise ValueError("prefill_context_parallel_size must be 1: no rank would see every token")
    if "model" in opts:
        raise ValueError("give the model's name as the first argument, not in engine_opts")
    if Cluster.of(opts) and (opts.get("node_rank") or opts.get("data_parallel_start_rank")):
        raise ValueError("give all hosts the same options, and a further host its rank by `join`")
    plugins = [*(opts.get("logits_processors") or ()), opts.get("scheduler_cls")]
    for plugin in plugins:
        if getattr(plugin, "__module__", None) == "__main__":
            raise ValueError(
                f"move {plugin!r} to a module of its own: the engine's processes do not run "
                "your main script, so they cannot import from it"
            )
    return opts


def check_join_timeout(seconds: object) -> float:
    return check_number(
        seconds, "join_timeout", lambda s: 0 < s < 1e9, "a positive number of seconds"
    )


def on_one_host(opts: Mapping[str, object]) -> bool:
    return (
        "ray" not in (opts.get("distributed_executor_backend"), opts.get("data_parallel_backend"))
        and not opts.get("placement_group")
        and Cluster.of(opts) is None
        and not opts.get("data_parallel_address")
    )


def default_environment(opts: Mapping[str, object]) -> dict[str, str]:
    env = {
        "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
        "VLLM_RELOAD_MODE": "layerwise",  # 0.36 would choose a kind that takes only whole models
    }
    if on_one_host(opts):
        env["VLLM_HOST_IP"] = "127.0.0.1"
        if sys.platform == "linux":
            env["GLOO_SOCKET_IFNAME"] = env["NCCL_SOCKET_IFNAME"] = "lo"
    elif (cluster := Cluster.of(opts)) is not None:
        try:
            env |= cluster.environment()
        except OSError as error:
            raise EngineStartError(f"there is no way to {cluster.address!r}: {error}") from error
    if opts.get("data_parallel_size", 1) == 1 and "VLLM_CPU_OMP_THREADS_BIND" not in os.environ:
        # Runs a lone CPU worker inside the engine core, as on a GPU. AsyncLLM ignores it otherwise.
        env["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    return env


def default_options(on_cpu: bool) -> dict[str, Any]:
    common = {
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
        "max_model_len": -1,  # the model's own, or as much as the KV cache holds
    }
    if not on_cpu:
        return common | {"gpu_memory_utilization": 0.9}  # leaves room for the float32 rows
    return common | {
        "enforce_eager": True,
        "block_size": 32,
        "max_num_seqs": 1024,
    }


def make_config(model_name: str, opts: Mapping[str, Any], why_by_block: str | None) -> VllmConfig:
    """vLLM's config with our classes plugged in, for reuse by token if `why_by_block` is None.

    Call it inside `hosting_vllm`, since it adds to the environment what the model's dtype needs.
    """
    from .._internals import caller, common

    opts = dict(opts)
    wanted = opts.pop(_LENGTH, None)
    if caller.takes_no_logits_processors():
        raise EngineStartError(
            "on a CPU that is not x86 and has no Triton, this vLLM takes no logits processors, "
            "so rows cannot be captured; use backend='hf'"
        )
    if why_by_block is None and opts.get("enable_prefix_caching") is False:
        why_by_block = "prefix caching is off"
    if why_by_block is None and opts.get("use_replayssm"):
        why_by_block = "use_replayssm keeps part of a recurrent state outside its blocks"
    on_cpu = common.on_cpu()
    defaults = default_options(on_cpu)
    if opts.get("enable_lora"):
        defaults["max_loras"] = min(4, opts.get("max_cpu_loras") or 4)
        if caller.has_engine_option("enable_lora_embedding_modules"):
            defaults["enable_lora_embedding_modules"] = True  # or 0.35 leaves out `lm_head`
    if on_cpu and "max_num_batched_tokens" in opts:
        defaults["max_num_seqs"] = min(defaults["max_num_seqs"], opts["max_num_batched_tokens"])
    if (
        on_one_host(opts)
        and opts.get("tensor_parallel_size", 1) * opts.get("pipeline_parallel_size", 1) > 1
    ):
        # In a placement group vLLM would pick Ray, whose workers can't use our loopback address.
        defaults["distributed_executor_backend"] = "mp"
    if caller.has_engine_option("swa_bounded_replay"):
        defaults["swa_bounded_replay"] = False
    args = {"model": model_name, **defaults, **opts}
    args |= options_for_model(args, opts, on_cpu, by_token=why_by_block is None)
    config = caller.engine_config(args)
    # Where vLLM would overlap its steps, our worker does so instead. vLLM's async scheduling stays
    # off, since it would sample before a caller's next query could arrive.
    overlaps = bool(config.scheduler_config.async_scheduling or opts.get("async_scheduling"))
    config.scheduler_config.async_scheduling = False
    ours = {"why_by_block": why_by_block, "overlaps": overlaps}
    config.additional_config = {**config.additional_config, KEY: ours}

    model, cache = config.model_config, config.cache_config
    if model.runner_type != "generate" or model.is_encoder_decoder or model.is_diffusion:
        raise ValueError(f"{model_name} must be run as a causal language model")
    if config.speculative_config is not None:  # some checkpoints turn it on themselves
        raise ValueError(f"{model_name} cannot be used: {_INEXACT['speculative_config']}")
    length = opts.get("max_model_len")
    limit_positions(model, asked_for_length=length not in (None, -1))
    if wanted and length in (None, -1):  # vLLM needs room for an output token
        length = min(model.max_model_len, max(wanted + 1, _LEAST_MODEL_LENGTH))
        model.max_model_len = length
    check_lora_slots(config)
    # An adapter that can't be merged is refused here, before an engine starts.
    if common.folder_adapter(model) and config.load_config.load_format == "tensorizer":
        raise ValueError(f"the adapter in {model_name!r} needs the default load_format")
    use_float32_head(config)
    os.environ.update(float32_environment(model.dtype))
    if on_cpu and cache.kv_cache_memory_bytes is None and "gpu_memory_utilization" not in opts:
        cache.kv_cache_memory_bytes = cpu_kv_bytes(config, length)

    # Ours comes first, so that no other processor can change a row.
    runner = "v2" if getattr(config, "use_v2_model_runner", True) else "v1"  # 0.35 has only V2
    capture = f"{PACKAGE}._worker.capture_{runner}:Capture"
    model.logits_processors = [capture, *(model.logits_processors or ())]

    scheduler, parallel = config.scheduler_config, config.parallel_config
    base = scheduler.scheduler_cls or caller.SCHEDULER
    if isinstance(base, type):
        base = f"{base.__module__}.{base.__qualname__}"
    scheduler.scheduler_cls = mixed_name("_core.scheduler", base)
    parallel.worker_cls = mixed_name("_worker.worker", parallel.worker_cls)
    return config
