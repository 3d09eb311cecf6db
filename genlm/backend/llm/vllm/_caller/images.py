"""Encodes a vLLM model's images with its checkpoint's tower, unless an update has changed that."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from ..._images.encoder import ImageEncoder, PromptImage
from ..._images.source import ImageSource
from ..._inputs import Input
from ..._reduce.transfer import ACCELERATORS

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel
    from vllm.config import VllmConfig

_TEXT_PARTS = {"language_model", "text_model", "lm_head"}


class Tower:
    """Knows whether the model's vision tower is still the checkpoint's, by checksums of weights."""

    def __init__(self, config: VllmConfig, is_local: bool) -> None:
        self._model, device = config.model_config, config.device_config.device
        self._device = device if is_local and device.type in ACCELERATORS else torch.device("cpu")
        self._saved: dict[str, int] = {}  # once it has been loaded
        self._updated: dict[str, int] = {}

    def encoder(self) -> ImageEncoder:
        model = self._model
        source = _CheckedSource(
            model.model,
            {"revision": model.revision, "token": model.hf_token},
            model.trust_remote_code,
            model.dtype,
            self._device,
            "lower gpu_memory_utilization in engine_opts, or use smaller images",
            on_load=self._check_loaded,
        )
        return ImageEncoder(source) if self._device.type == "cpu" else _ThriftyEncoder(source)

    def take_update(self, checksums: dict[str, int]) -> bool:
        """Note the model's new weights. Returns whether the images encoded so far are stale."""
        self._updated = self._updated | checksums
        return self._changed() is not None

    def _check_loaded(self, tower: PreTrainedModel) -> None:
        self._saved = self.checksums(tower.state_dict().items())
        if name := self._changed():
            raise ValueError(
                f"update_weights has changed the vision tower ({name!r}), which on vLLM stays the "
                "checkpoint's; for images, save the model and load it again, or use backend='hf'"
            )

    def _changed(self) -> str | None:
        return next((n for n, new in self._updated.items() if self._saved.get(n, new) != new), None)

    def checksums(self, weights: Iterable[tuple[str, torch.Tensor]]) -> dict[str, int]:
        """Of those weights that are not the language model's."""
        has_tower = self._model.hf_text_config is not self._model.hf_config
        return {
            name: _checksum(weight.detach().to("cpu", self._model.dtype))
            for name, weight in weights
            if has_tower and _TEXT_PARTS.isdisjoint(name.split("."))
        }


def _checksum(weight: torch.Tensor) -> int:
    return zlib.crc32(weight.contiguous().view(-1).view(torch.uint8).numpy().data)


@dataclass(frozen=True, kw_only=True)
class _CheckedSource(ImageSource):
    on_load: Callable[[PreTrainedModel], None]

    def load_tower(self, config: PreTrainedConfig) -> PreTrainedModel:
        self.on_load(tower := super().load_tower(config))
        return tower


class _ThriftyEncoder(ImageEncoder):
    """Gives an accelerator's memory back after each image, since the engine's steps need it."""

    def encode(self, image: PromptImage) -> list[Input]:
        try:
            return super().encode(image)
        finally:
            torch.accelerator.empty_cache()
