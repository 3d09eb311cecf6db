"""Tells whether `update_weights` has changed a vision tower that is read from the checkpoint."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch

from .._checkpoints.weights.names import unwrapped

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_TEXT_PARTS = {"language_model", "text_model", "lm_head"}


class SavedTower:
    """Compares weights by their checksums in `dtype`, the one that the tower is loaded in."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._saved: dict[str, int] = {}  # once it has been loaded
        self._updated: dict[str, int] = {}

    def checksums(self, weights: Iterable[tuple[str, torch.Tensor]]) -> dict[str, int]:
        """Of those weights that are not the language model's."""
        return {
            unwrapped(name).removeprefix("model."): _checksum(weight.detach().to("cpu", self.dtype))
            for name, weight in weights
            if _TEXT_PARTS.isdisjoint(name.split("."))
        }

    def take_update(self, checksums: dict[str, int]) -> bool:
        """Note the model's new weights. Returns whether the images encoded so far are stale."""
        self._updated = self._updated | checksums
        return self._changed() is not None

    def check_loaded(self, tower: PreTrainedModel) -> None:
        self._saved = self.checksums(tower.state_dict().items())
        if name := self._changed():
            raise ValueError(
                f"update_weights has changed the vision tower ({name!r}), but this backend reads "
                "the checkpoint's; for images, save the model and load it again, or give "
                "AsyncTransformer the whole model, from AutoModelForImageTextToText"
            )

    def _changed(self) -> str | None:
        return next((n for n, new in self._updated.items() if self._saved.get(n, new) != new), None)


def _checksum(weight: torch.Tensor) -> int:
    return zlib.crc32(weight.contiguous().view(-1).view(torch.uint8).numpy().data)
