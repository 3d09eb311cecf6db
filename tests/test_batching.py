"""The shared layer's bounds and isolation, with an engine that the test can hold still."""

import asyncio
import gc
import threading
from collections import OrderedDict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from genlm.backend import load_model_by_name
from genlm.backend.llm import MockAsyncLM, QueryResetError, _loading
from genlm.backend.llm._front.row_cache import RowCache
from genlm.backend.llm._seam.jobs import ROW, Adapter, Query, Score, merge_into_jobs, pack

from .support import WIDTH, assert_close, make_tokenizer

POISON = 13


class Gated(MockAsyncLM):
    def __init__(self, **options):
        super().__init__(make_tokenizer(), **options)
        self.entered, self.gate = threading.Event(), threading.Event()
        self.seen, self.threads = [], set()

    def _get_logprobs(self, token_ids):
        self.entered.set()
        assert self.gate.wait(30)
        self.seen.append(token_ids)
        self.threads.add(threading.current_thread())
        if POISON in token_ids:
            raise MemoryError("too big")
        return super()._get_logprobs(token_ids)[:-1]


@pytest.fixture
def gated():
    with Gated() as lm:
        yield lm
        lm.gate.set()


async def queue_behind_a_wave(lm, contexts):
    running = asyncio.create_task(lm.next_token_logprobs([1]))
    await asyncio.to_thread(lm.entered.wait)
    waiting = [asyncio.create_task(lm.next_token_logprobs(context)) for context in contexts]
    for _ in range(10):
        await asyncio.sleep(0)
    return running, waiting


async def test_a_cancelled_query_is_never_computed_and_a_late_twin_joins(gated):
    running, (doomed, twin, other) = await queue_behind_a_wave(gated, [[2], [1], [3]])
    doomed.cancel(), running.cancel()
    await asyncio.sleep(0)
    gated.gate.set()
    await asyncio.gather(twin, other)
    assert gated.seen == [[1], [3]]
    assert threading.current_thread() not in gated.threads


async def test_reset_spares_what_the_engine_has_begun(gated):
    running, (waiting,) = await queue_behind_a_wave(gated, [[2]])
    gated.reset_async_queries()
    gated.gate.set()
    with pytest.raises(QueryResetError):
        await waiting
    assert (await running).shape == (WIDTH,)


async def test_a_models_error_reaches_only_those_who_caused_it(gated):
    gated.gate.set()
    calls = [gated.next_token_logprobs([n]) for n in range(10, 17)]
    calls.append(gated.batch_next_token_logprobs([[10], [POISON]]))
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert [i for i, outcome in enumerate(outcomes) if isinstance(outcome, MemoryError)] == [3, 7]
    assert outcomes[0][-1] == -torch.inf  # the short row was padded
    assert_close(outcomes[0].logsumexp(0), 0.0)


async def test_overload_waits_in_bounded_waves(gated):
    gated.gate.set()
    gated._engine.max_queries = 7
    rows = await gated.batch_next_token_logprobs([[n] for n in range(20, 50)])
    assert (len(rows), gated.stats.forward_steps) == (30, 5)


def test_a_stalled_loop_holds_up_nobody(gated):
    gated.gate.set()
    loop = asyncio.new_event_loop()
    task = loop.create_task(gated.next_token_logprobs([5]))
    loop.call_soon(loop.stop)
    loop.run_forever()
    row = asyncio.run(gated.next_token_logprobs([5]))
    assert torch.equal(loop.run_until_complete(task), row)
    loop.close()


def test_a_forgotten_model_stops_its_engine():
    lm = MockAsyncLM(make_tokenizer())
    lm.next_token_logprobs_sync([1])
    thread = lm._engine._thread
    del lm
    gc.collect()
    thread.join(10)
    assert not thread.is_alive()


@given(st.integers(0, 4), st.lists(st.tuples(st.sampled_from("ggpppprrc"), st.integers(0, 6))))
def test_the_row_cache_is_a_bounded_lru(capacity, actions):
    cache, model, lent = RowCache(capacity, 2), OrderedDict(), []
    for step, (action, key) in enumerate(actions):
        row = cache.get(key)
        assert (None if row is None else row[0]) == model.get(key)
        if key in model:
            model.move_to_end(key)
        elif action == "p":
            lent.append(np.full(2, step, dtype=np.float32))
            cache.put(key, lent[-1])
            model[key] = step
            if len(model) > capacity:
                model.popitem(last=False)
        if action == "c":
            cache.clear(), model.clear()
        elif action == "r":
            cache.copy_borrowed(range(7))
            while lent:
                lent.pop().fill(-1)
        assert len(cache._rows) - len(cache._borrowed) + len(cache._unused) <= capacity


@given(
    st.lists(
        st.tuples(
            st.lists(st.integers(0, 1), min_size=1, max_size=5), st.booleans(), st.integers(0, 3)
        )
    )
)
def test_jobs_answer_every_query_and_compute_no_unwanted_row(specs):
    adapter = Adapter(1)
    queries = [
        Query(pack(ids), adapter if adapted else None, Score(pack(ids[:span])) if span else ROW)
        for ids, adapted, span in specs
    ]
    jobs = merge_into_jobs(queries)
    assert sorted(read.index for job in jobs for read in job.reads) == list(range(len(queries)))
    assert len({(job.adapter_id, job.tokens) for job in jobs}) == len(jobs)
    for job in jobs:
        wanted = set()
        for read in job.reads:
            query, stop = queries[read.index], read.position + read.op.span
            assert (job.adapter_id, job.tokens[: 4 * stop]) == (query.adapter_id, query.tokens)
            wanted |= set(range(read.position, stop))
        assert wanted == set(range(job.first, job.length))


def test_an_unknown_backend_lists_the_valid_ones():
    with pytest.raises(ValueError, match=r"'sgl'.*vllm, hf, mlx, mock"):
        load_model_by_name("any", "sgl")


@pytest.mark.parametrize(
    ("accelerator", "present", "installed", "expected"),
    [
        ("cuda", True, True, "vllm"),
        ("xpu", True, True, "vllm"),
        ("cuda", True, False, "hf"),
        ("cuda", False, True, "hf"),
        ("mps", True, True, "hf"),
        (None, False, True, "hf"),
    ],
)
def test_the_default_backend(monkeypatch, accelerator, present, installed, expected):
    device = accelerator and torch.device(accelerator)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: device)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: present)
    monkeypatch.setattr(_loading.importlib.util, "find_spec", lambda name: installed or None)
    assert _loading._default_backend() == expected
