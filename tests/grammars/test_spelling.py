"""The tokenizer's own spelling of a grammar's text is never banned, and forced runs stay long."""

import functools
import json
import os
import random

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer

from genlm.backend.llm._grammars import cursor, matcher
from genlm.backend.llm._grammars.matcher import Matcher

from ..support import GPT2, SMOLLM, make_tokenizer, pinned
from ..support.matchers import ids_in, index_of, mistral, source_of, tekken
from ..support.small_tokenizers import byte_fallback, byte_level, metaspace, wrap

PIECES = (
    "the quick brown fox lazy dog café naïve sea un happi ly ness Answer JSON a e s t l I".split()
)
PIECES += [*"     \n\n\n\t'''\"\".,:{}-=0123", "  ", "\r\n", "'ll", "'re", "'s", "000", "12345"]
PIECES += [
    "日本",
    "語",
    "の",
    "です",
    "🙂",
    "🙃",
    "é",
    "è",
    "Привет",
    "\u00a0",
    '": "',
    '", "',
    "====",
]
FREE = ["(?s:.*)", "(?s:.{%d})"]


def random_text(rng, pieces):
    return "".join(rng.choices(pieces, k=rng.randint(1, 9)))


def in_words(pattern, **options):
    """A small byte-level tokenizer that has learnt the pieces, and splits words by a pattern."""
    backend = Tokenizer(models.BPE(**options))
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    rng, alphabet = random.Random(0), pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([random_text(rng, PIECES) for _ in range(2000)], trainer)
    return wrap(backend)


def with_a_space_in_front():
    tokenizer = byte_fallback()
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.backend_tokenizer.normalizer = normalizers.Sequence(steps)
    return tokenizer


WORDS = r"(?i:'s|'t|'re|'ll)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
TOKENIZERS = {
    "gpt2": lambda _: AutoTokenizer.from_pretrained(pinned(GPT2)),
    "SmolLM2": lambda _: AutoTokenizer.from_pretrained(pinned(SMOLLM)),
    "tekken": tekken,
    "sentencepiece": lambda folder: mistral(folder, "tokenizer.model.v1", "tokenizer.model.v1"),
    "byte_level": lambda _: byte_level(),
    "metaspace": lambda _: metaspace(),
    "byte_fallback": lambda _: byte_fallback(),
    "a space in front": lambda _: with_a_space_in_front(),
    "digits in threes": lambda _: in_words(WORDS % r"\p{N}{1,3}", ignore_merges=True),
    "from the right": lambda _: in_words(WORDS % r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"),
    "no words": lambda _: in_words(None),
}


def exactly(text):
    return "".join(f"\\x{{{ord(char):x}}}" for char in text)


def pattern_around(rng, text, pieces):
    """A pattern that matches a text, forces parts of it, and leaves choices in the others."""
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randint(1, 4)))
    pattern = ""
    for i, (start, end) in enumerate(
        zip([0, *cuts], [*cuts, len(text)], strict=True), rng.randrange(2)
    ):
        part = text[start:end]
        neighbour = "".join(chr(ord(char) ^ 1) for char in part[:1])  # its first bytes are the same
        choices = [f"(?s:.{{{len(part)}}})"]
        choices += [
            f"({exactly(part)}|{exactly(x)})" for x in (random_text(rng, pieces), neighbour)
        ]
        pattern += rng.choice(choices) if i % 2 else exactly(part)
    return pattern


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.slow) if n == "tekken" else n for n in TOKENIZERS]
)
def test_the_usual_spelling_is_allowed(name, tmp_path):
    tokenizer, rng = TOKENIZERS[name](tmp_path), random.Random(name)
    index, forced, tried = index_of(tokenizer), 0, 0
    encode = functools.partial(tokenizer.encode, add_special_tokens=False)
    pieces = [piece for piece in PIECES if all(index.texts[i] for i in encode(piece))]
    for _ in range(int(os.environ.get("N", 150))):
        ids = encode(random_text(rng, pieces))
        text = b"".join(index.texts[i] for i in ids).decode()  # with any space in front
        pattern = pattern_around(rng, text, pieces)
        at = Matcher(index, source_of(f"start: /{pattern}/"))
        for i, token in enumerate(ids):
            is_allowed = at.mask()[token >> 3] >> (token & 7) & 1
            assert is_allowed and at.forced in (None, token), (text, i, pattern)
            forced, tried = forced + (at.forced is not None), tried + 1
            assert at.take(token)
        assert at.is_complete
    print(name, forced / tried)
    assert forced > tried / 6
