"""Checks new weights against a transformers model, before anything is changed."""

import copy
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from .._seam.layer_names import is_for_other_media

WeightSource = (
    str | os.PathLike[str] | Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]]
)
Weights = dict[str, torch.Tensor]

# What peft, torch.compile and DataParallel add to a weight's name.
_WRAPPER_PREFIXES = ("module.", "base_model.model.")
_WRAPPER_PARTS = ("_orig_mod.", "base_layer.")


def read_source(source: WeightSource) -> Path | Weights:
    """An existing checkpoint folder, or the tensors by name."""
    if isinstance(source, str | os.PathLike):
        folder = Path(source).expanduser().absolute()
        if not folder.is_dir():
            raise ValueError(f"the checkpoint folder {str(folder)!r} does not exist")
        if (folder / "adapter_config.json").is_file():
            raise ValueError(f"{str(folder)!r} holds an adapter; give it to add_new_lora")
        return folder
    usage = "give a checkpoint folder, or (name, tensor) pairs such as model.named_parameters()"
    if not isinstance(source, Iterable):
        raise TypeError(f"new weights can't come from a {type(source).__name__}; {usage}")
    weights: Weights = {}
    for pair in source.items() if isinstance(source, Mapping) else source:
        match pair:
            case (str() as name, torch.Tensor() as tensor):
                if _plain_name(name) in weights:
                    raise ValueError(f"the weight {name!r} is given twice")
                if tensor.is_meta or tensor.layout != torch.strided:
                    raise ValueError(f"the weight {name!r} must be a dense tensor with values")
                weights[_plain_name(name)] = tensor.detach()
            case _:
                raise TypeError(f"new weights can't be a {type(pair).__name__}; {usage}")
    if not weights:
        raise ValueError(f"no weights were given; {usage}")
    return weights


def load_checkpoint(folder: str | Path, model_class: Any, config: Any, **options: Any) -> Any:
    """A model with a checkpoint's weights. Raises unless they are those that `config` needs."""
    try:
        model, report = model_class.from_pretrained(
            folder,
            config=copy.deepcopy(config),
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
        )
    except OSError as error:
        raise ValueError(f"could not read the checkpoint {str(folder)!r}: {error}") from error
    problems = {
        "has the wrong shape": [key for key, *_ in report["mismatched_keys"]],
        "is unknown": report["unexpected_keys"],
        "is missing": [key for key in report["missing_keys"] if not is_for_other_media(key)],
    }
    for problem, keys in problems.items():
        if keys:
            raise ValueError(f"in the checkpoint {str(folder)!r}, {min(keys)!r} {problem}")
    return model


def own_weights(model: torch.nn.Module) -> Weights:
    """A model's parameters and saved buffers, by the names that they have with no wrapper."""
    return {_plain_name(name): w for name, w in model.state_dict(keep_vars=True).items()}


def match_weights(own: Weights, given: Weights) -> Weights:
    """The given weights, checked against a model's `own`. Tied ones get their first name."""
    first_names = {id(weight): name for name, weight in reversed(own.items())}
    matched: Weights = {}
    for name, tensor in given.items():
        check_weight(name, tensor, own[name].shape if name in own else None)
        if tensor.is_floating_point() != own[name].is_floating_point():
            raise ValueError(f"{name!r} is {tensor.dtype}, but the model's is {own[name].dtype}")
        first = first_names[id(own[name])]
        earlier = matched.setdefault(first, tensor)
        if earlier.data_ptr() != tensor.data_ptr() and not torch.equal(earlier, tensor.to(earlier)):
            raise ValueError(f"the model ties {name!r} to {first!r}, but their new values differ")
    return matched


def check_weight(name: str, tensor: Any, own_shape: Iterable[int] | None) -> None:
    if own_shape is None:
        raise ValueError(f"the model has no weight named {name!r}")
    if tuple(tensor.shape) != tuple(own_shape):
        raise ValueError(
            f"{name!r} has shape {tuple(tensor.shape)}, but the model's has {tuple(own_shape)}"
        )


def _plain_name(name: str) -> str:
    for part in _WRAPPER_PARTS:
        name = name.replace(part, "")
    for prefix in _WRAPPER_PREFIXES:
        name = name.removeprefix(prefix)
    return name
