"""Loads LoRA adapters in a worker, and checks that they fit the model.

vLLM alone would skip the weights that it cannot place, and pad those that are too small.
"""

import errno
import os
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors.torch import save

from ..._checkpoints.adapter_config import Verdict
from ..._checkpoints.adapter_files import sort_weights, why_parameter_differs
from ..._checkpoints.layer_names import LayerNames
from .._internals.adapters import LoraManager, vocabulary_shard
from .._messages import SCRATCH

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker


class WorkerAdapters:
    """Keeps a copy of each adapter on disk, which vLLM reads again whenever it has dropped one.

    The copies go in the host's scratch folder, which the caller or `join` removes. A worker that
    Ray has started has none, and uses its temporary directory.
    """

    def __init__(self, worker: "Worker") -> None:
        scratch = os.environ.get(SCRATCH, "")
        parent = scratch if os.path.isdir(scratch) else None
        self._folder = tempfile.TemporaryDirectory(prefix="genlm-adapters-", dir=parent)
        self.manager = LoraManager(worker, self._path_of)

    def add(self, adapter_id: int, config: str, tensors: dict[str, torch.Tensor]) -> Verdict:
        """Load an adapter. Errors are returned: raising would leave other ranks' replies unread."""
        try:
            matrices, parameters = sort_weights(tensors)
            try:
                self._store(adapter_id, config, matrices)
            except OSError as error:
                return (
                    f"a vLLM worker could not store the adapter in {self._folder.name!r} "
                    f"({error.strerror}); make room on that disk, or set TMPDIR to another folder",
                    [],
                    error.errno or errno.EIO,
                )
            self.manager.add(adapter_id)
            if name := self.manager.misshapen_layer(adapter_id):
                return f"its matrices for {name!r} have the wrong shape", [], None
            reason, absent = self._compare_parameters(parameters)
            return reason, self.manager.unplaced_layers(adapter_id) + absent, None
        except Exception as error:  # noqa: BLE001 - vLLM's loaders raise all kinds
            return f"{type(error).__name__}: {error}", [], None

    def remove(self, adapter_id: int) -> None:
        self.manager.remove(adapter_id)
        shutil.rmtree(self._path_of(adapter_id), ignore_errors=True)

    def _store(self, adapter_id: int, config: str, matrices: dict[str, torch.Tensor]) -> None:
        path = Path(self._path_of(adapter_id))
        path.mkdir()
        (path / "adapter_config.json").write_text(config, encoding="utf-8")
        # `save_file` would hide a full disk in an error of its own.
        (path / "adapter_model.safetensors").write_bytes(save(matrices))

    def _path_of(self, adapter_id: int) -> str:
        return os.path.join(self._folder.name, str(adapter_id))

    def _compare_parameters(
        self, parameters: dict[str, torch.Tensor]
    ) -> tuple[str | None, list[str]]:
        """Check that the embedding and output layers that peft saved whole are the model's own.

        Returns why not, and the names of those that this worker lacks.
        """
        if not parameters:
            return None, []
        modules = self.manager.model.named_modules(remove_duplicate=False)
        names = LayerNames(name for name, _ in modules)
        absent = []
        for name, saved in parameters.items():
            layer_name, _, attribute = name.rpartition(".")
            layer = self.manager.base_layer(own) if (own := names.find(layer_name)) else None
            if getattr(layer, attribute, None) is None:  # another pipeline stage may have it
                absent.append(name)
                continue
            weight = None
            if (ids := vocabulary_shard(layer, len(saved))) is not None:
                saved, weight = saved[ids.start : ids.stop], getattr(layer, attribute)[: len(ids)]
            if reason := why_parameter_differs(name, saved, weight):
                return reason, []
        return None, absent
