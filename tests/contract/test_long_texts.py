"""Strides and words on every backend, against plain forward passes."""

import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from genlm.backend.llm import MockAsyncLM
from genlm.backend.llm._schedule import queue as queue
from genlm.backend.llm._schedule.engine import SPARE_PLACES

from ..support import MockOracle, assert_close, counted, tokens
from ..support.backends import with_kv
from ..support.internals import audit, engine_of
from ..support.models import tokenizer
from ..support.research import TEXT, assert_words, plain_rows


@pytest.fixture(scope="module")
def narrow():
    with MockAsyncLM(tokenizer(), max_context_length=8) as lm:
        yield lm


@with_kv
@pytest.mark.equivalence
async def test_a_text_of_several_windows(lm, oracle, rng):
    window = lm.max_context_length
    ids = tokens(rng, window + 150)
    rows = plain_rows(oracle, ids[:-1], window, 100)
    expected = rows[range(len(rows)), ids[1:]]
    scores, analysis = await asyncio.gather(
        lm.score(ids[:1], ids[1:], stride=100), lm.analyze(ids[:5], ids[5:], top_k=2, stride=100)
    )
    assert_close(scores, expected)
    assert_close(analysis.logprobs, expected[4:])
    assert_close(analysis.top_logprobs, rows[4:].topk(2).values)
    assert len(analysis.entropy) == len(analysis.rank) == len(analysis.top_ids) == len(ids) - 5


@pytest.mark.equivalence
def test_words(lm, oracle):
    assert_words(lm, oracle, TEXT)


@with_kv
def test_words_take_one_step_and_may_pass_the_window(lm, oracle):
    lm.clear_cache()
    with counted(lm) as used:
        assert_words(lm, oracle, "the rain in the hills")
    assert used.forward_steps == 2  # with and without the correction
    assert_words(lm, oracle, TEXT * 8, stride=150)


@settings(max_examples=150)
@given(st.integers(1, 30), st.integers(0, 30), st.integers(1, 8), st.randoms(use_true_random=False))
def test_each_token_is_scored_once_in_its_first_window(narrow, given_length, length, stride, rng):
    context, continuation = tokens(rng, given_length), tokens(rng, length)
    rows = plain_rows(MockOracle(narrow), context + continuation, 8, stride)[given_length - 1 : -1]
    pairs = [([1], [2]), (context, continuation), ([3], [])]
    with counted(narrow) as used:
        before, scores, after = narrow.batch_score_sync(pairs, stride=stride)
    assert_close(scores, rows[range(length), continuation])
    assert (len(before), len(after), used.rows_served) == (1, 0, length + 1)
    analyses = narrow.batch_analyze_sync(pairs, stride=stride)
    assert_close(analyses[1].logprobs, scores)


def test_bad_strides(narrow):
    for stride in 0, -1, 9:
        with pytest.raises(ValueError, match="stride"):
            narrow.score_sync([1], [2], stride=stride)
    with pytest.raises(TypeError, match="stride"):
        narrow.analyze_sync([1], [2], stride=2.5)
    with pytest.raises(ValueError, match="give a stride"):
        narrow.score_sync([1], [2] * 9)
    with pytest.raises(ValueError, match="raise the stride"):
        narrow.score_sync([1], [2] * (1 << 21), stride=1)


def test_the_engine_holds_few_windows_at_a_time(narrow, rng, monkeypatch):
    monkeypatch.setattr(queue, "_WINDOW_TOKENS", 80)
    engine, sizes = engine_of(narrow), []
    submit = engine.submit

    def note(batches):
        sizes.append(sum(len(batch.ids) for batch in batches))
        submit(batches)

    monkeypatch.setattr(engine, "submit", note)
    assert len(narrow.score_sync([1], tokens(rng, 1000), stride=1)) == 1000
    assert sum(sizes) == 993 and max(sizes) <= 10 + SPARE_PLACES
    audit(narrow)
