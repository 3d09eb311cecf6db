"""The tokenizer's own spelling of a grammar's text is never banned, and forced runs stay long."""

import functools
import random

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer

from genlm.backend import Grammar
from genlm.backend.llm import MockAsyncLM
from genlm.backend.llm._grammars.matcher import Matcher
from genlm.backend.llm._grammars.probing import NOTE
from genlm.backend.llm._grammars.vocabulary import Index, TokenizerFacts

from ..support import GPT2, SMOLLM, make_tokenizer, pinned
from ..support.matchers import ids_in, index_of, mistral, source_of, tekken
from ..support.small_tokenizers import CORPUS, byte_fallback, byte_level, metaspace, wrap

PIECES = [*CORPUS[0].split(), "café", "naïve", "un", "happi", "ly", "Answer", "JSON", *"aestlI"]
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


WORDS = r"(?i:'s|'t|'re|'ll)|[^\r\n\p{L}\p{N}]?\p{L}+|%s"
WORDS += r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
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
    for _ in range(100):
        ids = encode(random_text(rng, pieces))
        text = b"".join(index.texts[i] for i in ids).decode()  # with any space in front
        pattern = pattern_around(rng, text, pieces)
        at = Matcher(index, source_of(f"start: /{pattern}/{rng.choice(['', '', NOTE])}"))
        for i, token in enumerate(ids):
            is_allowed = at.mask()[token >> 3] >> (token & 7) & 1
            assert is_allowed and at.forced in (None, token), (text, i, pattern)
            forced, tried = forced + (at.forced is not None), tried + 1
            assert at.take(token)
        assert at.is_complete
    assert forced > tried * 0.4


def test_a_run_in_json_stops_only_where_a_token_may_reach_past_it():
    tokenizer = TOKENIZERS["SmolLM2"](None)
    pattern = r'\{"name": "[^"]*", "age": [1-9][0-9], "colour": "(red|green)", "t": (true|false)\}'
    at, drawn = Matcher(index_of(tokenizer), source_of(f"start: /{pattern}/")), []
    for token in tokenizer.encode('{"name": "Ann", "age": 42, "colour": "red", "t": true}'):
        drawn += [tokenizer.decode([token])] * (at.forced is None)
        assert at.take(token)
    assert drawn == [' "', "Ann", '",', "4", "2", "red", " true"]


def test_no_text_is_lost_to_a_spelling_that_leads_nowhere():
    vocab = [b"a", b"ab", b"bc", b"x"]  # the longest first token leaves "c", which none spells
    index = Index(vocab, TokenizerFacts([], len(vocab), None))
    at = Matcher(index, source_of('start: "xabc"'))
    assert at.forced == 3 and at.take(3)
    assert at.forced is None and 0 in ids_in(at.mask(), index) and at.take(0)
    assert at.forced == 2 and at.take(2) and at.is_complete


def test_a_text_whose_usual_tokens_are_banned_is_spelled_with_others():
    with MockAsyncLM(make_tokenizer()) as lm:
        letters = [lm.str_vocab.index(letter) for letter in "the"]
        assert lm.tokenizer.encode("the") != letters
        made = lm.generate_sync([1], 9, grammar=Grammar.choice(["the"]), allowed=[0, *letters])
        assert (made.token_ids, made.finish_reason) == ([*letters, 0], "stop")
        assert made.log_weight == pytest.approx(made.logprobs.sum().item(), abs=1e-4)
