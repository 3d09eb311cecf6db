"""Makes sure that a vision tower which is read late from a checkpoint is still the model's own."""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from .._checkpoints.weights.names import unwrapped

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_TEXT_PARTS = {"language_model", "text_model", "lm_head"}


class SavedTower:
    """Remembers a checkpoint as it was when the model was loaded, and the updates since.

    Weights are compared by their checksums in `dtype`, the one that the tower is loaded in.

    Attributes:
        hub_options: Those given, with the commit that the revision stood for at that time.
    """

    def __init__(self, name: str, hub_options: Mapping[str, Any], dtype: torch.dtype) -> None:
        self.name, self.dtype, self.hub_options = name, dtype, _pinned(name, hub_options)
        self._files = self._weight_files()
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
        if self._weight_files() != self._files and not self._saved.keys() <= self._updated.keys():
            raise ValueError(
                f"the weights in {self.name!r} have been written to since the model was loaded, so "
                "their vision tower may be another model's; for images, load the model again"
            )
        if name := self._changed():
            raise ValueError(
                f"update_weights has changed the vision tower ({name!r}), but this backend reads "
                "the checkpoint's; for images, save the model and load it again, or give "
                "AsyncTransformer the whole model, from AutoModelForImageTextToText"
            )

    def _weight_files(self) -> set[tuple[str, int, int]]:
        """The name, size and time of each file of weights, if the checkpoint is a folder."""
        folder, files = Path(self.name, self.hub_options.get("subfolder") or ""), set()
        with contextlib.suppress(OSError):
            for file in folder.iterdir() if self.name else ():
                if file.name.startswith(("model", "pytorch_model")):
                    files.add((file.name, file.stat().st_size, file.stat().st_mtime_ns))
        return files

    def _changed(self) -> str | None:
        return next((n for n, new in self._updated.items() if self._saved.get(n, new) != new), None)


def _pinned(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    from huggingface_hub import try_to_load_from_cache

    file, found = Path(options.get("subfolder") or "", "config.json"), None
    if not os.path.exists(name):
        with contextlib.suppress(ValueError):  # it is not a hub name
            where = options.get("cache_dir"), options.get("revision")
            found = try_to_load_from_cache(name, file.as_posix(), *where)
    if not isinstance(found, str):
        return dict(options)
    return {**options, "revision": Path(found).parents[len(file.parts) - 1].name}


def _checksum(weight: torch.Tensor) -> int:
    return zlib.crc32(weight.contiguous().view(-1).view(torch.uint8).numpy().data)
