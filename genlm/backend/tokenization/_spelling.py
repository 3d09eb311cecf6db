"""How each family of tokenizers spells bytes in its pieces."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_SPACE_MARK = "\u2581"
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_ALIAS_MARK = "\ufdd0"  # Unicode keeps it for a program's own use
ALIAS_PATTERN = f"{_ALIAS_MARK}[0-9]+$"


class SpellingError(ValueError):
    """A tokenizer's pieces do not determine their bytes."""


class Spelling(NamedTuple):
    """The functions from a piece to its bytes, for ordinary and for added tokens."""

    ordinary: Callable[[str], bytes]
    added: Callable[[str], bytes]


def find_spellings(tokenizer: PreTrainedTokenizerBase) -> list[Spelling]:
    """The spelling that the tokenizer's decoder declares, or else those to try in turn."""
    if (mistral := mistral_tokenizer(tokenizer)) is not None:
        return [_BYTE_LEVEL if hasattr(mistral, "id_to_byte_piece") else SENTENCEPIECE]
    backend = getattr(tokenizer, "backend_tokenizer", None)
    decoder = getattr(backend, "decoder", None)
    steps = set() if decoder is None else set(_step_names(json.loads(decoder.__getstate__())))
    only_sp_model = not steps and getattr(tokenizer, "sp_model", None) is not None
    if only_sp_model or steps & {"ByteFallback", "Metaspace"}:
        return [SENTENCEPIECE]
    if "ByteLevel" in steps:
        return [Spelling(_byte_level_or_literal, str.encode)]
    if not steps:
        return [_BYTE_LEVEL, SENTENCEPIECE, Spelling(_one_character_per_byte, str.encode)]
    if steps <= {"Fuse", "Strip"}:
        return [Spelling(str.encode, str.encode)]
    raise SpellingError(
        f"its decoder ({', '.join(sorted(steps))}) is neither byte-level nor SentencePiece"
    )


def mistral_tokenizer(tokenizer: PreTrainedTokenizerBase) -> Any:
    """The mistral-common tokenizer behind transformers' `MistralCommonBackend`, or `None`."""
    instruct = getattr(getattr(tokenizer, "tokenizer", None), "instruct_tokenizer", None)
    return getattr(instruct, "tokenizer", None)


def byte_level_piece(content: bytes) -> str:
    """How a byte-level tokenizer spells these bytes."""
    return content.decode("latin-1").translate(_FROM_LATIN1)


def alias_piece(piece: str, token_id: int) -> str:
    """Another piece with the same bytes, since BPE can give a piece only one id.

    The tokenizer's decoder must remove `ALIAS_PATTERN`.
    """
    return f"{piece}{_ALIAS_MARK}{token_id}"


def without_alias(piece: str) -> str:
    return re.sub(ALIAS_PATTERN, "", piece) if _ALIAS_MARK in piece else piece


def _step_names(decoder: dict[str, Any]) -> Iterator[str]:
    if decoder["type"] == "Sequence":
        for step in decoder["decoders"]:
            yield from _step_names(step)
    elif [*decoder.get("pattern", {}).values()] == [_SPACE_MARK] and decoder["content"] == " ":
        yield "Metaspace"
    else:
        yield decoder["type"]


def _sentencepiece(piece: str) -> bytes:
    if match := _BYTE_PIECE.fullmatch(piece):
        return bytes.fromhex(match[1])
    return piece.replace(_SPACE_MARK, " ").encode()


def _byte_level_table() -> dict[int, int]:
    # GPT-2 writes visible Latin-1 bytes as themselves, and the others as U+0100 onwards.
    hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    table = {0x100 + rank: byte for rank, byte in enumerate(hidden)}
    return table | dict.fromkeys(hidden, 0xFFFD)  # not in the alphabet, so must not encode


_TO_LATIN1 = _byte_level_table()
_FROM_LATIN1 = {byte: char for char, byte in _TO_LATIN1.items() if char >= 0x100}


def _byte_level(piece: str) -> bytes:
    try:
        return piece.translate(_TO_LATIN1).encode("latin-1")
    except UnicodeEncodeError:
        raise SpellingError(f"the piece {piece!r} is not in the byte-level alphabet") from None


def _byte_level_or_literal(piece: str) -> bytes:
    # The ByteLevel decoder passes such pieces through unchanged.
    try:
        return _byte_level(piece)
    except SpellingError:
        return piece.encode()


def _one_character_per_byte(piece: str) -> bytes:
    """ByT5's spelling."""
    try:
        return piece.encode("latin-1")
    except UnicodeEncodeError:
        raise SpellingError(f"the piece {piece!r} is not made of bytes") from None


_BYTE_LEVEL = Spelling(_byte_level, str.encode)
# Added tokens too: Gemma's runs of spaces are added tokens spelled with the mark.
SENTENCEPIECE = Spelling(_sentencepiece, _sentencepiece)
