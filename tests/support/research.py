"""Plain versions of strided scores and word surprisals, and a run of the calls for research."""

import copy
import itertools
import re

import pytest
import torch

from genlm.backend.words import word_surprisals_sync

from . import Oracle, assert_close, counted, tokens, with_lora

SPACES = tuple(chr(code).encode() for code in range(0x3001) if chr(code).isspace())
TEXT = " the  rain,\n\n日本 naïve\u00a0café\tin 1999 🔥!  the\u3000end \n"


def plain_rows(oracle, ids, window, stride):
    """The row after each token, from the first window that holds that token."""
    rows = []
    for start in itertools.count(0, stride):
        rows += oracle.rows(ids[start : start + window])[len(rows) - start :]
        if len(rows) == len(ids):
            return torch.stack(rows)


def plain_words(lm, oracle, text, correct, stride=None):
    """Each word's surprisal. It finds the words' tokens by their bytes, and not by offsets."""
    start, end = lm.tokenizer.bos_token_id, lm.tokenizer.eos_token_id
    ids = lm.tokenizer.encode(text, add_special_tokens=False)
    window = lm.max_context_length
    rows = plain_rows(oracle, [end if start is None else start, *ids], window, stride or window)
    ends = list(itertools.accumulate(len(lm.byte_vocab[token]) for token in ids))
    added = ends[-1] - len(text.encode())  # a space, by SentencePiece
    spaced = [i for i, piece in enumerate(lm.byte_vocab) if piece.startswith(SPACES)]
    boundary = -rows[:, [*spaced, end]].logsumexp(1)
    surprisals, first = [], 0
    for match in re.finditer(r"\S+", text):
        last = ends.index(added + len(text[: match.end()].encode())) + 1
        total = -rows[range(first, last), ids[first:last]].sum()
        if correct and ids[first] in spaced:
            total -= boundary[first]
        if correct and (not text[match.end() :].strip() or ids[last] in spaced):
            total += boundary[last]
        surprisals.append(total.item())
        first = last
    return surprisals


def assert_words(lm, oracle, text, stride=None, **options):
    for correct in (False, True):
        words = word_surprisals_sync(lm, text, correct, stride, **options)
        assert [w.text for w in words] == [text[w.start : w.end] for w in words] == text.split()
        expected = plain_words(lm, oracle, text, correct, stride)
        assert [w.surprisal for w in words] == pytest.approx(expected, abs=5 * oracle.tolerance)


def exercise_research(lm, oracle, rng):
    """A strided score, and words."""
    window = lm.max_context_length
    ids = tokens(rng, window + 30)
    rows = plain_rows(oracle, ids[:-1], window, 20)
    scores = lm.score_sync(ids[:1], ids[1:], stride=20)
    assert_close(scores, rows[range(len(rows)), ids[1:]], oracle.tolerance)
    assert_words(lm, oracle, TEXT)


def assert_takes_a_peft_model(lm, oracle, rng, targets=("q_proj", "v_proj"), **settings):
    policy = with_lora(copy.deepcopy(oracle.model), target_modules=list(targets), **settings)
    lm.add_new_lora(policy, "policy")
    context = tokens(rng, 40)
    row = lm.next_token_logprobs_sync(context, "policy")
    lm.remove_lora("policy")
    assert_close(row, Oracle(policy).row(context), oracle.tolerance)
    assert (row - oracle.row(context)).abs().max() > 10 * oracle.tolerance


def grow(lm, rng, size, length, steps=3):
    """Extend unrelated contexts in lockstep. Returns the counts."""
    contexts = [[first, *tokens(rng, length - 1)] for first in rng.sample(range(500), size)]
    with counted(lm) as used:
        for _ in range(steps + 1):
            lm.batch_next_token_logprobs_sync(contexts)
            contexts = [context + tokens(rng, 1) for context in contexts]
    return used
