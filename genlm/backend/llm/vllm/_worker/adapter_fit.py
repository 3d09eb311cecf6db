"""Whether an adapter fits the model. vLLM skips weights it cannot place, and pads small ones."""

from collections.abc import Sequence
from typing import Any

# From one worker: why it could not load the adapter, and the layers that it has no place for.
Verdict = tuple[str | None, list[str]]


def inspect_adapter(lora_manager: Any, adapter_id: int) -> Verdict:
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


def objection(verdicts: Sequence[Verdict]) -> str | None:
    """A pipeline stage has only some layers, so a layer is lost only if no worker has it."""
    for error, _ in verdicts:
        if error:
            return error
    lost = set.intersection(*(set(names) for _, names in verdicts))
    return f"the engine has no adaptable layer {min(lost)!r}" if lost else None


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
