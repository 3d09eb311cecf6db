"""Prefix trees that total or maximise token weights under every prefix."""

from ._async import AsyncTokenCharacterTrie
from ._parallel import ParallelTokenCharacterTrie
from ._trie import TokenCharacterTrie

__all__ = ["AsyncTokenCharacterTrie", "ParallelTokenCharacterTrie", "TokenCharacterTrie"]
