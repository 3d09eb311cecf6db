"""Carries out one client's requests that change the server's model or its caches."""

import tempfile
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file

from ..base import AsyncLM
from .protocol import Request

_NAMES = {
    "adapter_config": "adapter_config.json",
    "adapter": "adapter_model.safetensors",
    "config": "config.json",
    "shard": "model-{:06}.safetensors",
}
_MAX_FILES = 1 << 16


class Updates:
    """Its methods block, so they run on a thread apart from the server's event loop."""

    def __init__(self, lm: AsyncLM) -> None:
        self._lm = lm
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def carry_out(self, request: Request) -> None:
        match request.action:
            case "clear_kv":
                self._lm.clear_kv_cache()
            case "clear_cache":
                self._lm.clear_cache()
            case "remove_lora":
                self._lm.remove_lora(request.name)
            case "upload":
                self._store(request)
            case _:
                self._apply_upload(request)

    def discard_upload(self) -> None:
        if self._folder is not None:
            self._folder.cleanup()
            self._folder = None

    def _store(self, request: Request) -> None:
        if not (request.number or request.offset):
            self.discard_upload()
            self._folder = tempfile.TemporaryDirectory(prefix="genlm-upload-")
        if self._folder is None or not 0 <= request.number < _MAX_FILES:
            raise ValueError("an upload is out of order")
        with Path(self._folder.name, _NAMES[request.kind].format(request.number)).open(
            "ab"
        ) as file:
            if file.tell() != request.offset:
                raise ValueError("an upload is out of order")
            file.write(request.data)

    def _apply_upload(self, request: Request) -> None:
        if self._folder is None:
            raise ValueError("nothing has been uploaded")
        folder = Path(self._folder.name)
        try:
            if request.action == "add_lora":
                self._lm.add_new_lora(folder, request.name)
            elif (config := folder / _NAMES["config"]).exists():
                if config.read_bytes() == b"{}":
                    config.unlink()
                self._lm.update_weights(folder)
            else:
                files = sorted(folder.glob("model-*"))
                self._lm.update_weights(pair for file in files for pair in load_file(file).items())
        except SafetensorError as error:
            raise ValueError(f"could not read the uploaded weights: {error}") from error
        finally:
            self.discard_upload()
