"""Says where a model's processor and vision tower are, and loads those of a checkpoint."""

from __future__ import annotations

import contextlib
import copy
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from .._checkpoints.adapter_files import WEIGHT_FILES, read_tensors
from .._checkpoints.layer_names import is_for_other_media
from .._checkpoints.process_state import require_module
from .loading import EXTRA
from .stand_in import remove_language_model

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, ProcessorMixin

_GIVE_PROCESSOR = (
    "add one to the model's folder with the processor's save_pretrained, "
    "or for a model in memory use AsyncTransformer(model, tokenizer, processor=processor)"
)


@dataclass(frozen=True)
class ImageSource:
    """Where a model's processor and vision tower are. What is not given comes from `name`.

    Attributes:
        name: A folder or a hub name, or "" if the model has neither.
        hub_options: Those of `from_pretrained` that find files, such as `revision` and `token`.
        trust_remote_code: As for `from_pretrained`.
        dtype: For a tower that is loaded from `name`.
        device: Likewise.
        if_full: What the user can do if the tower's device runs out of memory.
        copy_model: For a model in memory, gives a new copy of its modules and configs over the same
            weights, in eval mode. It is called for each image, and the copy is changed. If that
            model is only the text part of its checkpoint, the tower comes from `name`.
        processor: One that the user gave.
        on_load: Gets a tower that has been loaded from `name`, and may refuse or cast it.
    """

    name: str
    hub_options: Mapping[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False
    dtype: torch.dtype = torch.float32
    device: torch.device | str = "cpu"
    if_full: str = "free some of its memory, or use smaller images"
    copy_model: Callable[[], nn.Module] | None = None
    processor: ProcessorMixin | None = None
    on_load: Callable[[PreTrainedModel], None] | None = None

    def live_model(self) -> PreTrainedModel | None:
        """A copy of the model in memory, without wrappers, if there is one and it takes images."""
        from transformers import PreTrainedModel

        modules = self.copy_model().modules() if self.copy_model else ()
        inner = next((each for each in modules if isinstance(each, PreTrainedModel)), None)
        if inner is None or inner.config.get_text_config() is inner.config:
            return None
        return inner if _takes_images(inner.config) else None

    def load_config(self) -> PreTrainedConfig:
        """The config of the whole model. Raises if it takes no images."""
        from transformers import AutoConfig

        if (live := self.live_model()) is not None:
            return live.config
        if not self.name or Path(self.name).is_file():
            raise ValueError("this model takes no images: it has no vision tower")
        config = AutoConfig.from_pretrained(self.name, **self._options)
        if not _takes_images(config):
            raise ValueError(
                f"this model takes no images: {config.model_type!r} is not among "
                "transformers' own image-text-to-text models"
            )
        return config

    def load_processor(self) -> ProcessorMixin:
        from transformers import AutoProcessor

        processor = self.processor
        if processor is None and self.name:
            for module in "PIL", "torchvision":
                require_module(module, EXTRA)
            try:
                processor = AutoProcessor.from_pretrained(self.name, **self._options)
            except (OSError, ValueError) as error:
                raise ValueError(
                    f"could not load the processor of {self.name!r}; {_GIVE_PROCESSOR}. {error}"
                ) from error
        if not hasattr(processor, "image_processor"):
            raise ValueError(f"this model has no processor for images; {_GIVE_PROCESSOR}")
        return processor

    def load_tower(self, config: PreTrainedConfig) -> PreTrainedModel:
        """The checkpoint's model without its language model, whose weights are never read."""
        from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

        config = copy.deepcopy(config)
        is_quantized = False
        for part in config, config.get_text_config():  # most leave the tower as it was
            is_quantized |= bool(vars(part).pop("quantization_config", None))
        model = _tower_class(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]).from_pretrained(
            self.name,
            config=config,
            dtype=self.dtype,
            device_map={"": self.device},
            ignore_mismatched_sizes=True,
            use_kernels=False,
            **self.hub_options,
        )
        parts = {re.sub(r"^model\.", "", name).split(".")[0] for name in model.state_dict()}

        def is_in_tower(key: str) -> bool:
            return is_for_other_media(key) or not parts.isdisjoint(key.split("."))

        scales = [key for key in model.unused_keys if not parts.isdisjoint(key.split("."))]
        if is_quantized and (wrong := model.absent_keys or scales):
            raise ValueError(
                f"the vision tower of {self.name!r} is quantised ({min(wrong)!r}), and can't be "
                "loaded on its own; use a checkpoint in which only the language model is"
            )
        if model.absent_keys:
            raise ValueError(
                f"{self.name!r} lacks {len(model.absent_keys)} weights of its vision tower, such "
                f"as {min(model.absent_keys)!r}; use a checkpoint that has them"
            )
        if adapted := next(filter(is_in_tower, self._adapter_keys()), None):
            raise ValueError(
                f"the adapter in {self.name!r} changes the vision tower ({adapted!r}); "
                "merge it with peft's merge_and_unload, and save that model"
            )
        if self.on_load is not None:
            self.on_load(model)
        return model

    @property
    def _options(self) -> dict[str, Any]:
        return {**self.hub_options, "trust_remote_code": bool(self.trust_remote_code)}

    def _adapter_keys(self) -> list[str]:
        """Those weights of an adapter beside the model that change something."""
        from transformers.utils import cached_file, find_adapter_config_file

        if find_adapter_config_file(self.name, **self.hub_options):
            for name in WEIGHT_FILES:
                with contextlib.suppress(OSError):
                    tensors = read_tensors(
                        Path(cached_file(self.name, name, **self.hub_options)).parent
                    )
                    return [k for k, v in tensors.items() if ".lora_A" not in k and v.any()]
        return []


def _takes_images(config: PreTrainedConfig) -> bool:
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    return type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def _tower_class(family: Any) -> Any:
    """A subclass that drops its language model before `from_pretrained` reads any weight."""

    class Tower(family):
        def __init__(self, config: PreTrainedConfig) -> None:
            super().__init__(config)
            remove_language_model(self)
            kept = self.state_dict().keys()
            for module in self.modules():
                if module is self or module is self.base_model:
                    tied = module.all_tied_weights_keys.items()
                    module.all_tied_weights_keys = {k: v for k, v in tied if k in kept}

        def _adjust_missing_and_unexpected_keys(self, report: Any) -> None:
            super()._adjust_missing_and_unexpected_keys(report)
            self.absent_keys = report.missing_and_mismatched()
            # transformers would log all of the language model's.
            self.unused_keys, report.unexpected_keys = report.unexpected_keys, set()

        def load_adapter(self, *args: object, **kwargs: object) -> None:
            """An adapter in the folder is the engine's to apply."""

    # By these, transformers finds how the family's weights are named in files.
    Tower.__name__, Tower.__module__ = family.__name__, family.__module__
    return Tower
