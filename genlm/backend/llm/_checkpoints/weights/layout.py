"""Checks new weights against a transformers model, before anything is changed."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from ..._reduce.transfer import exclusive
from ..layer_names import is_for_other_media
from .folder import Folder, Settings
from .names import Target, WeightNames, is_adapter_weight, unwrapped
from .pairs import Tensors, WeightSource, copy_pairs

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_Parts = list[tuple[str, Target, torch.Tensor]]  # given tensors that are converted together


class NewWeights:
    """Weights that have passed every check. No caller can change them any more.

    Attributes:
        for_other_media: The given tensors of an encoder that the model was loaded without.
    """

    def __init__(
        self, names: WeightNames, groups: list[tuple[_Parts, list[str]]], folder: Folder | None
    ) -> None:
        self._names, self._groups, self._folder = names, groups, folder
        self.names = [name for _, kept in groups for name in kept]
        self.for_other_media: Tensors = {}

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Each weight under the model's own name, in the model's order. Tied ones come once."""
        for parts, kept in self._groups:
            weights = self._names.convert(parts)
            # A group that has several weights has no tied one, so only a lone one is renamed.
            tensors = weights.values() if len(weights) == len(kept) else map(weights.get, kept)
            yield from zip(kept, tensors, strict=True)
        if self._folder is not None:
            self._folder.check_unchanged()


class Layout:
    """The names, shapes and ties of a model's weights. The model may be on the meta device.

    Args:
        model: A transformers model.
        dtype: The dtype in which its weights are served.
        as_saved: The config that it was loaded from, or empty if that is not known.
    """

    def __init__(self, model: PreTrainedModel, dtype: torch.dtype, as_saved: Settings) -> None:
        self._model, self._dtype, self._as_saved = model, dtype, as_saved
        state = model.state_dict(keep_vars=True)
        self.own: Tensors = {unwrapped(k): v for k, v in state.items() if torch.is_tensor(v)}
        self.names = WeightNames(model, self.own)
        first = {id(weight): name for name, weight in reversed(self.own.items())}
        self._first_names = {name: first[id(weight)] for name, weight in self.own.items()}

    @property
    def distinct(self) -> Tensors:
        """The weights that rows of text depend on, with tied ones under their first name."""
        return {n: self.own[n] for n in self._first_names.values() if not is_for_other_media(n)}

    def embedding_and_head(self) -> tuple[str, str]:
        """The names of those two weights, which are the same name if they are tied."""
        names = {id(weight): self._first_names[name] for name, weight in self.own.items()}
        embedding, head = self._model.get_input_embeddings(), self._model.get_output_embeddings()
        return names[id(embedding.weight)], names[id(head.weight)]

    def read(self, source: WeightSource, device_bytes: int = 0) -> NewWeights:
        """Check a folder or pairs. Raises `ValueError` or `TypeError` unless they fit the model.

        `device_bytes` is how much of an accelerator's memory the copies of pairs may take.
        """

        def is_wanted(name: str) -> bool:
            return bool(self.names.find(name)) or is_for_other_media(name)

        if not isinstance(source, str | os.PathLike):
            return self._as_weights(copy_pairs(source, is_wanted, device_bytes), None)
        folder = Folder(source)
        try:
            weights = self._as_weights(folder.tensors, folder)
            self._check_whole(weights)
        except ValueError as error:
            raise ValueError(f"{folder.name} does not fit: {error}") from error
        folder.check_config(self._model.config, self._as_saved)
        folder.check_unchanged()
        return weights

    def _as_weights(self, tensors: Tensors, folder: Folder | None) -> NewWeights:
        weights = NewWeights(self.names, self._match(tensors), folder)
        weights.for_other_media = {
            name: tensor
            for name, tensor in tensors.items()
            if is_for_other_media(name) and not self.names.find(name, tensor.shape)
        }
        return weights

    def _match(self, tensors: Tensors) -> list[tuple[_Parts, list[str]]]:
        """Group the tensors by the weights that they make up, and check each group."""
        by_target: dict[str, _Parts] = defaultdict(list)
        for given in sorted(tensors, key=_natural_order):
            if target := self.names.find(given, tensors[given].shape):
                by_target[target.name].append((given, target, tensors[given]))
        groups = []
        written: dict[str, _Parts] = {}  # by first name
        for parts in (by_target[name] for name in self.own if name in by_target):
            kept = []
            for name in self._check_shapes(parts):
                first = self._first_names[name]
                if written.setdefault(first, parts) is parts:
                    kept.append(first)
                else:
                    self._check_tie(name, parts, first, written[first])
            if kept:
                for given, target, tensor in parts:
                    check_values(given, tensor, self.own[target.name].dtype, self._dtype)
                groups.append((parts, kept))
        return groups

    def _check_shapes(self, parts: _Parts) -> list[str]:
        """Returns the names of the weights that the parts make up."""
        given, target, _ = parts[0]
        if len(parts) > 1 and not all(target.converter for _, target, _ in parts):
            raise ValueError(f"{target.name!r} is given twice, as {given!r} and {parts[1][0]!r}")
        if target.converter is None:
            check_shape(given, parts[0][2].shape, self.own[target.name].shape)
            return [target.name]
        try:
            weights = self.names.convert([(n, t, tensor.to("meta")) for n, t, tensor in parts])
        except (RuntimeError, ValueError, KeyError, IndexError):
            weights = {}
        fits = all(n in self.own and w.shape == self.own[n].shape for n, w in weights.items())
        if not (weights and fits and _are_numbered_in_order(parts)):
            raise ValueError(
                f"{given!r} is a part of {target.name!r}, of shape "
                f"{tuple(self.own[target.name].shape)}, and the {len(parts)} given do not make it "
                "up; give all its parts, in the shapes that save_pretrained gives them"
            )
        return list(weights)

    def _check_tie(self, name: str, parts: _Parts, first: str, first_parts: _Parts) -> None:
        a, b = (next(iter(self.names.convert(each).values())) for each in (parts, first_parts))
        if name == first or not torch.equal(a.to(b), b):
            raise ValueError(
                f"the model ties {name!r} to {first!r}, but their new values differ; to serve "
                "untied weights, load a checkpoint that has tie_word_embeddings=False"
            )

    def _check_whole(self, weights: NewWeights) -> None:
        optional = self._model._keys_to_ignore_on_load_missing or ()
        for name in sorted(self.distinct.keys() - set(weights.names)):
            if not (is_adapter_weight(name) or any(re.search(each, name) for each in optional)):
                raise ValueError(f"{name!r} is missing; give only some weights as pairs")


