"""Encodes a vLLM model's images with its checkpoint's tower, unless an update has changed that."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch

from ..._images.encoder import ImageEncoder, PromptImage
from ..._images.saved_tower import SavedTower
from ..._images.source import ImageSource
from ..._inputs import Input
from ..._reduce.transfer import ACCELERATORS

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class Tower(SavedTower):
    def __init__(self, config: VllmConfig, is_local: bool) -> None:
        self._model, device = config.model_config, config.device_config.device
        self._device = device if is_local and device.type in ACCELERATORS else torch.device("cpu")
        options = {"revision": self._model.revision, "token": self._model.hf_token}
        super().__init__(self._model.model, options, self._model.dtype)

    def encoder(self) -> ImageEncoder:
        model = self._model
        source = ImageSource(
            self.name,
            self.hub_options,
            model.trust_remote_code,
            model.dtype,
            self._device,
            "lower gpu_memory_utilization in engine_opts, or use smaller images",
            on_load=self.check_loaded,
        )
        return ImageEncoder(source) if self._device.type == "cpu" else _ThriftyEncoder(source)

    def checksums(self, weights: Iterable[tuple[str, torch.Tensor]]) -> dict[str, int]:
        has_tower = self._model.hf_text_config is not self._model.hf_config
        return super().checksums(weights) if has_tower else {}


class _ThriftyEncoder(ImageEncoder):
    """Gives an accelerator's memory back after each image, since the engine's steps need it."""

    def encode(self, image: PromptImage) -> list[Input]:
        try:
            return super().encode(image)
        finally:
            torch.accelerator.empty_cache()
