"""Gives llamppl any of our models."""

from typing import TYPE_CHECKING

from .base import AsyncLM
from .hf import AsyncTransformer

if TYPE_CHECKING:
    from llamppl import CachedCausalLM


def for_llamppl(lm: AsyncLM) -> "CachedCausalLM":
    """Wrap any model for llamppl, whose own `CachedCausalLM(lm)` takes only four of the classes."""
    from llamppl import CachedCausalLM

    # Its constructor checks the class and reads the vocabulary. Every model has the calls that it
    # then makes of this class.
    stand_in = object.__new__(AsyncTransformer)
    stand_in.tokenizer = lm.tokenizer
    stand_in.byte_vocab, stand_in.str_vocab = lm.byte_vocab, lm.str_vocab
    wrapped = CachedCausalLM(stand_in)
    wrapped.model = lm
    return wrapped
