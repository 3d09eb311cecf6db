"""Carries a tokenizer's way of splitting text to whichever process the engine runs in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal

import msgspec
import tokenizers

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Encode = Callable[[str], list[int]]  # adds no special tokens, and takes their names as text


class SavedEncoder(msgspec.Struct, frozen=True):
    """What the tokenizer's library needs to encode text as the tokenizer does."""

    library: Literal["tokenizers", "sentencepiece", "tiktoken"]
    data: bytes  # its tokenizer.json, its model, or the pattern that splits a text into words

    @staticmethod
    def of(tokenizer: PreTrainedTokenizerBase) -> SavedEncoder | None:
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if isinstance(backend, tokenizers.Tokenizer):
            return SavedEncoder("tokenizers", backend.to_str().encode())
        # mistral-common and tokenizers with code of their own hold the library's object.
        mistral = getattr(getattr(tokenizer, "tokenizer", None), "instruct_tokenizer", None)
        for held in vars(mistral.tokenizer if mistral else tokenizer).values():
            library = type(held).__module__.partition(".")[0]
            if library == "sentencepiece" and hasattr(held, "serialized_model_proto"):
                return SavedEncoder("sentencepiece", held.serialized_model_proto())
            if library == "tiktoken" and hasattr(held, "_pat_str"):
                return SavedEncoder("tiktoken", held._pat_str.encode())
        return None

    def load(self, texts: Sequence[bytes]) -> Encode:
        """The encoder, given each token's bytes by id, with b"" for those that are no text."""
        if self.library == "tokenizers":
            return _load_tokenizers(self.data.decode())
        ids = {text: i for i, text in enumerate(texts) if text}
        if self.library == "sentencepiece":
            return _load_sentencepiece(self.data, ids)
        return _load_tiktoken(self.data.decode(), ids)


def _load_tokenizers(saved: str) -> Encode:
    tokenizer = tokenizers.Tokenizer.from_str(saved)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout = None
    return lambda text: tokenizer.encode(text, add_special_tokens=False).ids


def _load_sentencepiece(saved: bytes, ids: dict[bytes, int]) -> Encode:
    import sentencepiece

    model = sentencepiece.SentencePieceProcessor(model_proto=saved)

    def text_of(i: int) -> bytes:
        piece = model.id_to_piece(i)
        return bytes.fromhex(piece[3:5]) if model.is_byte(i) else piece.replace("▁", " ").encode()

    # A tokenizer may number the pieces differently. A byte's piece precedes its twin in `ids`.
    own = [ids.get(text_of(i), -1) for i in range(model.get_piece_size())]
    return lambda text: [own[i] for i in model.encode(text)]


def _load_tiktoken(pattern: str, ids: dict[bytes, int]) -> Encode:
    import tiktoken

    # Ids are in the order of the merges. tiktoken needs every byte, which the model may not read.
    first_free = max(ids.values()) + 1
    ranks = {bytes([byte]): first_free + byte for byte in range(256)} | ids
    encoding = tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    return encoding.encode_ordinary
