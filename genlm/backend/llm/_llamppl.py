"""Gives llamppl any of our models."""

import copy
from typing import TYPE_CHECKING, Any

from .base import AsyncLM
from .hf import AsyncTransformer

if TYPE_CHECKING:
    from llamppl import CachedCausalLM


def for_llamppl(lm: AsyncLM) -> "CachedCausalLM":
    """Wrap any model for llamppl, whose own `CachedCausalLM(lm)` takes only four of the classes.

    With the result, `LMContext` also takes a list of ids as its prompt, such as `add_images` gives.
    """
    from llamppl import CachedCausalLM

    def encode(text: Any, *args: Any, **kwargs: Any) -> list[int]:
        if isinstance(text, list) and text and all(type(item) is int for item in text):
            return text.copy()
        return list(lm.tokenizer.encode(text, *args, **kwargs))

    # Its constructor checks the class and reads the vocabulary. Every model has the calls that it
    # then makes of this class.
    stand_in = object.__new__(AsyncTransformer)
    stand_in.tokenizer = lm.tokenizer
    stand_in.byte_vocab, stand_in.str_vocab = lm.byte_vocab, lm.str_vocab
    wrapped = CachedCausalLM(stand_in)
    wrapped.model, wrapped.tokenizer = lm, copy.copy(lm.tokenizer)
    wrapped.tokenizer.encode = encode
    return wrapped
