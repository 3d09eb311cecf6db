"""Refuses the adapters whose settings a backend would silently ignore."""

from collections.abc import Collection

# Settings that every backend applies, or that the saved tensors already reflect.
_UNDERSTOOD = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode", "revision"),
    *("base_model_name_or_path", "target_modules", "exclude_modules", "layers_to_transform"),
    *("layers_pattern", "r", "lora_alpha", "use_rslora", "lora_dropout", "fan_in_fan_out", "bias"),
    *("init_lora_weights", "eva_config", "megatron_core", "qalora_group_size", "runtime_config"),
    *("rank_pattern", "alpha_pattern", "modules_to_save", "ensure_weight_tying"),
    *("loftq_config", "corda_config", "lora_ga_config", "astra_config"),  # for an init of that name
}
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica")


# From one worker: why it could not load the adapter, the layers that it has no place for, and the
# system's number for the error if that lay with the worker's disk.
Verdict = tuple[str | None, list[str], int | None]


class AdapterError(ValueError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"this adapter can't be applied exactly: {reason}. If it was made for this model, "
            "merge it into the weights and load the merged model"
        )


def check_peft_config(config: dict[str, object], applied: Collection[str] = ()) -> None:
    """Any setting but the common ones and those `applied` by the backend must be off."""
    if config.get("peft_type") != "LORA":
        raise AdapterError(f"its peft_type is {config.get('peft_type')!r}, not 'LORA'")
    for key, value in config.items():
        if value and key not in _UNDERSTOOD and key not in applied:
            raise AdapterError(f"it sets {key}={value!r}")
    init = config.get("init_lora_weights") or False
    if (init.lower() if isinstance(init, str) else init) not in _INITS_THAT_KEEP_THE_BASE:
        raise AdapterError(f"init_lora_weights={init!r} changes the base model's weights")
