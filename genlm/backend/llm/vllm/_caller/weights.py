"""Checks new weights for a vLLM engine, and has its workers load them a few layers at a time."""

import copy
import functools
import re
from collections.abc import Callable, Iterable, Iterator

import torch

from ..._calls.weight_updates import NothingWrittenError, Write
from ..._checkpoints.layer_names import is_for_other_media
from ..._checkpoints.weights.folder import Settings
from ..._checkpoints.weights.layout import Layout, NewWeights, empty_model
from ..._checkpoints.weights.pairs import Tensors, WeightSource
from .._tensor_pieces import WEIGHTS
from .engine import VllmEngine
from .images import Tower

_BATCH_BYTES = 256 << 20  # a worker holds this much, and the rest of a decoder layer, at once
_DECODER_LAYER = re.compile(r".*?\.\d+\.")
_EXPERT = re.compile(r"(.*\.experts\.)\d+\.")


class WeightUpdater:
    """Updates one engine's weights. `as_saved` is the config that the model was loaded from."""

    def __init__(self, engine: VllmEngine, as_saved: Settings, tower: Tower) -> None:
        self._engine, self._tower = engine, tower
        self._as_saved = as_saved
        self._config = engine.launch.llm.vllm_config.model_config

    def prepare(self, source: WeightSource, drop_images: Callable[[str], None]) -> Write:
        """Check the weights, and return the function that loads them."""
        weights = self._layout.read(source)
        self._check_experts(weights.names)
        self._check_head(weights.names)
        return functools.partial(self._write, weights, drop_images)

    @functools.cached_property
    def _layout(self) -> Layout:
        config = self._config
        if config.quantization or getattr(config.hf_config, "quantization_config", None):
            raise ValueError("a quantised model's weights can't be updated; load it again")
        reasons, ties = zip(*self._engine.on_workers("genlm_describe_weights"), strict=True)
        if reason := next(filter(None, reasons), None):
            raise ValueError(f"this engine's weights can't be updated: {reason}")
        hf_config = copy.deepcopy(config.hf_config)
        if any(ties):  # vLLM may have untied its config, and then found the two weights equal
            hf_config.tie_word_embeddings = hf_config.get_text_config().tie_word_embeddings = True
        model = empty_model(hf_config, config.trust_remote_code)
        return Layout(model, config.dtype, self._as_saved)

    def _check_experts(self, names: list[str]) -> None:
        """Refuse an update of only some of a layer's experts, which vLLM keeps in one tensor."""
        layers = tuple({match[1] for name in names if (match := _EXPERT.match(name))})
        for name in sorted(self._layout.own.keys() - set(names)):
            if name.startswith(layers):
                raise ValueError(f"vLLM reloads a layer's experts whole, but {name!r} is missing")

    def _check_head(self, names: list[str]) -> None:
        """Refuse a new embedding without its tied head, where vLLM holds the two apart.

        It does so in a pipeline, if the checkpoint stores the head.
        """
        if self._config.word_embeddings_untied_by_checkpoint:
            embedding, head = self._layout.embedding_and_head()
            if embedding in names and head not in names:
                raise ValueError(
                    f"the config ties {head!r} to {embedding!r}, but vLLM holds them apart, so "
                    "give both, as model.state_dict() does"
                )

    def _write(self, weights: NewWeights, drop_images: Callable[[str], None]) -> None:
        changed, checksums = False, {}

        def noted() -> Iterator[tuple[str, torch.Tensor]]:
            for pair in weights:
                checksums.update(self._tower.checksums([pair]))
                yield pair

        for batch in _batches(noted()):
            self._engine.send_tensors(WEIGHTS, self._layout.names.as_saved(batch))
            errors, changes = zip(*self._engine.on_workers("genlm_reload_weights"), strict=True)
            changed |= any(changes)
            error = next(filter(None, errors), None)
            if error is None and not any(changes):
                error = f"its model has no place for {next(iter(batch))!r}"
            if error is not None:
                kind = RuntimeError if changed else NothingWrittenError
                raise kind(f"vLLM could not load the weights: {error}")
        if self._tower.take_update(checksums):
            drop_images("update_weights changed the vision tower")


def _batches(weights: Iterable[tuple[str, torch.Tensor]]) -> Iterator[Tensors]:
    """The weights that text passes through, in batches that never split a decoder layer."""
    batch: Tensors = {}
    size, last_layer = 0, ""
    for name, tensor in weights:
        if is_for_other_media(name):
            continue
        layer = match[0] if (match := _DECODER_LAYER.match(name)) else name
        if size >= _BATCH_BYTES and layer != last_layer:
            yield batch
            batch, size = {}, 0
        batch[name] = tensor
        size, last_layer = size + tensor.nbytes, layer
    if batch:
        yield batch
