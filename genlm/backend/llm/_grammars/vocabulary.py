"""Presents a model's vocabulary to llguidance, in whichever process the engine runs."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import llguidance
import msgspec
import tokenizers

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_ANCHOR = "\x02"  # joins with nothing, and takes the space that some tokenizers put before a text
_LONGEST_CACHED = 256  # bytes of a forced text


class TokenizerFacts(msgspec.Struct, frozen=True):
    """What grammars need to know of a tokenizer, besides each token's bytes."""

    special_ids: list[int]  # these stand for no text, so only a grammar that names them allows them
    readable: int  # the model can read the ids below this
    saved: str | None  # its `tokenizer.json`, if it is of the `tokenizers` library

    @staticmethod
    def of(
        tokenizer: PreTrainedTokenizerBase, vocab: Sequence[bytes], readable: int
    ) -> TokenizerFacts:
        backend = getattr(tokenizer, "backend_tokenizer", None)
        saved = backend.to_str() if isinstance(backend, tokenizers.Tokenizer) else None
        return TokenizerFacts(special_ids(tokenizer, vocab, readable), readable, saved)


def special_ids(
    tokenizer: PreTrainedTokenizerBase, vocab: Sequence[bytes], readable: int
) -> list[int]:
    """The ids below `readable` that stand for no text."""
    special = set(tokenizer.all_special_ids)
    special.update(i for i, token in enumerate(vocab) if token.startswith(b"<|unused_"))
    added_tokens = tokenizer.added_tokens_decoder  # with mistral-common, not a dict
    for i, added in added_tokens.items() if isinstance(added_tokens, Mapping) else ():
        # llguidance's own rule, which grammars that name <think> rely on.
        if added.special or (added.content.startswith("<") and added.content.endswith(">")):
            special.add(i)
    return sorted(i for i in special if i < readable)


def index_vocabulary(vocab: Sequence[bytes], facts: TokenizerFacts) -> llguidance.LLTokenizer:
    """Build llguidance's trie of the tokens. This takes up to a second."""
    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Encoder(vocab, facts)))


class _Encoder:
    """A tokenizer as llguidance takes it. It is asked for the tokens of text that is forced.

    Each call has its own end tokens, so llguidance gets one that the model does not have.
    """

    bos_token_id = None

    def __init__(self, vocab: Sequence[bytes], facts: TokenizerFacts) -> None:
        # llguidance never allows a token that has no bytes.
        tokens = [bytes(token) if i < facts.readable else b"" for i, token in enumerate(vocab)]
        self.tokens = [*tokens, b"<|none|>"]
        self.eos_token_id = len(vocab)
        self.special_token_ids = [*facts.special_ids, self.eos_token_id]
        self._texts = {i: token for i, token in enumerate(tokens) if token}
        for i in facts.special_ids:
            del self._texts[i]
        self._tokenizer = None
        if facts.saved is not None:
            self._tokenizer = tokenizers.Tokenizer.from_str(facts.saved)
            self._tokenizer.no_padding()
            self._tokenizer.no_truncation()
            self._tokenizer.encode_special_tokens = True  # as the text that they are spelled with
            if getattr(self._tokenizer.model, "dropout", None):
                self._tokenizer.model.dropout = None
        self._encode_short = functools.lru_cache(maxsize=4096)(self._encode)

    def __call__(self, text: bytes) -> list[int]:
        return self._encode_short(text) if len(text) <= _LONGEST_CACHED else self._encode(text)

    def _encode(self, text: bytes) -> list[int]:
        """The tokenizer's own tokens if they spell the text exactly, and else the longest ones."""
        for before in ("", _ANCHOR) if self._tokenizer else ():
            assert self._tokenizer is not None
            ids = self._tokenizer.encode(before + text.decode(), add_special_tokens=False).ids
            pieces = [self._texts.get(i, b"\xff") for i in ids]  # which is in no UTF-8
            start, size = len(ids), 0
            while start and size < len(text):
                start -= 1
                size += len(pieces[start])
            if b"".join(pieces[start:]) == text and (before or not start):
                return ids[start:]
        return self._longest_first(text)

    def _longest_first(self, text: bytes) -> list[int]:
        ids: list[int] = []
        start = 0
        while start < len(text):
            for end in range(min(len(text), start + self._longest), start, -1):
                if (token := self._ids.get(text[start:end])) is not None:
                    break
            else:
                return [*ids, self.eos_token_id]  # no token fits, so this is a dead end
            ids.append(token)
            start = end
        return ids

    @functools.cached_property
    def _ids(self) -> dict[bytes, int]:
        return {text: i for i, text in self._texts.items()}  # a byte token precedes its twin

    @functools.cached_property
    def _longest(self) -> int:
        return max(map(len, self._ids))
