"""Gives a transformers model the embeddings, positions and attention of images and soft prompts."""

import contextlib
import inspect
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from .._local.inputs import InputKind, Runs, rope_positions, two_way
from .._reduce.reduce import Indices
from .._reduce.transfer import upload

_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_TAKE_ANY_MASK = ("eager", "sdpa", "flex_attention")


def why_no_inputs(model: PreTrainedModel, attention: str, kind: InputKind) -> str | None:
    """What rules a kind of input out before any trial."""
    # A trial would have Gemma 4 compare each embedding with its whole table, in gigabytes.
    if getattr(model.config.get_text_config(decoder=True), "hidden_size_per_layer_input", None):
        return "each of its layers looks up the tokens' ids, which embeddings don't have"
    if kind.is_two_way and _token_types_name(model) is None:
        return (
            f"{type(model).__name__} has no two-way attention inside an image; load the whole "
            "model, with AutoModelForImageTextToText"
        )
    if kind.is_two_way and attention not in _TAKE_ANY_MASK:
        return (
            f"its {attention!r} attention can't look both ways inside an image; load it with "
            'attn_implementation="sdpa"'
        )
    return None


@contextlib.contextmanager
def embedding_as(
    layer: nn.Module, is_given: np.ndarray, embeddings: torch.Tensor
) -> Iterator[None]:
    """Have an embedding layer give these `embeddings` for the [contexts, length] `is_given`.

    Unlike with `inputs_embeds`, the model and its hooks still get the ids of the step's text.
    """

    def replace(_layer: nn.Module, _args: object, output: torch.Tensor) -> torch.Tensor:
        if output.shape[:-1] != is_given.shape:
            return output
        places = upload(np.flatnonzero(is_given), output.device)
        return output.flatten(0, 1).index_copy(0, places, embeddings.to(output)).view(output.shape)

    with layer.register_forward_hook(replace):
        yield


def m_rope_positions(runs: Sequence[Runs], positions: Sequence[Indices]) -> Indices | None:
    """[axes, tokens] for these positions of each context. None if all count as text does."""
    axes = max((InputKind.of(run.image).axes for each in runs for run in each), default=0)
    if not axes:
        return None
    return np.hstack([rope_positions(*pair, axes) for pair in zip(runs, positions, strict=True)])


def token_types(
    model: PreTrainedModel, runs: Sequence[Runs], start: int, end: int
) -> dict[str, Indices]:
    """The argument that has a model's own attention look both ways, if these positions need it."""
    if not any(start < run.end and run.start < end for each in runs for run in two_way(each)):
        return {}
    types = np.zeros((len(runs), end), dtype=np.int64)
    for row, images in zip(types, map(two_way, runs), strict=True):
        if any(one.end == other.start for one, other in itertools.pairwise(images)):
            raise ValueError(
                "the model would take two images with no token between them for one; keep the "
                "tokens that add_images puts around each"
            )
        for image in images:
            row[image.start : image.end] = 1
    return {str(_token_types_name(model)): types}


def _token_types_name(model: PreTrainedModel) -> str | None:
    parameters = inspect.signature(type(model).forward).parameters
    return next((name for name in _TOKEN_TYPES if name in parameters), None)
