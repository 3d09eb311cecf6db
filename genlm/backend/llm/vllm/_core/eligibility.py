"""Whether an engine's KV can be reused token by token. Each function reads vLLM's scheduler."""

from typing import Any

from .. import _internals

_PARTIAL_ATTENTION = ("sliding_window", "attention_chunk_size", "non_causal")


def keeps_every_token(scheduler: Any) -> bool:
    """Whether all layers attend causally to every token, each with a KV entry of its own."""
    managers = scheduler.kv_cache_manager.coordinator.single_type_managers
    if [type(manager).__name__ for manager in managers] != ["FullAttentionManager"]:
        return False
    (group,) = scheduler.kv_cache_config.kv_cache_groups
    # As vLLM 0.35 has it, or as earlier versions do. A spec that is neither fails the test.
    specs = getattr(group, "distinct_specs", None) or [getattr(group, "kv_cache_spec", None)]
    return all(
        getattr(spec, "tokens_per_state", None) == 1
        and not any(getattr(spec, name, None) for name in _PARTIAL_ATTENTION)
        for spec in specs
    )


def why_no_token_reuse(scheduler: Any) -> str | None:
    config = scheduler.vllm_config
    base = type(scheduler).__bases__[1]
    if not keeps_every_token(scheduler):
        return "the model has sliding-window, recurrent or mixed layers"
    if config.parallel_config.decode_context_parallel_size > 1:
        return "KV blocks are sharded over devices"
    if config.model_config.uses_mrope or scheduler.needs_kv_cache_zeroing:
        return "the model's KV state needs vLLM's own handling"
    if not config.cache_config.enable_prefix_caching:
        return "prefix caching is off"
    if not config.scheduler_config.enable_chunked_prefill:
        return "chunked prefill is off"
    if scheduler.connector is not None:
        return "a KV connector manages the cache"
    if not base.__module__.startswith("vllm."):
        return f"scheduler_cls is {base.__name__}"
    if seam := _internals.moved_seam():
        return f"this vLLM's scheduler output has changed ({seam})"
    return None
