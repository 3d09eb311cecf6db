"""Which tokens a word has, under each kind of tokenizer."""

import math

import pytest
import torch
from transformers import ByT5Tokenizer, LlamaTokenizer

from genlm.backend import load_model_by_name
from genlm.backend.llm import AsyncTransformer, CustomLM, MockAsyncLM
from genlm.backend.words import Word, word_surprisals, word_surprisals_sync

from .support import GPT2, MockOracle, Oracle, load_plain, pinned, small_tokenizers
from .support.models import build, tokenizer
from .support.research import TEXT, assert_words

TEXTS = [TEXT, TEXT.strip(), "the", "\n the\r\nlazy   dog 12", "é"]


def sentencepiece():
    """As Llama 2's: it puts a space first, and spells what it lacks in bytes."""
    pieces = ["<unk>", "<s>", "</s>", *small_tokenizers.BYTE_PIECES, *"▁thelazyé"]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "▁"), ("▁", "l"), ("a", "z")]
    pieces += map("".join, merges)
    return LlamaTokenizer({piece: i for i, piece in enumerate(pieces)}, merges)


class Fixed(CustomLM):
    """Gives each token the same probability after any context."""

    def __init__(self, probabilities):
        vocabulary = small_tokenizers.byte_level()
        vocabulary.add_special_tokens({"eos_token": "</s>"})
        vocabulary.add_tokens([".\n", "of the", " a"])
        super().__init__(vocabulary)
        self.row = torch.zeros(len(self.byte_vocab))
        for text, probability in probabilities.items():
            self.row[self.str_vocab.index(text)] = probability

    def compute_logits(self, contexts):
        return self.row.log().expand(len(contexts), -1)


@pytest.mark.parametrize("make", [tokenizer, sentencepiece, ByT5Tokenizer])
def test_against_a_plain_forward_pass(make):
    model = build(eos_token_id=make().eos_token_id)
    with AsyncTransformer(model, make(), max_context_length=24) as lm:
        for text in TEXTS:
            assert_words(lm, Oracle(model, len(lm.byte_vocab)), text, stride=7)


def test_a_real_model():
    with load_model_by_name(pinned(GPT2), "hf") as lm:
        assert_words(lm, Oracle(load_plain(pinned(GPT2)), 50257), TEXT)


async def test_values_worked_out_by_hand():
    chances = {"a": 0.2, " a": 0.1, " ": 0.05, "</s>": 0.1, ".\n": 0.25, "of the": 0.3}
    with Fixed(chances) as lm:  # a boundary has 0.25

        async def probabilities(text, correct=True):
            words = await word_surprisals(lm, text, correct)
            return pytest.approx([math.exp(-word.surprisal) for word in words], rel=1e-5)

        assert await probabilities("a a  a", False) == [0.2, 0.1, 0.05 * 0.1]
        assert await probabilities("a a  a") == [0.2 * 0.25, 0.1, 0.05 * 0.1]
        assert await probabilities("a.\na a.\n") == [0.2 * 0.25, 0.2 * 0.25, 0.1 / 0.25 * 0.25]
        assert await probabilities("of the", False) == [0.3, 1]
        assert await probabilities("a z a") == [0.2 * 0.25, 0, 0.1]


def test_no_words_and_bad_input():
    with MockAsyncLM(tokenizer(), max_context_length=8) as lm:
        assert word_surprisals_sync(lm, "") == word_surprisals_sync(lm, " \n ") == []
        (word,) = word_surprisals_sync(lm, " e ", correct=False)
        assert word == Word("e", 1, 2, word.surprisal)
        assert_words(lm, MockOracle(lm), "e")
        with pytest.raises(TypeError, match="must be a string"):
            word_surprisals_sync(lm, [1, 2])
        with pytest.raises(ValueError, match="surrogates"):
            word_surprisals_sync(lm, "a \ud800")
        with pytest.raises(ValueError, match="give a stride"):
            word_surprisals_sync(lm, TEXT)
    with MockAsyncLM(small_tokenizers.byte_level()) as lm, pytest.raises(ValueError, match="BOS"):
        word_surprisals_sync(lm, "a")
