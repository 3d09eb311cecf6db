"""Runs a vision-language model up to its language model, to see what that would be given.

This serves any family, and shows when one needs more than an `Input` can carry.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from .._inputs import Input

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_NAMES = ("language_model", "text_model")
_ABOUT_OUTPUT = re.compile(r"use_cache|return_dict|logits_to_keep|output_\w+")


def unsupported(config: PreTrainedConfig, cause: str) -> ValueError:
    return ValueError(
        f"images can't be run exactly on this {config.model_type!r} model: {cause}. "
        "Its text works; for images use a family such as LLaVA, SmolVLM, Qwen2.5-VL or Gemma 3"
    )


class _Reached(Exception):
    """Ends the forward pass, with the language model's arguments."""


class _StandIn(nn.Module):
    """Takes the place of a language model. Any other use of it is an `AttributeError`."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self.config = original.config
        self.signature = inspect.signature(type(original).forward)
        self.ids = self.marks = torch.empty(0)

    def get_input_embeddings(self) -> Any:
        return self.embed_tokens

    def embed_tokens(self, ids: torch.Tensor) -> torch.Tensor:
        """The marks, wherever `ids` are the prompt's. NaN would show any other lookup."""
        if ids.shape != self.ids.shape:
            return self.marks.new_full((*ids.shape, self.marks.shape[-1]), torch.nan)
        return self.marks.masked_fill((ids.to(self.ids) != self.ids)[..., None], torch.nan)

    def forward(self, *args: object, **kwargs: object) -> None:
        raise _Reached(dict(zip(list(self.signature.parameters)[1:], args, strict=False)) | kwargs)


def remove_language_model(model: PreTrainedModel) -> _StandIn:
    """Put a stand-in in place of the language model, if there is none yet, and drop the head."""
    for parent in model, model.base_model:
        for name in parent._modules.keys() & _NAMES:
            if not isinstance(getattr(parent, name), _StandIn):
                setattr(parent, name, _StandIn(getattr(parent, name)))
                model._modules.pop("lm_head", None)
            stand_in: _StandIn = getattr(parent, name)
            return stand_in
    raise unsupported(model.config, "its language model is not a part of its own")


def run_tower(
    model: PreTrainedModel, inputs: Mapping[str, Any], runs: Sequence[range]
) -> list[Input]:
    """An `Input` for each run. `inputs` are the processor's, for one image between some text."""
    config, text_config = model.config, model.config.get_text_config()
    stand_in = remove_language_model(model)
    for each in config, text_config:
        each._attn_implementation_internal = "eager"  # whose masks are always written out
    weight = next(each for each in model.parameters() if each.is_floating_point())
    device = torch.device("cpu") if weight.is_meta else weight.device  # it may be offloaded
    moved = {key: _moved(value, device, model.dtype) for key, value in inputs.items()}
    length = inputs["input_ids"].shape[1]
    is_text = torch.ones(length, dtype=torch.bool)
    for run in runs:
        is_text[run.start : run.stop] = False
    marks = torch.where(is_text, torch.arange(length) % 64 + 1, torch.nan).to(model.dtype)
    marks = marks[:, None].expand(-1, text_config.hidden_size)
    stand_in.ids, stand_in.marks = moved["input_ids"], marks[None].to(device)
    try:
        model(**moved, use_cache=False)
    except _Reached as reached:
        given = {key: value for key, value in reached.args[0].items() if value is not None}
    except (AttributeError, TypeError) as error:
        cause = f"it needs parts of its language model to encode one ({error})"
        raise unsupported(config, cause) from error
    else:
        raise unsupported(config, "it does not call its language model")

    embeddings, positions, masks = (
        given.pop(key, None) for key in ("inputs_embeds", "position_ids", "attention_mask")
    )
    # A model passes on those of the processor's outputs that it has no use for.
    unread = {k for k in given if given[k] is moved.get(k)} - {*stand_in.signature.parameters}
    if extra := sorted(k for k in given.keys() - unread if not _ABOUT_OUTPUT.fullmatch(k)):
        raise unsupported(config, f"its language model also takes {', '.join(extra)}")
    embeddings = embeddings[0].cpu()
    if len(embeddings) != length or not torch.equal(embeddings[is_text], marks[is_text]):
        raise unsupported(config, "an image changes the embeddings of the text around it")
    if not embeddings.isfinite().all():
        raise ValueError(
            "an image's embeddings are not finite: either the tower overflowed, as it may in "
            f"float16, or {config.model_type!r} models make them from the embeddings of tokens"
        )
    offsets = _offsets(config, positions, runs, length)
    is_two_way = _is_two_way(config, masks, runs, length)
    return [
        Input(range(len(run)), embeddings[run.start : run.stop].clone(), each, is_two_way)
        for run, each in zip(runs, offsets, strict=True)
    ]


def _moved(value: object, device: torch.device, dtype: torch.dtype) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return value.to(device, dtype if value.is_floating_point() else None)


def _offsets(
    config: PreTrainedConfig, positions: torch.Tensor | None, runs: Sequence[range], length: int
) -> list[NDArray[np.int32] | None]:
    """Each run's M-RoPE positions, if the text around it counts on as `Input` says."""
    if positions is None or positions.flatten().tolist() == list(range(length)):
        return [None] * len(runs)
    given = positions.reshape(-1, length).cpu().numpy()
    expected = np.tile(np.arange(length), (len(given), 1))
    offsets: list[NDArray[np.int32] | None] = []
    for run in runs:
        own = (given[:, run.start : run.stop] - expected[0, run.start]).astype(np.int32)
        expected[:, run.start : run.stop] = expected[0, run.start] + own
        expected[:, run.stop :] += own.max() + 1 - len(run)
        offsets.append(own)
        if own[:, 0].any():
            break
    else:
        if len(given) == 3 and np.array_equal(given, expected):
            return offsets
    raise unsupported(config, "its positions are neither plain nor those of M-RoPE")


def _is_two_way(config: PreTrainedConfig, masks: Any, runs: Sequence[range], length: int) -> bool:
    """Whether each run attends to all of itself. The masks must be causal everywhere else."""
    if not isinstance(masks, dict) and _is_blank(masks):
        return False
    text_config = config.get_text_config()
    causal = torch.ones(length, length, dtype=torch.bool).tril()
    two_way = causal.clone()
    for run in runs:
        two_way[run.start : run.stop, run.start : run.stop] = True
    kinds = getattr(text_config, "layer_types", None) or ["full_attention"]
    found = set()
    for kind in set(kinds):
        mask: Any = masks.get(kind) if isinstance(masks, dict) else masks
        if _is_blank(mask):
            found.add(False)
            continue
        seen = (mask == 0 if mask.is_floating_point() else mask.bool()).squeeze().cpu()
        reach = text_config.sliding_window if kind == "sliding_attention" else length
        if torch.equal(seen, causal.triu(1 - reach)):
            found.add(False)
        elif torch.equal(seen, two_way.triu(1 - reach)):
            found.add(True)
        else:
            raise unsupported(config, "the text around an image does not attend causally")
    if len(found) > 1:
        raise unsupported(config, "attention inside an image is two-way in only some layers")
    return found.pop()


def _is_blank(mask: torch.Tensor | None) -> bool:
    """Whether it leaves the language model to make its usual mask."""
    return mask is None or (mask.ndim == 2 and bool(mask.all()))
