"""Chooses where texts are cut: where the model's window or the user says, and never a backend."""

import warnings

from lm_eval.models.utils import resolve_max_length
from transformers import PreTrainedTokenizerBase

from ..llm import AsyncLM
from ..llm._checkpoints.positions import UNLIMITED


def choose_max_length(lm: AsyncLM, tokenizer: PreTrainedTokenizerBase, given: int | None) -> int:
    """It may be above `lm.max_context_length`."""
    info = lm._engine.info
    window = max(info.model_length or 0, info.max_context_length)
    if given and given > window:
        warnings.warn(f"max_length is cut from {given} to the model's {window}", stacklevel=3)
    if given:
        return min(given, window)
    config = getattr(getattr(lm, "model", None), "config", None)  # only transformers has one
    if info.backend in ("custom", "mock") or (config is None and window < UNLIMITED):
        return window
    return min(int(resolve_max_length(config, tokenizer)), window)  # as the `hf` model does


def no_room(length: int, limit: int, max_length: int) -> ValueError:
    return ValueError(
        f"a request needs a context of {length} tokens, which is within max_length ({max_length}), "
        f"but this backend or server takes only {limit}. Give max_length={limit} to cut texts "
        "there, or load the model with more room (max_context_length, n_ctx or KV memory)"
    )
