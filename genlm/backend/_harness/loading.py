"""Loads a model and its tokenizer from lm-eval's arguments."""

import os
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..llm import AsyncLM
from ..llm._checkpoints.locating import load_tokenizer
from ..llm._loading import _choose_backend, load_model_by_name
from ..llm._served.address import is_address
from .tokens import BareAddress

_TOKENIZER_OPTIONS = ("revision", "trust_remote_code")


def load(
    name: str | os.PathLike[str],
    backend: str | None,
    tokenizer: PreTrainedTokenizerBase | str | os.PathLike[str] | None,
    lora: bool,
    /,
    **options: Any,
) -> tuple[AsyncLM, PreTrainedTokenizerBase]:
    """The model, and the tokenizer to use with it."""
    if isinstance(name, BareAddress):
        name = name.whole
    if options.get("revision") is not None:
        options["revision"] = str(options["revision"])  # the command line reads digits as a number
    backend = None if is_address(name) else backend or _choose_backend(name, options)
    is_named = isinstance(tokenizer, str | os.PathLike)
    where = {key: value for key, value in options.items() if key in _TOKENIZER_OPTIONS}
    if backend == "vllm" and lora:
        options["engine_opts"] = {"enable_lora": True, **options.get("engine_opts", {})}
    # Where the backend takes a tokenizer, the model's folder needs none.
    if backend == "vllm" and is_named:
        options["engine_opts"] = {"tokenizer": tokenizer, **options.get("engine_opts", {})}
    elif backend == "hf" and isinstance(tokenizer, str | os.PathLike):
        options["tokenizer"] = load_tokenizer(tokenizer, **where)
    elif backend in ("hf", "llama_cpp") and tokenizer is not None:
        options["tokenizer"] = tokenizer
    else:
        lm = load_model_by_name(name, backend, options)
        return lm, choose_tokenizer(lm, tokenizer, where)
    lm = load_model_by_name(name, backend, options)
    return lm, lm.tokenizer


def choose_tokenizer(
    lm: AsyncLM,
    given: PreTrainedTokenizerBase | str | os.PathLike[str] | None,
    where: Mapping[str, object],
) -> PreTrainedTokenizerBase:
    if given is None:
        return lm.tokenizer
    tokenizer = load_tokenizer(given, **where) if isinstance(given, str | os.PathLike) else given
    if tokenizer.get_vocab() != lm.tokenizer.get_vocab():
        raise ValueError(
            "tokenizer has another vocabulary than the one that the model was loaded with; "
            "save it in the model's folder, with its save_pretrained"
        )
    return tokenizer
