"""Reading a tokenizer's whole vocabulary as bytes and as text."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

from ._spelling import (
    SENTENCEPIECE,
    Spelling,
    SpellingError,
    byte_level_piece,
    find_spellings,
    mistral_tokenizer,
    without_alias,
)
from ._token import Token

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_FALLBACKS: dict[str, Callable[[bytes, str], str]] = {
    "tokenizer": lambda content, piece: piece,
    "latin1": lambda content, piece: content.decode("latin-1"),
    "replace": lambda content, piece: content.decode(errors="replace"),
}

# Characters of one to four bytes that no case folding or Unicode normalisation alters.
_PROBE_WORDS = ("the", "quizzical", "fox", "søker", "мир", "日本語", "🙂", "again")


def decode_vocab(
    tokenizer: PreTrainedTokenizerBase, byte2str_fallback: str = "tokenizer"
) -> tuple[list[Token], list[str]]:
    """Return the bytes and the text of every token, indexed by token id.

    Both lists have `len(tokenizer)` entries, unless the ids have gaps. They then run to the
    largest id, and a missing id `n` reads `<|unused_n|>`. No entry is empty.

    A token's bytes are those that it adds to a text. For SentencePiece, `▁` is a space and `<0xNN>`
    is that byte, in added tokens too. Other added or special tokens are their text in UTF-8.

    Args:
        tokenizer: A transformers tokenizer. It is not modified.
        byte2str_fallback: The text of a token that is not valid UTF-8 by itself. `"tokenizer"`
            gives the tokenizer's own piece, `"latin1"` decodes the bytes as Latin-1, and
            `"replace"` substitutes U+FFFD.

    Returns:
        The pair `(byte_vocab, str_vocab)`.

    Raises:
        ValueError: If `byte2str_fallback` is unknown, or the tokenizer's pieces do not
            determine their bytes, as with WordPiece.
    """
    if byte2str_fallback not in _FALLBACKS:
        raise ValueError(
            f"byte2str_fallback must be one of {list(_FALLBACKS)}, got {byte2str_fallback!r}"
        )
    fallback = _FALLBACKS[byte2str_fallback]

    try:
        spellings = find_spellings(tokenizer)
        pieces, added = _read_pieces(tokenizer)
        _check_vocabulary(tokenizer, spellings, pieces)
        contents = _spell(tokenizer, spellings, pieces, added)
    except SpellingError as error:
        name = getattr(tokenizer, "name_or_path", None) or type(tokenizer).__name__
        raise ValueError(
            f"Could not decode byte representation of the tokens of {name}: {error}"
        ) from error

    str_vocab = []
    for content, piece in zip(contents, pieces, strict=True):
        try:
            str_vocab.append(content.decode())
        except UnicodeDecodeError:
            str_vocab.append(fallback(content, piece))
    return [Token(i, content) for i, content in enumerate(contents)], str_vocab


def _check_vocabulary(
    tokenizer: PreTrainedTokenizerBase, spellings: list[Spelling], pieces: list[str]
) -> None:
    """Refuse the two kinds of tokenizer that transformers builds wrongly and without an error."""
    special = set(getattr(tokenizer, "all_special_ids", ()))
    size = getattr(tokenizer, "vocab_size", len(pieces))  # without the added tokens
    if all(i in special or pieces[i] == "\u2581" for i in range(size)):
        raise SpellingError(
            "it has only special tokens, as when a model was saved with no tokenizer files; "
            "add them with the tokenizer's save_pretrained"
        )
    alphabet = set(byte_level_piece(bytes(range(0x80))))
    if spellings == [SENTENCEPIECE] and alphabet <= set(pieces) and "\u2581" not in pieces:
        raise SpellingError(
            f"its pieces are byte-level, but transformers reads them as {type(tokenizer).__name__}"
            "'s, which drops spaces. In a local copy of tokenizer_config.json, set tokenizer_class "
            "to 'PreTrainedTokenizerFast', or load the tokenizer with that class yourself"
        )


def _spell(
    tokenizer: PreTrainedTokenizerBase,
    spellings: list[Spelling],
    pieces: list[str],
    added: set[int],
) -> list[bytes]:
    """Each piece's bytes, by the first spelling under which a sample text survives."""
    errors: list[SpellingError] = []
    for spelling in spellings:
        try:
            contents = [
                spelling.added(piece) if i in added else spelling.ordinary(piece)
                for i, piece in enumerate(pieces)
            ]
            text = _probe_text(contents, added)
            _check_round_trip(tokenizer, contents, text)
        except SpellingError as error:
            errors.append(error)
        else:
            if text or not errors:  # an empty text is no evidence for a second guess
                return contents
    raise errors[0]


def _read_mistral_pieces(
    tokenizer: PreTrainedTokenizerBase, mistral: Any
) -> tuple[list[str], set[int]]:
    """`_read_pieces` for mistral-common, whose `get_vocab` merges the parts of characters."""
    special = set(tokenizer.all_special_ids)

    def piece(i: int) -> str:
        if i in special or not hasattr(mistral, "id_to_byte_piece"):
            return str(mistral.id_to_piece(i))
        return byte_level_piece(mistral.id_to_byte_piece(i))

    return [piece(i) or f"<|unused_{i}|>" for i in range(len(tokenizer))], special


def _read_pieces(tokenizer: PreTrainedTokenizerBase) -> tuple[list[str], set[int]]:
    """Return the piece for each id, and the ids of added tokens."""
    if (mistral := mistral_tokenizer(tokenizer)) is not None:
        return _read_mistral_pieces(tokenizer, mistral)
    by_id = {  # tokenizers built on tiktoken may list bytes
        i: byte_level_piece(piece) if isinstance(piece, bytes) else piece
        for piece, i in tokenizer.get_vocab().items()
    }
    added = {i: str(token) for i, token in tokenizer.added_tokens_decoder.items()}
    by_id |= added
    backend = getattr(tokenizer, "backend_tokenizer", None)

    def unlisted(i: int) -> str:
        # `get_vocab` lists only one of two ids that share a piece.
        return (backend is not None and backend.id_to_token(i)) or f"<|unused_{i}|>"

    size = max(len(tokenizer), max(by_id, default=-1) + 1)
    return [without_alias(by_id.get(i) or unlisted(i)) for i in range(size)], set(added)


def _check_round_trip(tokenizer: PreTrainedTokenizerBase, contents: list[bytes], text: str) -> None:
    """Check that the tokens of a sample text join up to that text."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        ids, truncated = tokenizer.encode(text, add_special_tokens=False), False
    else:
        # `tokenizer.encode` would reset the backend's padding and truncation.
        encoding = backend.encode(text, add_special_tokens=False)
        ids = [i for i, real in zip(encoding.ids, encoding.attention_mask, strict=True) if real]
        truncated = backend.truncation is not None
    joined = b"".join(contents[i] for i in ids).strip(b" ")
    if joined != text.encode() and not (truncated and joined in text.encode()):
        raise SpellingError(f"the text {text!r} comes back as {joined!r}")


def _probe_text(contents: list[bytes], added: Collection[int]) -> str:
    """Return sample text that needs neither the unknown token nor an added one."""
    known = set(contents)

    def spellable(char: str) -> bool:
        return char.encode() in known or all(bytes([byte]) in known for byte in char.encode())

    words = ("".join(filter(spellable, word)) for word in _PROBE_WORDS)
    return " ".join(
        word for word in words if word and not any(contents[i] in word.encode() for i in added)
    )
