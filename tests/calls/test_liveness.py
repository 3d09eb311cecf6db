"""Every call ends, with an answer or a named error."""

import asyncio
import copy
import gc
import queue
import subprocess
import sys

import pytest
import torch

from genlm.backend.llm import BackendError, CustomLM, EngineDeadError, MockAsyncLM
from genlm.backend.llm._calls.warm_memory import WarmMemory
from genlm.backend.llm._schedule import pacing
from genlm.backend.llm._schedule.row_cache import RowCache

from ..support import WIDTH, make_tokenizer
from ..support.internals import audit, engine_of
from ..support.models import build, running, serve, tokenizer
from ..support.scripts import INTERRUPTED, TERMINATED

LOAD = """
from genlm.backend.llm import MockAsyncLM
from tests.support import make_tokenizer
lm = MockAsyncLM(make_tokenizer())
"""


def run(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120)


@pytest.mark.slow
def test_interrupts_at_random_moments_and_cleanup_from_a_signal_handler():
    again = "tokenizer = lm.tokenizer\nfor _ in range(200):\n    lm = MockAsyncLM(tokenizer)\n"
    printed = run(LOAD + INTERRUPTED + again + f"    exec({TERMINATED!r})")
    assert printed == "whole\n" + "closed\n" * 200


@pytest.mark.slow
def test_a_call_from_an_exit_handler_that_runs_after_ours():
    handler = """
import atexit
@atexit.register
def late():
    try:
        lm.next_token_logprobs_sync([1])
    except RuntimeError as error:
        print(type(error).__name__)
"""
    assert run(handler + LOAD) == "ModelClosedError\n"


def test_a_copy_outlives_its_original():
    duplicate = copy.copy(MockAsyncLM(make_tokenizer()))
    gc.collect()
    assert duplicate.next_token_logprobs_sync([1]).shape == (WIDTH,)
    duplicate.cleanup()
    assert not engine_of(duplicate).thread.is_alive()


def raising(error):
    def function(*args):
        raise error

    return function


class Uncopyable(BackendError):
    def __init__(self, *, code):
        super().__init__(f"code {code}")


SIGNALS = [
    asyncio.CancelledError(),
    GeneratorExit(),
    KeyboardInterrupt(),
    StopAsyncIteration(),
    StopIteration(),
    SystemExit(),
]
ERRORS = [queue.Empty(), TimeoutError(), Uncopyable(code=1)]


class Faulty(CustomLM):
    def compute_logits(self, contexts):
        if any(13 in context for context in contexts):
            raise self.error
        return torch.zeros(len(contexts), WIDTH)


class AsyncFaulty(Faulty):
    async def compute_logits(self, contexts):
        await asyncio.sleep(0)
        return super().compute_logits(contexts)


class FaultyMock(MockAsyncLM):
    def _get_logprobs(self, token_ids):
        return Faulty.compute_logits(self, [token_ids])[0]


def hooked(**options):
    def hook(module, args):
        if 13 in args[0]:
            raise lm.error

    lm = serve(build(), **options)
    running(lm).get_input_embeddings().register_forward_pre_hook(hook)
    return lm


@pytest.mark.parametrize(
    "make",
    [
        lambda: Faulty(tokenizer()),
        lambda: AsyncFaulty(tokenizer()),
        lambda: FaultyMock(tokenizer()),
        hooked,
        lambda: hooked(kv_cache_bytes=0),
    ],
    ids=["custom", "async custom", "mock", "packed", "recompute"],
)
async def test_any_exception_of_the_models_code_fails_its_own_caller_alone(make):
    async def streamed(context):
        return [step async for step in lm.stream(context, 2)]

    with make() as lm:
        for n, error in enumerate(SIGNALS + ERRORS, 20):
            lm.error = error
            calls = [
                lm.next_token_logprobs([n]),
                lm.next_token_logprobs([13]),
                streamed([n, 13]),
                asyncio.to_thread(lm.next_token_logprobs_sync, [13, n]),
                asyncio.to_thread(lm.batch_score_sync, [([13], [n])], progress=True),
            ]
            async with asyncio.timeout(30):
                row, *failures = await asyncio.gather(*calls, return_exceptions=True)
            assert row.shape == (WIDTH,)
            for failure in failures:
                if error in ERRORS:
                    assert type(failure) is type(error)
                else:
                    assert isinstance(failure, RuntimeError)
                    assert type(error).__name__ in str(failure)
        audit(lm)


async def test_running_out_of_memory_while_copying_a_row_fails_that_call_alone(monkeypatch):
    with MockAsyncLM(make_tokenizer()) as lm:
        monkeypatch.setattr(WarmMemory, "copy", raising(MemoryError()))
        calls = lm.next_token_logprobs([1]), lm.batch_next_token_logprobs([[1]])
        failed, rows = await asyncio.gather(*calls, return_exceptions=True)
        assert isinstance(failed, MemoryError)
        monkeypatch.undo()
        assert torch.equal(await lm.next_token_logprobs([1]), rows[0])
        audit(lm)


def test_an_error_in_our_own_bookkeeping_ends_every_call(monkeypatch):
    with MockAsyncLM(make_tokenizer()) as lm:
        monkeypatch.setattr(RowCache, "put", raising(MemoryError()))
        with pytest.raises(EngineDeadError, match="MemoryError"):
            lm.next_token_logprobs_sync([1])


def test_a_model_that_calls_itself_gets_an_error():
    with MockAsyncLM(make_tokenizer()) as lm:
        lm._get_logprobs = lambda ids: lm.next_token_logprobs_sync([*ids, 1])
        with pytest.raises(BackendError, match="inside its own forward pass"):
            lm.next_token_logprobs_sync([1])


def test_the_wait_for_returning_callers_is_a_small_part_of_a_pass(monkeypatch):
    now = 0.0
    monkeypatch.setattr(pacing.time, "monotonic", lambda: now)
    pacer = pacing.Pacer()
    now = 0.06
    pacer.step_ended(arrivals=1, calls=1)
    assert pacer.delay() == pytest.approx(0.06 / 8)
    pacer.arrived(1, made_at=now)
    assert pacer.delay() == 0  # a lone caller is back, so nobody is left to wait for

    now = 0.12
    pacer.step_ended(arrivals=100, calls=100)
    while pacer.delay():
        now += 0.001
        pacer.arrived(1, made_at=now)
    assert now == pytest.approx(0.12 + 0.06 / 3, abs=0.0011)


@pytest.mark.parametrize(("arrivals", "awaited"), [(1, 1), (2, 32), (14, 32), (32, 32)])
def test_a_crowd_is_awaited_in_however_many_parts_it_comes_back(monkeypatch, arrivals, awaited):
    monkeypatch.setattr(pacing.time, "monotonic", lambda: 0.0)
    pacer = pacing.Pacer()
    pacer.step_ended(arrivals, calls=32)
    for _ in range(awaited):
        assert pacer.delay()
        pacer.arrived(1, made_at=0.0)
    assert not pacer.delay()
