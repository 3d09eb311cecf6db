"""Presents a model's vocabulary to llguidance, in whichever process the engine runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import llguidance
import msgspec

from .budgets.header import MAX_BUDGETS, mark_name
from .encoders import SavedEncoder
from .spelling import Speller

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

SPECIAL = 0xFF  # a byte that is in no UTF-8, with which llguidance starts each special token
# llguidance allows a *slice* of the tokens at once if all of it fits. Its own end at 10 and 30
# characters, and most of the tokens between those would be tried singly in a short JSON string.
_SHORT_TOKENS = r'[^"\\\x00-\x1F\x7F]{1,15}'


class TokenizerFacts(msgspec.Struct, frozen=True):
    """What grammars need to know of a tokenizer, besides each token's bytes."""

    special_ids: list[int]  # these stand for no text, so only a grammar that names them allows them
    readable: int  # the model can read the ids below this
    saved: SavedEncoder | None  # None if it is of no library that we know

    @staticmethod
    def of(
        tokenizer: PreTrainedTokenizerBase, vocab: Sequence[bytes], readable: int
    ) -> TokenizerFacts:
        saved = SavedEncoder.of(tokenizer)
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


class Index:
    """A vocabulary, as the matchers of all grammars share it. Making one takes up to a second.

    llguidance is also given *virtual* tokens, which only a matcher can feed it. Their ids are past
    the bytes of a mask that hold the model's tokens.
    """

    def __init__(self, vocab: Sequence[bytes], facts: TokenizerFacts) -> None:
        self.mask_size = -(-len(vocab) // 8)  # in bytes
        # llguidance never allows a token that has no bytes.
        tokens = [bytes(token) for token in vocab[: facts.readable]]
        tokens += [b""] * (8 * self.mask_size - len(tokens))
        self.special_ids = facts.special_ids
        self.texts = tokens.copy()  # by id. A token that is no text has b"".
        for i in facts.special_ids:
            self.texts[i] = b""
        self.speller = Speller(self.texts, facts.saved.load(self.texts) if facts.saved else None)

        end = len(tokens)  # each call has its own end tokens, so llguidance gets one of no model
        self.unnamed = end + 1  # a special token that no grammar names
        tokens += b"<|none|>", b"<|unnamed|>"
        self.marks = range(len(tokens), len(tokens) + MAX_BUDGETS)  # each stands for a free text
        tokens += [mark_name(number + 1).encode() for number in range(MAX_BUDGETS)]
        special = [*facts.special_ids, *range(end, len(tokens))]
        self.byte_ids = list(range(len(tokens), len(tokens) + 256))
        tokens += [bytes([byte]) if byte != SPECIAL else b"" for byte in range(256)]
        wrapper = llguidance.TokenizerWrapper(_Tokens(tokens, end, special, self.byte_ids))
        slices = llguidance.LLTokenizer.general_slices()
        self.trie = llguidance.LLTokenizer(wrapper, slices=[*slices, _SHORT_TOKENS])

    def in_bytes(self, text: bytes) -> list[int]:
        """A text in virtual tokens, one for each byte."""
        return list(map(self.byte_ids.__getitem__, text))


class _Tokens(msgspec.Struct):
    """A tokenizer as llguidance takes it."""

    tokens: list[bytes]
    eos_token_id: int
    special_token_ids: list[int]
    byte_ids: list[int]
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return [self.byte_ids[byte] for byte in text]
