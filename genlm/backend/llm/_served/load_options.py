"""Judges the options for loading a model that a client is given, though the server has loaded it.

genlm-control and llamppl pass on whatever they would load the model with.
"""

import hashlib
import json
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from .._calls.validation import check_int
from .._checkpoints.load_options import dtype_name

_GROUPS = "engine_opts", "hf_opts", "hub_opts", "mlx_opts"
_DTYPES = "dtype", "torch_dtype"
# Each limits a context to its value, less this many tokens.
_LENGTHS = {"max_context_length": 0, "n_ctx": 0, "max_model_len": 1}
# These say where a model's files are kept, where it runs or how fast, and change no answer.
_HARMLESS = {
    *("cache_size", "kv_cache_bytes", "max_input_bytes", "prefill_step_size"),
    *("prepack_weights", "join_timeout", "shared_memory", "token_exact_kv"),
    *("n_gpu_layers", "n_seq_max", "n_threads"),
    *("cache_dir", "download_dir", "hf_token", "local_files_only", "token", "trust_remote_code"),
    *("attn_implementation", "device_map", "low_cpu_mem_usage", "max_memory", "offload_folder"),
    *("async_scheduling", "block_size", "cpu_offload_gb", "enforce_eager", "disable_log_stats"),
    *("enable_chunked_prefill", "enable_prefix_caching", "enable_lora"),
    *("gpu_memory_utilization", "kv_cache_memory_bytes", "max_num_batched_tokens", "max_num_seqs"),
    *("max_cpu_loras", "max_lora_rank", "max_loras"),
    *("data_parallel_size", "pipeline_parallel_size", "tensor_parallel_size"),
    *("disable_custom_all_reduce", "distributed_executor_backend", "enable_expert_parallel"),
    *("compilation_config", "max_logprobs", "seed", "use_safetensors", "use_tqdm_on_load"),
}


def digests(options: Mapping[str, Any]) -> list[str]:
    """What a server tells its clients of its own options. A value may be a secret."""
    given = [(name, value) for _, name, value in _flat(options) if name not in _HARMLESS]
    if "revision" not in dict(given):
        given.append(("revision", "main"))
    return [_digest(name, value) for name, value in given]


def context_limit(options: Mapping[str, Any]) -> int | None:
    """The lowest limit on a context that these options set."""
    limits = [
        check_int(value, name, 1 + _LENGTHS[name]) - _LENGTHS[name]
        for _, name, value in _flat(options)
        if name in _LENGTHS and not (name == "max_model_len" and value in (-1, "auto"))
    ]
    return min(limits, default=None)


def check_options(options: Mapping[str, Any], served_dtype: str, served: Collection[str]) -> None:
    """Raise for an option that asks for another model than the server's. `served` is `digests`."""
    ignored = {name: None for name, value in options.items() if value == {}}
    for given_as, name, value in _flat(options):
        if name in _DTYPES:
            if (dtype := dtype_name(value)) not in ("auto", served_dtype):
                raise ValueError(f"the server runs its model in {served_dtype}, and not in {dtype}")
        elif name in _HARMLESS:
            ignored[given_as] = None
        elif name not in _LENGTHS and _digest(name, value) not in served:
            place = "" if name == given_as else f" in {given_as}"
            raise ValueError(
                f"the option {name!r}{place} may ask for another model than the server's, which "
                "was not started with that value; leave it out, or give it to `serve` in --opts"
            )
    for name in ignored:
        reason = "a served model has the options that its server was started with"
        warnings.warn(f"the option {name!r} is ignored: {reason}", stacklevel=3)


def _flat(options: Mapping[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """Each option that is set: its name or its group's, its own name, and its value."""
    for outer, given in options.items():
        inner = given if outer in _GROUPS and isinstance(given, Mapping) else {outer: given}
        for name, value in inner.items():
            if value is not None and value != {}:
                yield outer, name, value


def _digest(name: str, value: object) -> str:
    text = json.dumps([name, value], sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()
