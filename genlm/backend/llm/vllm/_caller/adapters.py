"""Prepares a LoRA adapter for the workers, and judges what they say of it."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..._seam.adapter_config import AdapterError, Verdict, check_peft_config, read_config


def copy_adapter(path: Path, copy: Path, vllm_config: Any) -> None:
    """Check an adapter and copy it, since vLLM reads it again whenever it has dropped it."""
    if vllm_config.lora_config is None:
        raise ValueError(
            "this engine was started without LoRA; "
            "load the model with engine_opts={'enable_lora': True}"
        )
    check_peft_config(read_config(path), applied=("target_parameters",))
    copy.mkdir()
    for file in path.glob("adapter_*"):
        shutil.copyfile(file, copy / file.name)


def check_verdicts(verdicts: Sequence[Verdict]) -> None:
    """Raise `ValueError` if the workers cannot apply the adapter exactly."""
    for error, _ in verdicts:
        if error:
            raise AdapterError(error)
    # A pipeline stage has only some layers, so a layer is lost only if no worker has it.
    if lost := set.intersection(*(set(names) for _, names in verdicts)):
        raise AdapterError(f"the engine has no adaptable layer {min(lost)!r}")
