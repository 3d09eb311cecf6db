"""What more than one of vLLM's processes needs."""

import functools
from pathlib import Path

from vllm.config import ModelConfig
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform

from ..._checkpoints.folder_adapter import FolderAdapter
from .._messages import KEY


def on_cpu() -> bool:
    return bool(current_platform.is_cpu())


def folder_adapter(model: ModelConfig) -> FolderAdapter | None:
    """The adapter in a model's folder, if it has one."""
    if not Path(model.model, "adapter_config.json").is_file():
        return None
    configs = model.hf_config, model.hf_text_config
    is_tied = any(getattr(each, "tie_word_embeddings", False) for each in configs)
    is_tied = is_tied or model.word_embeddings_untied_by_checkpoint
    return FolderAdapter(Path(model.model), model.hf_text_config.model_type, is_tied)


@functools.lru_cache(maxsize=256)
def lora_request(adapter_id: int) -> LoRARequest | None:
    """How vLLM refers to an adapter, or None for id 0. Each worker puts in the path of its copy."""
    # vLLM keys cached KV by the name, so that is unique to the registration.
    return LoRARequest(f"genlm-{adapter_id}", adapter_id, KEY) if adapter_id else None
