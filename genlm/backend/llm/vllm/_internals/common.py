"""What more than one of vLLM's processes needs."""

import functools

from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform

from .._messages import KEY


def on_cpu() -> bool:
    return bool(current_platform.is_cpu())


@functools.lru_cache(maxsize=256)
def lora_request(adapter_id: int) -> LoRARequest | None:
    """How vLLM refers to an adapter, or None for id 0. Each worker puts in the path of its copy."""
    # vLLM keys cached KV by the name, so that is unique to the registration.
    return LoRARequest(f"genlm-{adapter_id}", adapter_id, KEY) if adapter_id else None