def check_shape(name: str, shape: tuple[int, ...], own: tuple[int, ...]) -> None:
    if tuple(shape) != tuple(own):
        hint = ". If it is sharded or quantised, give it whole" if len(shape) < len(own) else ""
        raise ValueError(
            f"{name!r} has shape {tuple(shape)}, but the model's has {tuple(own)}{hint}"
        )


def check_values(name: str, tensor: torch.Tensor, own: torch.dtype, served: torch.dtype) -> None:
    """Raise unless the tensor holds numbers that a weight of dtype `own` can take."""
    is_float = tensor.is_floating_point() and tensor.element_size() > 1
    if is_float != own.is_floating_point:
        wanted = served if own.is_floating_point else own
        raise ValueError(
            f"{name!r} is {tensor.dtype}, but the model's is {wanted}; if it is quantised, "
            "dequantise it first"
        )
    if not is_float or not tensor.numel():
        return
    with exclusive(tensor.device):
        ends = torch.stack(torch.aminmax(tensor)).cpu()  # which also waits for the tensor's copy
    if ends.isnan().any():
        raise ValueError(f"{name!r} holds NaN")
    if tensor.ndim > 1 and ends.to(served).isinf().any():  # a bias may rule a token out with -inf
        raise ValueError(f"{name!r} holds values that are infinite in {served}")


def _natural_order(name: str) -> list[str]:
    return [part.zfill(9) if part.isdigit() else part for part in name.split(".")]


def _are_numbered_in_order(parts: _Parts) -> bool:
    """Whether the tensors that a converter stacks, such as experts, are numbered from 0 on."""
    numbers: dict[str, list[str]] = defaultdict(list)
    for given, target, _ in parts:
        if "*" in target.pattern:
            numbers[target.pattern] += re.findall(r"\.(\d+)\.", given)[-1:]
    return all(each == list(map(str, range(len(each)))) for each in numbers.values())


def empty_model(config: PreTrainedConfig, trust_remote_code: bool = False) -> PreTrainedModel:
    """The transformers model of a config, on the meta device."""
    import transformers

    model_class = getattr(transformers, (config.architectures or [""])[0], None)
    try:
        with torch.device("meta"):
            if model_class is not None:
                return model_class(config)
            auto = transformers.AutoModelForCausalLM
            if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
                auto = transformers.AutoModelForImageTextToText
            return auto.from_config(config, trust_remote_code=trust_remote_code)
    except (ValueError, TypeError, AttributeError, KeyError, ImportError, AssertionError) as error:
        raise ValueError(
            f"transformers can't build this {config.model_type!r} model, so new weights can't be "
            f"checked against it ({error!s:.200}); load them as a new model"
        ) from error
