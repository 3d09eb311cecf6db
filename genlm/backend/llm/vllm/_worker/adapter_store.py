"""A worker's own copies of adapters, which vLLM reads again whenever it has dropped one."""

import os
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file


class AdapterStore:
    """Keeps them in `scratch`, which the caller removes. On another host it uses its own."""

    def __init__(self, scratch: str) -> None:
        parent = scratch if os.path.isdir(scratch) else None
        self._folder = tempfile.TemporaryDirectory(prefix="genlm-adapters-", dir=parent)

    def path_of(self, adapter_id: int) -> str:
        return os.path.join(self._folder.name, str(adapter_id))

    def add(self, adapter_id: int, config: str, matrices: dict[str, torch.Tensor]) -> None:
        path = Path(self.path_of(adapter_id))
        path.mkdir()
        (path / "adapter_config.json").write_text(config, encoding="utf-8")
        save_file(matrices, path / "adapter_model.safetensors")

    def remove(self, adapter_id: int) -> None:
        shutil.rmtree(self.path_of(adapter_id), ignore_errors=True)
