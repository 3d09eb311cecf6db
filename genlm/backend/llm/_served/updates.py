"""Carries out one client's requests that change the server's model or its caches."""

import asyncio
import tempfile
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file

from .._calls.adapters import AdapterRegistry
from .._checkpoints.adapter_sources import read_adapter
from .._checkpoints.weights.pairs import WeightSource
from ..base import AsyncLM
from .disk import writing_temporary
from .gate import UpdateGate
from .protocol import Request

_NAMES = {
    "adapter_config": "adapter_config.json",
    "adapter": "adapter_model.safetensors",
    "config": "config.json",
    "shard": "model-{:06}.safetensors",
}
_MAX_FILES = 1 << 16


class Updates:
    """Whatever blocks runs on a thread apart from the server's event loop."""

    def __init__(self, lm: AsyncLM, adapters: AdapterRegistry, gate: UpdateGate) -> None:
        self._lm, self._adapters, self._gate = lm, adapters, gate
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    async def carry_out(self, request: Request) -> None:
        """Do not cancel this: its thread would go on writing weights, with the gate open."""
        try:
            match request.action:
                case "clear_kv":
                    await asyncio.to_thread(self._lm.clear_kv_cache)
                case "clear_cache":
                    await asyncio.to_thread(self._lm.clear_cache)
                case "remove_lora":
                    self._adapters.remove(request.name)
                case "upload":
                    await asyncio.to_thread(self._store, request)
                case _:
                    await self._use_upload(request)
        except SafetensorError as error:
            raise ValueError(f"could not read the uploaded weights: {error}") from error

    def discard_upload(self) -> None:
        if self._folder is not None:
            self._folder.cleanup()
            self._folder = None

    def _store(self, request: Request) -> None:
        try:
            with writing_temporary("the upload", "the server's"):
                self._append(request)
        except (OSError, ValueError):
            self.discard_upload()
            raise

    def _append(self, request: Request) -> None:
        if not (request.number or request.offset):
            self.discard_upload()
            self._folder = tempfile.TemporaryDirectory(prefix="genlm-upload-")
        if self._folder is None or not 0 <= request.number < _MAX_FILES:
            raise ValueError("an upload is out of order")
        path = Path(self._folder.name, _NAMES[request.kind].format(request.number))
        with path.open("ab") as file:
            if file.tell() != request.offset:
                raise ValueError("an upload is out of order")
            file.write(request.data)

    async def _use_upload(self, request: Request) -> None:
        try:
            if request.action == "add_lora":
                await asyncio.to_thread(self._add_adapter, request.name)
            elif request.action == "update_weights":
                await self._update_weights()
        finally:
            await asyncio.to_thread(self.discard_upload)

    def _add_adapter(self, name: str) -> None:
        self._adapters.add(read_adapter(self._uploaded()), name)

    async def _update_weights(self) -> None:
        """As `AsyncLM.update_weights`. Other clients go on while the weights are checked."""
        lm = self._lm
        write = await asyncio.to_thread(lambda: lm._prepare_update(self._weights()))
        async with self._gate.closed():
            await asyncio.to_thread(lm._front.committer.commit, write, lm.clear_cache)

    def _weights(self) -> WeightSource:
        folder = self._uploaded()
        if not (config := folder / _NAMES["config"]).exists():
            files = sorted(folder.glob("model-*"))
            return (pair for file in files for pair in load_file(file).items())
        if config.read_bytes() == b"{}":
            config.unlink()
        return folder

    def _uploaded(self) -> Path:
        if self._folder is None:
            raise ValueError("nothing has been uploaded")
        return Path(self._folder.name)
