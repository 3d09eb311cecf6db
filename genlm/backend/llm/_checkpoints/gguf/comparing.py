"""Checks a Hugging Face tokenizer against a GGUF file's vocabulary, and against llama.cpp's ids."""

import itertools
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from .sample_texts import sample_texts
from .vocabulary import MATCHED_WHOLE, TokenKind, Vocabulary

REMEDY = "give the original model's name or tokenizer as the option tokenizer"

_SPACE = "\u2581"
_MIN_AGREEMENT = 0.95  # converters respell a few tokens, such as runs of spaces
_SAMPLED_TOKENS = 2500  # so a small vocabulary is tried whole
_TRIED_TIES = 5000


def check_ids(tokenizer: PreTrainedTokenizerBase, vocabulary: Vocabulary, path: Path) -> None:
    """Refuse a tokenizer that is another model's."""
    count = min(len(tokenizer), len(vocabulary.tokens))
    pieces = (token.decode(errors="replace") for token in vocabulary.tokens)
    pairs = zip(tokenizer.convert_ids_to_tokens(range(count)), pieces, strict=False)
    different = [(i, ours, its) for i, (ours, its) in enumerate(pairs) if ours != its]
    if len(different) > (1 - _MIN_AGREEMENT) * count:
        index, ours, its = different[0]
        raise ValueError(
            f"the tokenizer does not belong to {str(path)!r}: {len(different)} ids differ, such as "
            f"{index}, which is {ours!r} in the tokenizer and {its!r} in the file; {REMEDY}"
        )


def differences(
    tokenizer: PreTrainedTokenizerBase, vocabulary: Vocabulary, encode: Callable[[str], list[int]]
) -> Iterator[str]:
    """The sample texts that a built tokenizer encodes otherwise than llama.cpp's `encode`."""
    backend = tokenizer.backend_tokenizer
    rng, size, kinds = random.Random(0), len(tokenizer), vocabulary.kinds
    ids = rng.sample(range(size), min(size, _SAMPLED_TOKENS))
    ordinary = [backend.id_to_token(i) for i in ids if kinds[i] not in MATCHED_WHOLE]
    # A decoder may strip the first token's space.
    texts = [backend.decoder.decode(["a", piece])[1:] for piece in ordinary]
    added = [
        token.decode()
        for token, kind in zip(vocabulary.tokens, kinds, strict=True)
        if kind in MATCHED_WHOLE
    ]

    def can_spell(char: str) -> bool:
        pieces = ([char], [f"<0x{byte:02X}>" for byte in char.encode()])
        return any(None not in map(backend.token_to_id, spelling) for spelling in pieces)

    is_sentencepiece = vocabulary.model == "llama"
    for text in sample_texts(texts, added, rng):
        if is_sentencepiece:
            if not can_spell(_SPACE):
                return
            text = "".join(char for char in text if char == " " or can_spell(char))
        if backend.encode(text, add_special_tokens=False).ids != encode(text):
            yield text


def broken_ties(tokenizer: PreTrainedTokenizerBase, vocabulary: Vocabulary) -> Iterator[str]:
    """Texts in which two SentencePiece tokens of one score compete, and the wrong one wins.

    llama.cpp takes the leftmost. A Hugging Face tokenizer can only rank one token above the other.
    """
    backend, stated = tokenizer.backend_tokenizer, vocabulary.settings.get("scores")
    ids = backend.get_vocab(with_added_tokens=False)
    scores = {piece: stated[i] if stated else 0.0 for piece, i in ids.items()}
    ordinary = sorted(p for p, i in ids.items() if vocabulary.kinds[i] == TokenKind.NORMAL)
    for text in itertools.islice(_contested(ordinary, scores), _TRIED_TIES):
        if all(char in ids for char in text):
            own = [token.value for token in backend.model.tokenize(text)]
            if own != _join_by_score(text, scores):
                yield text.replace(_SPACE, " ")


def _contested(pieces: list[str], scores: dict[str, float]) -> Iterator[str]:
    """Texts made of two overlapping pieces that have the same score, short pieces first."""
    tied = defaultdict(list)
    for piece in sorted(pieces, key=len):
        tied[scores[piece]].append(piece)
    for group in (group for group in tied.values() if len(group) > 1):
        starting = defaultdict(list)
        for piece in group:
            for cut in range(1, len(piece)):
                starting[piece[:cut]].append(piece[cut:])
        for piece in group:
            for cut in range(1, len(piece)):
                yield from (piece + rest for rest in starting.get(piece[cut:], ()))


def _join_by_score(text: str, scores: dict[str, float]) -> list[str]:
    """SentencePiece's rule: join the neighbours that make the best token, the leftmost in a tie."""
    parts = list(text)
    while joins := [
        (-scores[left + right], at)
        for at, (left, right) in enumerate(itertools.pairwise(parts))
        if left + right in scores
    ]:
        _, at = min(joins)
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return parts
