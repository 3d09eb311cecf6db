"""Prepares new weights as a whole checkpoint folder, from which vLLM's workers reload."""

import contextlib
import copy
import functools
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from ..._front.weights import Weights, load_checkpoint, match_weights, own_weights
from .engine import VllmEngine


class WeightUpdater:
    """vLLM reloads fused layers whole, so the last checkpoint completes a partial update."""

    def __init__(self, engine: VllmEngine) -> None:
        self._engine = engine
        self._config = engine.launch.llm.vllm_config.model_config
        self._use(self._config.model)
        self._revision = self._config.revision

    @contextlib.contextmanager
    def prepare(self, source: Path | Weights) -> Iterator[Callable[[], None]]:
        """Check the weights, and give the function that loads them."""
        if getattr(self._config.hf_config, "quantization_config", None):
            raise ValueError("a quantised checkpoint's weights can't be updated; load it again")
        try:
            if isinstance(source, Path):
                self._load(source, device_map="meta")
            else:
                source = self._save(source)
            yield functools.partial(self._reload, source)
        finally:
            for folder in self._engine.launch.scratch.glob("weights-*"):
                if str(folder) != self._checkpoint:
                    shutil.rmtree(folder, ignore_errors=True)

    def _reload(self, folder: Path) -> None:
        if not all(self._engine.on_workers("genlm_can_see", str(folder))):
            raise ValueError(f"a worker cannot see {folder}; use a folder that all hosts share")
        self._engine.on_workers("genlm_reload_weights", str(folder))
        self._use(str(folder))
        self._revision = None

    def _use(self, checkpoint: str) -> None:
        self._checkpoint, self._files = checkpoint, _stamps(checkpoint)

    def _save(self, given: Weights) -> Path:
        with torch.device("meta"):
            model = self._from_config()
        own = own_weights(model)
        weights = match_weights(own, given)
        if len(weights) < len({id(weight) for weight in own.values()}):
            if _stamps(self._checkpoint) != self._files:
                raise ValueError(
                    f"only some weights were given, and the checkpoint {self._checkpoint!r} that "
                    "had the others has changed since it was loaded; give all of them"
                )
            last = self._load(
                self._checkpoint, revision=self._revision, token=self._config.hf_token
            )
            weights = match_weights(own, own_weights(last)) | weights
        folder = Path(tempfile.mkdtemp(prefix="weights-", dir=self._engine.launch.scratch))
        # Copies, since tensors that share memory can't be saved.
        state = {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}
        model.save_pretrained(folder, state_dict=state)
        return folder

    def _from_config(self) -> Any:
        model_class, config = self._model_class(), copy.deepcopy(self._config.hf_config)
        if hasattr(model_class, "from_config"):
            return model_class.from_config(config, trust_remote_code=self._config.trust_remote_code)
        return model_class(config)

    def _load(self, checkpoint: str | Path, **options: Any) -> Any:
        options |= {
            "trust_remote_code": self._config.trust_remote_code,
            "dtype": self._config.dtype,
        }
        return load_checkpoint(checkpoint, self._model_class(), self._config.hf_config, **options)

    def _model_class(self) -> Any:
        import transformers

        name = (self._config.hf_config.architectures or [""])[0]
        return getattr(transformers, name, transformers.AutoModelForCausalLM)


def _stamps(checkpoint: str) -> dict[Path, tuple[int, int]]:
    """The size and time of each weights file. A hub name has none, and its files don't change."""
    files = [*Path(checkpoint).glob("*.safetensors"), *Path(checkpoint).glob("*.bin")]
    return {file: (file.stat().st_size, file.stat().st_mtime_ns) for file in files}
