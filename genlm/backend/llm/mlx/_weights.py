"""Writes new weights into an mlx-lm model.

A model's `sanitize` gives a checkpoint's tensors their names and layouts in mlx-lm. It needs the
whole checkpoint and may change the model, so it is run on a copy, with stand-ins for the tensors
that were not given.
"""

import copy
import dataclasses
import os

import mlx.core as mx
import torch
from mlx import nn
from mlx.utils import tree_flatten
from transformers import CONFIG_MAPPING, PreTrainedConfig

from .._calls.weight_updates import Write
from .._checkpoints.weights.folder import Folder, Settings
from .._checkpoints.weights.layout import Layout, check_shape, check_values, empty_model
from .._checkpoints.weights.names import is_unused
from .._checkpoints.weights.pairs import WeightSource
from ._config import restated
from ._layers import torch_dtype
from ._layouts import Arrays, rearranged
from ._module_copy import copy_modules

_HEADS = ("lm_head.weight", "embed_out.weight")


def prepare_update(
    model: nn.Module, source: WeightSource, config: Settings, as_saved: Settings
) -> Write:
    """Check the weights, and return the function that writes them.

    `config` is `as_saved` with the user's overrides. Both are empty if the model was passed in.
    """
    own = dict(tree_flatten(model.parameters()))
    if any(name.endswith(".scales") for name in own):
        raise ValueError("a quantised model's weights can't be updated; load it again")
    if isinstance(source, str | os.PathLike):
        new = _read_folder(model, own, Folder(source), config, as_saved)
    else:
        new = _read_pairs(model, own, source, config)
    pairs = [(name, array.astype(own[name].dtype)) for name, array in new.items()]
    mx.eval([array for _, array in pairs])
    return lambda: model.load_weights(pairs, strict=False)


def _read_folder(
    model: nn.Module, own: Arrays, folder: Folder, config: Settings, as_saved: Settings
) -> Arrays:
    """Read a folder's weights. They need not have transformers' names, as mlx-lm saves others."""
    tensors = {name: tensor for name, tensor in folder.tensors.items() if not is_unused(name)}
    try:
        for name, tensor in tensors.items():
            kind = torch.float32 if tensor.is_floating_point() else tensor.dtype
            check_values(name, tensor, kind, _dtype(own))
        arrays = {name: _to_mlx(tensor) for name, tensor in tensors.items()}
        if not _has_head(own):
            _drop_tied_head(arrays)
        new = _sanitize(model, own, arrays)
    except ValueError as error:
        raise ValueError(f"{folder.name} does not fit: {error}") from error
    if config.get("model_type") in CONFIG_MAPPING:
        folder.check_config(_transformers_config(config), as_saved)
    elif folder.config:
        args = type(model.args).from_dict(restated(copy.deepcopy(folder.config)))
        folder.check_settings(vars(args), vars(model.args), as_saved)
    folder.check_unchanged()
    return new


def _read_pairs(model: nn.Module, own: Arrays, pairs: WeightSource, settings: Settings) -> Arrays:
    config = _transformers_config(settings or _settings_of(model))
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = not _has_head(own)
    layout = Layout(empty_model(config), _dtype(own), {})
    # Stand-ins are NaN, and alone are float16, so the dtype of a result tells without computing it
    # whether any given tensor went into it.
    nan = mx.array(float("nan"), mx.float16)
    saved = layout.names.as_saved({name: each.detach() for name, each in layout.distinct.items()})
    arrays = {name: mx.broadcast_to(nan, tuple(tensor.shape)) for name, tensor in saved.items()}
    try:
        _sanitize(model, own, arrays)
    except ValueError as error:
        raise ValueError(
            f"this model's weights are not laid out as those of transformers' "
            f"{config.model_type!r} ({error}); give a checkpoint folder instead of pairs"
        ) from error
    for name, weight in layout.read(pairs):
        for key, tensor in layout.names.as_saved({name: weight}).items():
            if key in arrays:
                array = _to_mlx(tensor)
                arrays[key] = array.astype(mx.float32) if array.dtype == mx.float16 else array
    new = {name: a for name, a in _sanitize(model, own, arrays).items() if a.dtype != mx.float16}
    return {name: mx.where(mx.isnan(array), own[name], array) for name, array in new.items()}


def _sanitize(model: nn.Module, own: Arrays, arrays: Arrays) -> Arrays:
    """Convert a whole checkpoint to mlx-lm's layout. It must give exactly the `own` weights."""
    arrays = rearranged(model.args.model_type, arrays)
    if hasattr(model, "sanitize"):
        spare = copy_modules(model)
        for module in spare.modules():
            vars(module)["pop"] = lambda *_: None  # Gemma's removes a head that is already gone
        try:
            arrays = spare.sanitize(dict(arrays))
        except KeyError as error:
            raise ValueError(f"{error} is missing") from error
    for name, array in arrays.items():
        if name not in own:
            raise ValueError(f"the model has no weight named {name!r}")
        check_shape(name, array.shape, own[name].shape)
    if missing := own.keys() - arrays.keys():
        raise ValueError(f"{min(missing)!r} is missing")
    return arrays


def _has_head(own: Arrays) -> bool:
    return any(name.endswith(_HEADS) for name in own)


def _drop_tied_head(arrays: Arrays) -> None:
    for name in [name for name in arrays if name.endswith(_HEADS)]:
        head = arrays.pop(name)
        same_shape = (array for array in arrays.values() if array.shape == head.shape)
        if not any(mx.array_equal(array, head) for array in same_shape):
            raise ValueError(
                f"the model ties {name!r} to its embedding, but their new values differ; "
                "load the checkpoint as a new model"
            )


def _transformers_config(settings: Settings) -> PreTrainedConfig:
    kind = settings.get("model_type")
    if kind not in CONFIG_MAPPING:
        raise ValueError(f"transformers has no {kind!r} model; give a checkpoint folder instead")
    return CONFIG_MAPPING[kind].from_dict(copy.deepcopy(dict(settings)))


def _settings_of(model: nn.Module) -> Settings:
    """What mlx-lm has kept of a model's config. The default padding token may be out of range."""
    known = {k: v for k, v in dataclasses.asdict(model.args).items() if v is not None}
    return known | {"pad_token_id": None}


def _dtype(own: Arrays) -> torch.dtype:
    return torch_dtype(max(own.values(), key=lambda array: array.size))


def _to_mlx(tensor: torch.Tensor) -> mx.array:
    tensor = tensor.cpu().contiguous()
    if tensor.dtype == torch.bfloat16:  # which NumPy lacks
        return mx.array(tensor.view(torch.int16).numpy()).view(mx.bfloat16)
    return mx.array(tensor.numpy())
