"""One caller's grammars cost the others no time, and the process no memory and no clean exit."""

import asyncio
import ctypes
import gc
import signal
import subprocess
import sys
import threading
import time

import pytest

from genlm.backend import Grammar
from genlm.backend.llm import MockAsyncLM
from genlm.backend.llm._grammars.matcher import Matcher
from genlm.backend.llm._grammars.turns import Turns
from genlm.backend.llm._schedule.grammars import aside, known
from genlm.backend.llm._schedule.grammars.workers import Worker

from ..support import make_tokenizer
from ..support.engines import wait_until
from ..support.internals import audit
from ..support.pages import ROOT

SLOW = [f"slow {n:03} [a-z]+" for n in range(24)]
# Its lexer has a new state for almost every text, and so grows with each mask.
GROWING = f"[a-z]*({'|'.join(f'{x}[a-z]{{{60 + n}}}' for n, x in enumerate('etaoinshrdlu'))})"


@pytest.fixture
def mock():
    with MockAsyncLM(make_tokenizer()) as lm:
        yield lm


@pytest.fixture
def compiles(monkeypatch):
    """The sources of `SLOW` that have begun to compile. Each takes until `release` is set."""
    begun, release, start = [], threading.Event(), Matcher.__init__

    def held(self, index, source):
        if b"slow" in source:
            begun.append(source)
            release.wait()
        start(self, index, source)

    monkeypatch.setattr(Matcher, "__init__", held)
    yield begun, release
    release.set()


def test_turns_go_round_the_callers_and_to_the_shortest():
    turns, order = Turns(1, 1), []
    for n in range(9):
        turns.add(("many", b"%08d" % n))
    turns.add(("many", b"a"))
    turns.add(("long", b"x" * 99))
    turns.add(("gone", b""))
    turns.discard(("gone", b""))
    while turn := turns.take():
        assert turns.take() is None
        order.append(turn)
        turns.end(turn)
    assert order[:2] == [("many", b"a"), ("long", b"x" * 99)] and len(set(order)) == 11


@pytest.mark.parametrize("ending", ["cancel", "cleanup"])
async def test_a_few_compile_at_once_and_none_that_is_given_up(mock, compiles, ending):
    begun, release = compiles
    grammars = list(map(Grammar.regex, SLOW))
    call = asyncio.ensure_future(mock.batch_generate([[1]] * len(SLOW), 1, grammar=grammars))
    await asyncio.to_thread(wait_until, lambda: len(begun) >= aside._FEW, 20)
    own = await mock.generate([2], 3, grammar=Grammar.choice(["yes", "no"]))
    assert own.token_ids and len(begun) == aside._FEW
    if ending == "cancel":
        call.cancel()
        await asyncio.wait([call])
        audit(mock)
    else:
        mock.cleanup()
        await asyncio.gather(call, return_exceptions=True)
    release.set()
    wait_until(lambda: not any(isinstance(each, Worker) for each in threading.enumerate()), 20)
    assert len(begun) == aside._FEW


async def test_a_long_replay_makes_way_for_another_caller(mock, monkeypatch):
    grammar, a = Grammar.regex("[ab]+"), mock.str_vocab.index("a")
    expected = await mock.generate([1], 3, grammar=grammar, so_far=[a] * 200, seed=0)
    mock.clear_cache()
    lengths, take, has_passed = [], Matcher.take, threading.Event()

    def slow_take(self, token):
        lengths.append(self.length)
        has_passed.wait(0.05)
        return take(self, token)

    monkeypatch.setattr(Matcher, "take", slow_take)
    long = asyncio.ensure_future(mock.generate([1], 3, grammar=grammar, so_far=[a] * 200, seed=0))
    await asyncio.to_thread(wait_until, lambda: lengths, 20)
    await mock.generate([2], 1, grammar=grammar)
    assert max(lengths) < 100
    has_passed.set()
    assert (await long).token_ids == expected.token_ids


class MallocCounts(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def allocated():
    """The bytes in use by glibc's own count, which unlike the resident size falls on `free`."""
    read = ctypes.CDLL(None).mallinfo2
    read.restype = MallocCounts
    counts = read().counts
    return counts[4] + counts[7]


@pytest.mark.parametrize(
    ("pattern", "grammars", "calls", "tokens"),
    [
        (r"\w+ \w+\d\w", 40, 1, 1),  # large once compiled
        (GROWING, 24, 1, 12),
        (GROWING, 1, 24, 12),
    ],
    ids=["compiled", "grown", "one grown"],
)
def test_what_is_kept_is_bounded(mock, monkeypatch, pattern, grammars, calls, tokens):
    monkeypatch.setattr(known, "_BYTES", 2 << 20)
    made = [Grammar.regex(f"{n}{pattern}") for n in range(grammars)]
    mock.generate_sync([1], 1, grammar=made[0])
    mock.clear_cache()
    gc.collect()
    before, most = allocated(), 0
    for seed, grammar in enumerate(made * calls):
        mock.generate_sync([1], tokens, grammar=grammar, seed=seed)
        most = max(most, allocated() - before)
    assert known._BYTES / 16 < most < 3 * known._BYTES


def test_a_grammar_in_use_is_not_taken_to_grow(mock, monkeypatch):
    monkeypatch.setattr(known, "_BYTES", 8 << 20)
    made, start, mask = [], Matcher.__init__, Matcher.mask

    def busy_mask(self):
        end = time.thread_time() + 0.0005  # as for a large vocabulary
        while time.thread_time() < end:
            pass
        return mask(self)

    monkeypatch.setattr(Matcher, "__init__", lambda *args: made.append(1) or start(*args))
    monkeypatch.setattr(Matcher, "mask", busy_mask)
    for seed in range(5):
        mock.generate_sync([1], 20, grammar=Grammar.regex("[0-9]{30}"), seed=seed)
    assert len(made) == 1


EXIT = """
import atexit, threading, time
count = lambda: print(sum(each.name == "genlm-grammar" for each in threading.enumerate()))
atexit.register(count)
import asyncio
from genlm.backend import Grammar
from genlm.backend.llm import MockAsyncLM
from genlm.backend.llm._grammars.matcher import Matcher
from tests.support import make_tokenizer

begun, exiting, start = threading.Semaphore(0), threading.Event(), Matcher.__init__
def compile_during_the_exit(*args):
    begun.release(), exiting.wait(), time.sleep(0.3), start(*args)
Matcher.__init__ = compile_during_the_exit

async def give_up(lm):
    call = asyncio.ensure_future(lm.generate([1], 5, grammar=Grammar.regex("a+")))
    await asyncio.to_thread(begun.acquire)
    call.cancel()

closed, left_open = MockAsyncLM(make_tokenizer()), MockAsyncLM(make_tokenizer())
asyncio.run(give_up(closed)), asyncio.run(give_up(left_open))
closed.cleanup()
atexit.register(lambda: (count(), exiting.set()))
raise KeyboardInterrupt
"""


@pytest.mark.slow
def test_no_thread_is_left_in_llguidance_when_the_interpreter_ends():
    ended = subprocess.run([sys.executable, "-c", EXIT], cwd=ROOT, capture_output=True, timeout=120)
    assert ended.stdout.split() == [b"2", b"0"], ended.stderr.decode()
    assert ended.returncode in (1, -signal.SIGINT)
