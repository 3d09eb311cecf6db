"""Exact next-token distributions from language models, for samplers."""

from .llm import (
    AsyncTransformer,
    AsyncVirtualLM,
    Grammar,
    RemoteLM,
    for_llamppl,
    load_model_by_name,
)
from .tokenization import Token, decode_vocab
from .trie import AsyncTokenCharacterTrie, ParallelTokenCharacterTrie, TokenCharacterTrie

__version__ = "0.4.0"

__all__ = [
    "AsyncTokenCharacterTrie",
    "AsyncTransformer",
    "AsyncVirtualLM",
    "Grammar",
    "ParallelTokenCharacterTrie",
    "RemoteLM",
    "Token",
    "TokenCharacterTrie",
    "decode_vocab",
    "for_llamppl",
    "load_model_by_name",
]
