"""Every text that ends in "stop" is valid, by other libraries' judgement, with any tokenizer."""

import math
import random
import re

import pytest
import torch
from tokenizers import normalizers
from transformers import AutoTokenizer, ByT5Tokenizer

from genlm.backend import Grammar
from genlm.backend.llm import CustomLM

from ..support import GPT2, make_tokenizer, pinned
from ..support.matchers import tekken
from ..support.small_tokenizers import byte_fallback, byte_level, metaspace

ATOMS = ["a", "the", "é", "日本", "🙂", r"\.", "/", '"', r"\\", ".", "[a-f]", "[^a-z]", "[à-ÿ]"]
ATOMS += [r"\d", r"\w", r"\s", r"\D", r"\W", r"\S", r"[^\w]", r"[\d-]", r"[^\W\d]", r"\n"]
ATOMS += ['[^"]', r"[^/\\]", r"[\x00-\x1f]", r'[^"\n]']
WORDS = [
    "",
    "a",
    "ab",
    "é",
    "日本",
    "🙂",
    'a"b',
    "a\\b",
    "a\nb",
    "a/b",
    "<|end|>",
    "a b",
    "#",
    "[&&~~",
]


class Uniform(CustomLM):
    def compute_logits(self, contexts):
        return torch.zeros(len(contexts), len(self.byte_vocab))


@pytest.fixture(scope="module")
def uniform():
    with Uniform(make_tokenizer()) as lm:
        yield lm


def random_pattern(rng, depth=3):
    kind = rng.choice(["atom", "row", "row", "either", "repeat"]) if depth else "atom"
    if kind == "atom":
        return rng.choice(ATOMS)
    a, b = (random_pattern(rng, depth - 1) for _ in range(2))
    count = rng.choice(["?", "*", "+", "{2}", "{0,3}"])
    return {"row": a + b, "either": f"({a}|{b})", "repeat": f"({a}){count}"}[kind]


def ended_texts(lm, grammar, seed):
    closers = {i: 3.0 for i, text in enumerate(lm.str_vocab) if text in '"]}'} | {0: 2.0}
    batch = lm.batch_generate_sync([[1]] * 12, 60, grammar=grammar, logit_bias=closers, seed=seed)
    assert all(made.finish_reason != "dead" for made in batch)
    for made in batch:
        if made.finish_reason == "stop":
            assert made.text.encode() == b"".join(lm.byte_vocab[i] for i in made.token_ids[:-1])
            yield made.text


def test_random_patterns(uniform):
    texts = []
    for seed in range(120):
        pattern = random_pattern(random.Random(seed))
        for text in ended_texts(uniform, Grammar.regex(pattern), seed):
            assert re.fullmatch(pattern, text), (pattern, text)
            texts.append(text)
    assert len(texts) > 1000 and sum(not text.isascii() for text in texts) > 300


def test_a_choice_is_its_strings_and_no_others(uniform):
    assert set(ended_texts(uniform, Grammar.choice(WORDS[-3:]), 0)) == set(WORDS[-3:])
    assert all(Grammar.choice(WORDS).accepts(word) for word in WORDS)
    assert not Grammar.choice(["a.c", "a|b"]).accepts("abc")


def test_a_huge_bias_on_a_masked_token_leaves_the_others_as_they_were(uniform):
    a, b = map(uniform.str_vocab.index, "ab")
    drawn = uniform.sample_next_sync([1], [a, b], seed=0, logit_bias={0: 1e9, a: 20})
    assert (drawn.token_id, drawn.logprob) == (a, pytest.approx(0, abs=1e-4))


def test_a_forced_token_that_the_model_rules_out_is_a_dead_end():
    class NoTwo(Uniform):
        def compute_logits(self, contexts):
            two = torch.tensor([self.str_vocab.index("2")])
            return super().compute_logits(contexts).index_fill(1, two, -math.inf)

    with NoTwo(make_tokenizer()) as lm:
        made = lm.generate_sync([1], 9, grammar=Grammar.regex("123[45]"))
        assert (made.text, made.finish_reason, made.log_weight) == ("1", "dead", -math.inf)


def test_special_tokens_are_no_text_unless_a_grammar_names_them():
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<think>", "plain"])
    think, plain = tokenizer.convert_tokens_to_ids(["<think>", "plain"])
    with Uniform(tokenizer) as lm:
        anything, bias = Grammar.regex(".{20}"), {0: 99, think: 99, plain: 50}
        assert lm.generate_sync([1], 4, grammar=anything, logit_bias=bias).token_ids == [plain] * 4
        made = lm.generate_sync(
            [1], 99, grammar=Grammar.token("<think>") + Grammar.choice(["<think>"])
        )
        assert made.text == "<think>" * 2 and made.token_ids.count(think) == 1
        assert (
            lm.generate_sync([1], 9, grammar=Grammar.lark("start: <[502]>")).finish_reason == "dead"
        )


def with_a_space_in_front(_):
    tokenizer = byte_fallback()
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.backend_tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.backend_tokenizer.enable_truncation(2)
    return tokenizer


@pytest.mark.parametrize(
    "make",
    [
        lambda _: byte_level(),
        lambda _: byte_fallback(),
        with_a_space_in_front,
        lambda _: ByT5Tokenizer(),
        pytest.param(tekken, marks=pytest.mark.slow),
    ],
)
def test_each_kind_of_tokenizer(make, tmp_path):
    pattern = "the (quick|naïve) fox\n\t日本語 🙂  [0-9é]{2}"
    with Uniform(make(tmp_path)) as lm:
        end = lm.byte_vocab.index(b"~")
        batch = lm.batch_generate_sync([[5]] * 8, 99, grammar=Grammar.regex(pattern), stop_ids=end)
        assert all(m.finish_reason == "stop" and re.fullmatch(pattern, m.text) for m in batch)


def test_forced_text_gets_the_tokenizers_own_tokens():
    text = "a café by the naïve sea, unhappily."
    gpt2 = AutoTokenizer.from_pretrained(pinned(GPT2))
    for tokenizer, plain in (gpt2, gpt2), (with_a_space_in_front(None), byte_fallback()):
        with Uniform(tokenizer) as lm:
            made = lm.generate_sync([1], 99, grammar=Grammar.choice([text]), stop_ids=[])
            assert made.token_ids == plain.encode(text)


def test_text_that_no_token_spells_is_a_dead_end():
    with Uniform(metaspace()) as lm:
        made = lm.generate_sync([1], 99, grammar=Grammar.choice(["the fox 日 dog"]), stop_ids=0)
        assert (made.text, made.finish_reason) == ("the fox ", "dead")
