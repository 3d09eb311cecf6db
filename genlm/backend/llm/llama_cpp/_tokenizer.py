"""Gets a Hugging Face tokenizer for a GGUF file, and checks it against llama.cpp's own."""

import os
import random
import warnings
from collections.abc import Iterator
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from .._checkpoints.gguf.tokenizer import build_tokenizer
from .._checkpoints.gguf.vocabulary import MATCHED_WHOLE, Vocabulary
from .._checkpoints.locating import load_tokenizer
from ._own_tokenizer import OwnTokenizer
from ._sample_texts import sample_texts

_REMEDY = "give the original model's name or tokenizer as the option tokenizer"
_MIN_AGREEMENT = 0.95  # converters respell a few tokens, such as runs of spaces
_SAMPLED_TOKENS = 2500  # so a small vocabulary is tried whole


def get_tokenizer(
    path: Path, own: OwnTokenizer, given: PreTrainedTokenizerBase | str | os.PathLike[str] | None
) -> PreTrainedTokenizerBase:
    """`given` is a tokenizer, the name of one, or None to build one from the file."""
    if given is not None:
        tokenizer = load_tokenizer(given) if isinstance(given, str | os.PathLike) else given
        _check_ids(tokenizer, path, own.vocabulary)
        return tokenizer
    tokenizer = build_tokenizer(own.vocabulary, path, _REMEDY)
    if (text := min(_differences(tokenizer, own), key=len, default=None)) is not None:
        warnings.warn(
            f"the tokenizer built from {str(path)!r} splits some text otherwise than llama.cpp "
            f"does, such as {text!r}; {_REMEDY}",
            stacklevel=4,
        )
    return tokenizer


def _differences(tokenizer: PreTrainedTokenizerBase, own: OwnTokenizer) -> Iterator[str]:
    """The sample texts that the two encode differently."""
    backend, vocabulary = tokenizer.backend_tokenizer, own.vocabulary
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
            if not can_spell("\u2581"):
                return
            text = "".join(char for char in text if char == " " or can_spell(char))
        if backend.encode(text, add_special_tokens=False).ids != own.encode(text):
            yield text


def _check_ids(tokenizer: PreTrainedTokenizerBase, path: Path, vocabulary: Vocabulary) -> None:
    count = min(len(tokenizer), len(vocabulary.tokens))
    pieces = (token.decode(errors="replace") for token in vocabulary.tokens)
    pairs = zip(tokenizer.convert_ids_to_tokens(range(count)), pieces, strict=False)
    different = [(i, ours, its) for i, (ours, its) in enumerate(pairs) if ours != its]
    if len(different) > (1 - _MIN_AGREEMENT) * count:
        index, ours, its = different[0]
        raise ValueError(
            f"the tokenizer does not belong to {str(path)!r}: {len(different)} ids differ, such as "
            f"{index}, which is {ours!r} in the tokenizer and {its!r} in the file; {_REMEDY}"
        )
