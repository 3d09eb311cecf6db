"""How much matching an engine does, and that a slow grammar holds up nobody."""

import asyncio
import hashlib
import re
import threading
import time
from collections import Counter

import pytest

from genlm.backend import Grammar
from genlm.backend.llm import MockAsyncLM
from genlm.backend.llm._grammars import matcher
from genlm.backend.llm._grammars.matcher import Matcher
from genlm.backend.llm._schedule.grammars import aside, known

from ..support import counted, make_tokenizer
from ..support.internals import audit

DIGITS, LETTERS = "[0-9]{40}", "[A-Z]{6}"
IN_DIGITS = b"{40"  # only its source has this


@pytest.fixture
def mock():
    with MockAsyncLM(make_tokenizer()) as lm:
        yield lm
        audit(lm)


@pytest.fixture
def watch(monkeypatch):
    """`watch(method, before)` calls `before(matcher)` whenever a matcher for `DIGITS` does that."""
    start = Matcher.__init__

    def note_source(self, index, source):
        self.is_watched = IN_DIGITS in source
        start(self, index, source)

    def install(method, before):
        original = getattr(Matcher, method)

        def watched(self, *args):
            if IN_DIGITS in args[1] if method == "__init__" else self.is_watched:
                before(self)
            return original(self, *args)

        monkeypatch.setattr(Matcher, method, watched)

    monkeypatch.setattr(Matcher, "__init__", note_source)
    return install


@pytest.fixture
def counts(watch):
    counts = Counter()
    for method in "__init__", "take", "mask":
        watch(method, lambda _, method=method: counts.update([method]))
    return counts


async def test_continuing_neither_compiles_nor_replays(mock, counts, rng):
    particles = [[]] * 8
    for _ in range(10):
        grammar = Grammar.regex(DIGITS)
        batch = await mock.batch_generate([[1]] * 8, 4, grammar=grammar, so_far=particles)
        grown = [ids + made.token_ids for ids, made in zip(particles, batch, strict=True)]
        particles = rng.choices(grown, k=8)
    assert counts["__init__"] == 1
    assert counts["take"] <= 8 * 40 and counts["mask"] < 8 * 40  # equal particles share a mask


async def test_more_particles_than_are_remembered(mock, counts, monkeypatch):
    monkeypatch.setattr(known, "_BYTES", 100_000)
    settings = {"grammar": Grammar.regex(DIGITS), "seed": 0}
    whole = await mock.batch_generate([[1]] * 40, 8, **settings)
    firsts = [made.token_ids[:4] for made in whole]
    await mock.batch_generate([[1]] * 40, 4, **settings)
    counts.clear()
    rest = await mock.batch_generate([[1]] * 40, 4, so_far=firsts, **settings)
    assert [made.text for made in rest] == [made.text for made in whole]
    assert counts["take"] > 40 * 5


@pytest.mark.parametrize("method", ["__init__", "mask"])
async def test_others_go_on_while_a_grammar_is_stuck(mock, watch, method):
    settings = {"grammar": Grammar.regex(DIGITS), "seed": 0}
    expected = await mock.batch_generate([[1]] * 3, 6, **settings)
    mock.clear_cache()
    entered, release = threading.Event(), threading.Event()

    def block(matcher):
        if getattr(matcher, "length", 2) == 2:
            entered.set()
            release.wait()

    watch(method, block)
    stuck = asyncio.ensure_future(mock.batch_generate([[1]] * 3, 6, **settings))
    other = asyncio.ensure_future(mock.generate([2], 9, grammar=Grammar.regex(LETTERS)))
    try:
        await asyncio.to_thread(entered.wait)
        await mock.generate([3], 5)
        assert re.fullmatch(LETTERS, (await other).text) and not stuck.done()
    finally:
        release.set()
    for made, due in zip(await stuck, expected, strict=True):
        assert (made.token_ids, made.log_weight) == (due.token_ids, pytest.approx(due.log_weight))


@pytest.mark.parametrize("method", ["__init__", "mask"])
async def test_only_cpu_time_counts_against_a_grammar(mock, watch, method, monkeypatch):
    monkeypatch.setattr(aside, "_DEADLINE", 0.1)
    release, has_slept = threading.Event(), threading.Event()

    def dawdle(matcher):
        if getattr(matcher, "length", 2) != 2:
            return
        if not has_slept.is_set():
            has_slept.set()
            time.sleep(0.5)  # as on a machine that is busy with other work
            return
        while not release.is_set():
            hashlib.sha256(bytes(1 << 20))

    watch(method, dawdle)
    assert len((await mock.generate([1], 6, grammar=Grammar.regex(DIGITS))).text) == 6
    mock.clear_cache()
    calls = [mock.generate([1], 6, grammar=Grammar.regex(DIGITS)) for _ in range(3)]
    try:
        errors = await asyncio.gather(*calls, return_exceptions=True)
    finally:
        release.set()
    assert all(isinstance(error, ValueError) and "too slow" in str(error) for error in errors)
    assert len((await mock.generate([1], 6, grammar=Grammar.regex(DIGITS))).text) == 6


async def test_a_grammar_that_is_always_slow_is_set_aside(mock, watch):
    def burn(_):
        end = time.thread_time() + 0.02
        while time.thread_time() < end:
            pass

    watch("mask", burn)
    with counted(mock) as used:
        made = await mock.generate([1], 12, grammar=Grammar.regex(DIGITS))
    assert len(made.text) == 12 and used.forward_steps <= 12 + 1

    slow = asyncio.ensure_future(
        mock.generate([1], 20, grammar=Grammar.regex(DIGITS), so_far=made.token_ids)
    )
    await mock.generate([2], 25, stop_ids=[])  # it would end last if they went step by step
    assert not slow.done()
    slow.cancel()
    await asyncio.wait([slow])


async def test_texts_that_use_up_a_shared_limit_do_not_fail_later_ones(mock, monkeypatch):
    limits = matcher.llguidance.LLParserLimits(max_lexer_states=600, verbose_errors=False)
    monkeypatch.setattr(matcher, "_LIMITS", limits)
    made, start = [], Matcher.__init__
    monkeypatch.setattr(Matcher, "__init__", lambda *args: made.append(1) or start(*args))
    pattern = "[01]*1[01]{12}"  # it has a state for each of 8,192 endings
    settings = {"grammar": Grammar.regex(pattern), "logit_bias": {0: 9}}
    for seed in range(10):
        batch = await mock.batch_generate([[1]] * 20, 99, seed=seed, **settings)
        assert all(re.fullmatch(pattern, each.text) for each in batch)
    assert len(made) > 2
