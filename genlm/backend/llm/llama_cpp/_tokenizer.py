"""Gets a Hugging Face tokenizer for a GGUF file, and checks it against llama.cpp's own."""

import os
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from .._checkpoints.gguf.comparing import check_ids
from .._checkpoints.gguf.tokenizer import build_tokenizer
from .._checkpoints.locating import load_tokenizer
from ._own_tokenizer import OwnTokenizer

_REMEDY = "give the original model's name or tokenizer as the option tokenizer"


def get_tokenizer(
    path: Path, own: OwnTokenizer, given: PreTrainedTokenizerBase | str | os.PathLike[str] | None
) -> PreTrainedTokenizerBase:
    """`given` is a tokenizer, the name of one, or None to build one from the file."""
    if given is None:
        return build_tokenizer(own.vocabulary, path, _REMEDY, own.encode)
    tokenizer = load_tokenizer(given) if isinstance(given, str | os.PathLike) else given
    check_ids(tokenizer, own.vocabulary, path, _REMEDY)
    return tokenizer
