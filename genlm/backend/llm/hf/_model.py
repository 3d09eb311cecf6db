"""The public class of the transformers backend."""

from collections.abc import Mapping
from typing import Any, Self

import torch

from .._front.process_state import preserved_state
from .._local.engine import ThreadEngine
from .._local.runner import EmbeddedRunner, Settings, parse_settings
from ..base import AsyncLM

_SHARED_WITH_TOKENIZER = (
    "revision",
    "token",
    "trust_remote_code",
    "cache_dir",
    "local_files_only",
    "subfolder",
    "gguf_file",
)


class AsyncTransformer(AsyncLM):
    """A transformers causal language model, with automatic batching and KV reuse.

    The model object is not changed and stays usable. Its weights are shared, so call
    `clear_cache()` after changing them.

    Args:
        hf_model: A causal language model, already on its device.
        hf_tokenizer: Its tokenizer.
        batch_size: Ignored, with a warning.
        timeout: Ignored, with a warning.
        prepack_weights: On an x86 CPU, keep a second copy of a float32 model's linear layers in a
            faster layout, if that takes at most 2 GiB.
        **options: `kv_cache_bytes` bounds the KV state that is kept, and `prefill_step_size` the
            tokens in one forward pass. `cache_size` and `device`, which is where rows are
            returned, are as for every backend.

    Attributes:
        model: The transformers model, until `cleanup()`.
        device: The device that the model is on.
    """

    def __init__(
        self,
        hf_model: Any,
        hf_tokenizer: Any,
        batch_size: int | None = None,
        timeout: float | None = None,
        *,
        prepack_weights: bool = True,
        **options: Any,
    ) -> None:
        retired = {"batch_size": batch_size, "timeout": timeout}
        options |= {name: value for name, value in retired.items() if value is not None}
        settings: Settings = options.pop("_settings", None) or parse_settings(**options)
        self.model = hf_model
        self.device: torch.device = hf_model.device
        self.batch_size = 20 if batch_size is None else batch_size
        self.timeout = 0.02 if timeout is None else timeout
        with preserved_state():
            from ._network import TorchNetwork

            super().__init__(
                hf_tokenizer,
                lambda width: ThreadEngine(
                    lambda: EmbeddedRunner(TorchNetwork(hf_model, prepack_weights), settings), width
                ),
                settings.common,
            )

    @classmethod
    def from_name(
        cls,
        model_id: str,
        bitsandbytes_opts: Mapping[str, Any] | None = None,
        hf_opts: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Self:
        """Load a model from the Hugging Face hub or a folder.

        Args:
            model_id: The model's name or path.
            bitsandbytes_opts: Arguments for `BitsAndBytesConfig`, to quantise the model.
            hf_opts: Arguments for `AutoModelForCausalLM.from_pretrained`. `device_map` and `dtype`
                (or `torch_dtype`) default to `"auto"`. Those that say where the files are, such as
                `revision`, `token` and `trust_remote_code`, go to the tokenizer too.
            **options: As for the constructor.
        """
        prepack_weights = options.pop("prepack_weights", True)
        settings = parse_settings(**options)
        given = dict(hf_opts or {})
        dtypes = {_dtype(d) for key in ("dtype", "torch_dtype") if (d := given.pop(key, None))}
        if len(dtypes) > 1:
            raise ValueError("hf_opts has both dtype and torch_dtype, and they differ; give one")
        given = {"device_map": "auto", "dtype": dtypes.pop() if dtypes else "auto"} | given
        with preserved_state():
            from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

            if bitsandbytes_opts:
                if given.get("quantization_config") is not None:
                    raise ValueError("give bitsandbytes_opts or a quantization_config, not both")
                given["quantization_config"] = BitsAndBytesConfig(**bitsandbytes_opts)
            shared = {key: given[key] for key in _SHARED_WITH_TOKENIZER if key in given}
            tokenizer = AutoTokenizer.from_pretrained(model_id, **shared)
            model = AutoModelForCausalLM.from_pretrained(model_id, **given)
        retired = {name: options[name] for name in ("batch_size", "timeout") if name in options}
        return cls(model, tokenizer, **retired, prepack_weights=prepack_weights, _settings=settings)

    def cleanup(self) -> None:
        """Stop the engine and let go of the model. Later calls raise `ModelClosedError`."""
        super().cleanup()
        self.model = None


def _dtype(given: Any) -> torch.dtype | str:
    if given == "auto":
        return "auto"
    dtype = getattr(torch, given.removeprefix("torch."), None) if isinstance(given, str) else given
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"unknown dtype {given!r}; use 'auto', 'float32', 'bfloat16' or the like")
    return dtype
