"""When and where a finished text gets its verdict, and what comes of it."""

import asyncio
import gc
import math
import threading
import time

import pytest

from genlm.backend import Grammar, RemoteLM
from genlm.backend.llm import MockAsyncLM
from genlm.backend.llm._calls import verdicts
from genlm.backend.llm.grammar import _made

from ..support import make_tokenizer
from ..support.grammars import END
from ..support.serving import serving

TWINS = r"([0-9]+)-\1"  # no mask can express it


@pytest.fixture(scope="module")
def module_mock():
    with MockAsyncLM(make_tokenizer()) as lm:
        yield lm


@pytest.fixture
def mock(module_mock):
    module_mock.clear_cache()
    return module_mock


@pytest.fixture
def judged(monkeypatch):
    """Each text that is judged, with its thread. `judged.before` is called first."""

    class Log(list):
        def before(self, text):
            pass

    log, original = Log(), Grammar._objection

    def watched(grammar, text):
        log.append((text, threading.current_thread()))
        log.before(text)
        return original(grammar, text)

    monkeypatch.setattr(Grammar, "_objection", watched)
    return log


def finish(lm, grammar, *texts):
    so_far = [[lm.str_vocab.index(each) for each in text] for text in texts]
    return lm.batch_generate([[1]] * len(texts), 1, grammar=grammar, so_far=so_far, allowed=[END])


@pytest.mark.parametrize("ending", [{}, {"stop_ids": [], "stop": ";"}])
async def test_a_text_that_fails_is_dead_in_every_call(mock, judged, ending):
    allowed = [END, *map(mock.str_vocab.index, "12-;")]
    settings = {"grammar": Grammar.regex(TWINS), "allowed": allowed, **ending}
    reasons = set()
    with serving(mock) as server, RemoteLM(server.address) as client:
        for seed in range(30):
            lm = client if seed % 2 else mock
            made = lm.generate_sync([seed], 99, seed=seed, **settings)
            left, right = made.text.split("-")
            is_dead = left != right
            reasons.add(made.finish_reason)
            assert made.finish_reason == ("dead" if is_dead else "stop")
            assert (made.log_weight == -math.inf) == bool(made.why_dead) == is_dead
            assert len(made.token_ids) == len(made.logprobs) == len(made.text) + 1

            steps = list(lm.stream_sync([seed], 99, seed=seed, **settings))
            assert [step.token_id for step in steps] == made.token_ids
            assert "".join(step.text for step in steps) == made.text
            assert (steps[-1].finish_reason, steps[-1].why_dead) == outcome(made)
            assert sum(s.log_weight for s in steps) == pytest.approx(made.log_weight, abs=1e-3)

            for size in 0, 5:
                again = lm.generate_sync([seed], size, so_far=made.token_ids, **settings)
                assert (again.token_ids, again.text, outcome(again)) == (
                    [],
                    made.text,
                    outcome(made),
                )
                assert again.log_weight == (-math.inf if is_dead else 0)
            steps = list(lm.stream_sync([seed], 5, so_far=made.token_ids, **settings))
            assert [(s.text, outcome(s)) for s in steps] == [(made.text, outcome(made))] * is_dead
    assert reasons == {"stop", "dead"}
    assert {thread for _, thread in judged} == {threading.current_thread()}


def outcome(result):
    return result.finish_reason, result.why_dead


async def test_a_text_is_judged_once_in_a_call_and_not_again_as_so_far(mock, judged, monkeypatch):
    grammar, texts = Grammar.regex(TWINS), ["1-1", "1-2", "1-", "1-1", "1-2"]
    batch = await finish(mock, grammar, *texts)
    assert [made.finish_reason for made in batch] == ["stop", "dead", "dead", "stop", "dead"]
    assert sorted(text for text, _ in judged) == ["1-1", "1-2"]
    ended = [[*map(mock.str_vocab.index, text), END] for text in texts[:2]]
    for _ in range(3):
        again = await mock.batch_generate([[1]] * 2, 4, grammar=grammar, so_far=ended)
        assert list(map(outcome, again)) == list(map(outcome, batch[:2]))
    assert len(judged) == 2
    await finish(mock, grammar, "1-1")
    assert len(judged) == 3

    monkeypatch.setattr(verdicts, "_MAX_REMEMBERED", 4)
    await finish(mock, grammar, *(f"{n}-1" for n in range(10, 30)))
    assert len(mock._front.judge._records[grammar].objections) <= 4


async def test_remembered_verdicts_keep_no_grammar_alive(mock):
    grammar = Grammar.regex(TWINS + "|x")
    mock.generate_sync([1], 9, grammar=grammar, allowed=[END, mock.str_vocab.index("x")])
    assert grammar in mock._front.judge._records
    del grammar
    _made.cache_clear()
    gc.collect()
    assert not mock._front.judge._records


async def test_only_verdicts_that_may_be_slow_leave_the_loop(mock, judged, monkeypatch):
    monkeypatch.setattr(verdicts, "_MAX_DEBT", 0.2)  # a busy machine must not count as slow
    grammar, here = Grammar.regex(TWINS), threading.current_thread()
    judged.before = lambda text: time.sleep(0.3 * (text == "9-9"))
    for text in "1-1", "2-2", "11-11", "3-3", "9-9", "4-4":
        await finish(mock, grammar, text)
    assert [thread is here for _, thread in judged] == [False, True, False, True, True, False]


async def test_others_go_on_during_a_slow_verdict_and_a_cancelled_stream_loses_nothing(
    mock, judged
):
    entered, release = threading.Event(), threading.Event()
    judged.before = lambda _: (entered.set(), release.wait(30))
    so_far = [*map(mock.str_vocab.index, "1-2")]
    stream = mock.stream([1], 1, grammar=Grammar.regex(TWINS), so_far=so_far, allowed=[END])
    reading = asyncio.ensure_future(anext(stream))
    try:
        await asyncio.to_thread(entered.wait)
        await mock.generate([2], 3)
        assert not reading.done()
        reading.cancel()
        await asyncio.wait([reading])
    finally:
        release.set()
    steps = [(step.token_id, step.text, step.finish_reason) async for step in stream]
    assert steps == [(END, "1-2", "dead")]


@pytest.mark.parametrize(("raised", "seen"), [(KeyError, KeyError), (StopIteration, RuntimeError)])
async def test_a_verdicts_error_fails_its_own_call(mock, judged, raised, seen):
    def fail(text):
        if text == "7-7":
            raise raised

    judged.before, grammar = fail, Grammar.regex(TWINS)
    calls = finish(mock, grammar, "7-7"), finish(mock, grammar, "1-1")
    error, (made,) = await asyncio.gather(*calls, return_exceptions=True)
    assert isinstance(error, seen) and made.finish_reason == "stop"
