"""llama.cpp's own tokenizer for a file."""

import dataclasses
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import llama_cpp

from .._checkpoints.gguf.header import Entry, string_array, without_tensors
from .._checkpoints.gguf.vocabulary import FILL_IN_ROLES, TOKENS_KEY, TokenKind, Vocabulary
from ._model_handle import ModelHandle

_KINDS = {
    llama_cpp.LLAMA_TOKEN_ATTR_CONTROL: TokenKind.CONTROL,
    llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN: TokenKind.UNKNOWN,
    llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED: TokenKind.USER_DEFINED,
    llama_cpp.LLAMA_TOKEN_ATTR_UNUSED: TokenKind.UNUSED,
}
_ROLES = ("pad", "sep", "mask", *FILL_IN_ROLES, "eot", "bos", "eos")


class OwnTokenizer:
    """The tokenizer of a loaded model. It may be used until the model is closed.

    Attributes:
        vocabulary: The file's, with the kinds and roles that llama.cpp infers from tokens' text.
        end_ids: The tokens that end a generation.
    """

    def __init__(self, model: ModelHandle, stated: Vocabulary) -> None:
        self._model = model
        self._vocab = vocab = llama_cpp.llama_model_get_vocab(model.pointer)
        ids = range(len(stated.tokens))
        attributes = [llama_cpp.llama_vocab_get_attr(vocab, i) for i in ids]
        kinds = {found: _kind(found) for found in set(attributes)}
        roles = {role: getattr(llama_cpp, f"llama_vocab_{role}")(vocab) for role in _ROLES}
        self.vocabulary = dataclasses.replace(
            stated,
            kinds=[kinds[found] for found in attributes],
            roles=stated.roles | {role: token for role, token in roles.items() if token in ids},
            adds_bos=llama_cpp.llama_vocab_get_add_bos(vocab),
            adds_eos=llama_cpp.llama_vocab_get_add_eos(vocab),
            strips={i for i in ids if attributes[i] & llama_cpp.LLAMA_TOKEN_ATTR_RSTRIP},
        )
        ends = {i for i in ids if llama_cpp.llama_vocab_is_eog(vocab, i)}
        ends = self.vocabulary.without_guessed_end(ends)
        self.end_ids = sorted(ends | {i for i, twin in stated.repeats().items() if twin in ends})

    @classmethod
    def from_copy(cls, entries: Mapping[str, Entry], stated: Vocabulary, path: Path) -> Self:
        """Load a copy of a file's vocabulary in which the hidden tokens are renamed."""
        tokens = list(stated.tokens)
        for token in stated.hidden_ids():
            tokens[token] = b"[HIDDEN_%d]" % token
        kept = {key: entry for key, entry in entries.items() if not key.startswith("split.")}
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, "vocabulary.gguf")
            copy.write_bytes(without_tensors(kept | {TOKENS_KEY: string_array(tokens)}))
            return cls(ModelHandle([copy], path, {}, vocab_only=True), stated)

    def encode(self, text: str) -> list[int]:
        """A text's tokens, with special ones matched but none added.

        llama.cpp ends the process if SentencePiece has no token for a character or for its bytes.
        """
        data = text.encode()
        ids = (llama_cpp.llama_token * (6 * len(data)))()
        count = llama_cpp.llama_tokenize(self._vocab, data, len(data), ids, len(ids), False, True)
        return list(ids[:count])


def _kind(attributes: int) -> TokenKind:
    return next((kind for flag, kind in _KINDS.items() if attributes & flag), TokenKind.NORMAL)
