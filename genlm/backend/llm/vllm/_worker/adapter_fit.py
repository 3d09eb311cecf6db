"""Whether an adapter fits the model. vLLM skips weights it cannot place, and pads small ones."""

import os
from typing import Any

from ..._seam.adapter_config import Verdict
from .. import _internals


def add_adapter(model_runner: Any, adapter_id: int, path: str) -> Verdict:
    """Load an adapter. Errors are returned: raising would leave the other ranks' replies unread."""
    if not os.path.isdir(path):
        return f"a worker cannot see {path}; set TMPDIR to a folder that all hosts share", []
    try:
        model_runner.add_lora(_internals.lora_request(adapter_id, path))
        return _inspect(model_runner.lora_manager, adapter_id)
    except Exception as error:  # noqa: BLE001 - vLLM's loaders raise all kinds
        return f"{type(error).__name__}: {error}", []


def _inspect(lora_manager: Any, adapter_id: int) -> Verdict:
    """Runs in a worker that has just loaded the adapter."""
    manager = lora_manager._adapter_manager
    loras = manager.get_adapter(adapter_id).loras
    for name in loras.keys() & manager.modules.keys():
        if not _fits(loras[name], getattr(manager.modules[name], "base_layer", None)):
            return f"its matrices for {name!r} have the wrong shape", []
    # The several matrices of a mixture's experts are kept under the mixture's name.
    placed = manager.modules.keys()
    return None, [
        n for n in loras if n not in placed and n.removesuffix(".base_layer") not in placed
    ]


def _fits(lora: Any, layer: Any) -> bool:
    if not hasattr(layer, "output_partition_sizes"):  # not a linear layer
        return True
    downs, ups = (m if isinstance(m, list) else [m] for m in (lora.lora_a, lora.lora_b))
    if any(down is not None and down.shape[-1] != layer.input_size for down in downs):
        return False
    outputs = getattr(layer, "output_sizes", None) if len(ups) > 1 else [layer.output_size]
    if layer.tp_size > 1 or len(outputs or ()) != len(ups):  # ranks may repeat key-value heads
        return True
    return all(up is None or len(up) == size for up, size in zip(ups, outputs or (), strict=True))
