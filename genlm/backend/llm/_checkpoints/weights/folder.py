"""Reads a checkpoint folder, and checks that its config describes the loaded model."""

from __future__ import annotations

import copy
import inspect
import os
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import positions
from ..locating import read_json
from .pairs import Tensors

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

Settings = Mapping[str, Any]

_INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
_ADAPTER_CONFIG = "adapter_config.json"
# Settings that do not enter a forward pass in eval mode. Ties are judged by the tensors' values.
_HARMLESS = re.compile(
    r"drop(out)?($|_)|token_ids?$|initializer|(^|_)init(_|$)|_loss|jitter|cache|^tie_|^summary_"
    r"|^output_(router|attentions|hidden)|pretraining_tp|checkpointing|logits_to_keep|_kernels$"
    r"|dtype$|^_|_version$|^architectures$"
)


class Folder:
    """A checkpoint on disk. Its tensors map its files, so they take no memory of their own."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.name = f"the checkpoint {str(self.path)!r}"
        if not self.path.is_dir():
            problem = "is not a folder" if self.path.exists() else "does not exist"
            raise ValueError(f"the checkpoint folder {str(self.path)!r} {problem}")
        if (self.path / _ADAPTER_CONFIG).is_file():
            raise ValueError(f"{str(self.path)!r} holds an adapter; give it to add_new_lora")
        self.config = self._read_config()
        if self.config.get("quantization_config") or self.config.get("quantization"):
            raise ValueError(f"{self.name} is quantised; load it as a new model")
        self._files = self._find_files()
        self._stamps = self._stamp_files()
        self.tensors: Tensors = {}
        for file in self._files:
            self.tensors |= _map_tensors(file)

    def check_unchanged(self) -> None:
        """Raise if a file has been written to since it was mapped."""
        for file, stamp in self._stamp_files().items():
            inode, *_ = before = self._stamps.get(file, stamp)
            if stamp[0] == inode and stamp != before:  # a file that was replaced is still mapped
                raise ValueError(f"{str(file)!r} was written to while it was being read")

    def check_config(self, served: PreTrainedConfig, as_saved: Settings) -> None:
        """Raise if the folder's config computes otherwise than `served`, a transformers config.

        A setting may also be as in `as_saved`, the config that the model was loaded from, since
        the user or the engine may have overridden it then.
        """
        from huggingface_hub.errors import StrictDataclassError
        from transformers import PreTrainedConfig

        if not self.config:
            return
        text = served.get_text_config()
        kinds = {served.model_type, text.model_type, *_model_types(as_saved)}
        if (found := _model_types(self.config)) and not found & kinds:
            self.check_settings({"model_type": min(found)}, {"model_type": served.model_type}, {})
        # Only what the config's class declares: trainers add notes of their own.
        keys = {"rope_parameters", "per_layer_config", *_arguments(type(text))}
        keys -= {"model_type", *_arguments(PreTrainedConfig)} - {"per_layer_config"}

        def settings(config: PreTrainedConfig) -> Settings:
            values = config.to_dict()
            return {key: values.get(key) for key in keys}

        def parse(saved: Settings) -> Settings:
            try:
                return settings(type(text)(**copy.deepcopy(saved.get("text_config") or saved)))
            except (StrictDataclassError, ValueError, TypeError, KeyError) as error:
                raise ValueError(f"{self.name} has a config that does not fit: {error}") from error

        self.check_settings(parse(self.config), settings(text), parse(as_saved) if as_saved else {})

    def check_settings(self, new: Settings, served: Settings, as_saved: Settings) -> None:
        """Raise if a setting that affects rows is neither as `served` nor `as_saved`."""
        ropes = [new.get("rope_parameters"), new.get("rope_scaling")]
        kinds = (positions.scalings({"rope_scaling": r}) for r in ropes if isinstance(r, dict))
        is_scaled = any(each - {"linear", "llama3"} for each in kinds)  # by the longest context
        for key, value in sorted(new.items()):
            if _HARMLESS.search(key) or (key == "max_position_embeddings" and not is_scaled):
                continue
            allowed = [_plain(each[key]) for each in (served, as_saved) if key in each]
            if allowed and _plain(value) not in allowed:
                raise ValueError(
                    f"{self.name} has {key}={value!r}, but the model has {served.get(key)!r}. "
                    "Only weights can be updated; load the checkpoint as a new model"
                )

    def _find_files(self) -> list[Path]:
        """The files that transformers would load. Others may hold a value head or an optimiser."""
        for index in _INDEXES:
            single = self.path / index.removesuffix(".index.json")
            if single.is_file():
                return [single]
            if (self.path / index).is_file():
                names = set(read_json(self.path / index).get("weight_map", {}).values())
                return [self.path / name for name in sorted(names)]
        if files := sorted(self.path.glob("model*.safetensors")):
            return files
        raise ValueError(f"{self.name} has no model.safetensors; write it with save_pretrained")

    def _stamp_files(self) -> dict[Path, tuple[int, int, int]]:
        stats = {file: file.stat() for file in self._files if file.exists()}
        return {file: (s.st_ino, s.st_size, s.st_mtime_ns) for file, s in stats.items()}

    def _read_config(self) -> dict[str, Any]:
        from transformers import PreTrainedConfig

        if not (self.path / "config.json").is_file():
            return {}
        try:
            return dict(PreTrainedConfig.get_config_dict(self.path)[0])
        except (OSError, TypeError) as error:
            raise ValueError(f"could not read the config of {self.name}: {error}") from error


def _map_tensors(file: Path) -> Tensors:
    from safetensors import SafetensorError
    from transformers.modeling_utils import load_state_dict

    try:
        return dict(load_state_dict(str(file)))
    except (OSError, SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise ValueError(f"could not read {str(file)!r}: {error}") from error


def _model_types(config: Settings) -> set[str]:
    return {
        each["model_type"]
        for each in (config, config.get("text_config") or {})
        if "model_type" in each
    }


def _arguments(config_class: type) -> set[str]:
    return set(inspect.signature(config_class).parameters)


def _plain(value: object) -> object:
    """The value in a form that compares equal however it was stored."""
    if hasattr(value, "to_dict"):
        value = value.to_dict()
    if isinstance(value, dict):
        return {k: _plain(v) for k, v in value.items() if not _HARMLESS.search(str(k))}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value
