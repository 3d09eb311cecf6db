"""The shared layer's bounds and isolation, with an engine that the test can hold still."""

import asyncio
import gc
import subprocess
import sys
import threading
from collections import OrderedDict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from genlm.backend import load_model_by_name
from genlm.backend.llm import MockAsyncLM, QueryResetError, _loading
from genlm.backend.llm._reduce.ops import ROW, Score
from genlm.backend.llm._schedule.engine import MAX_QUERIES, SPARE_PLACES, max_rows
from genlm.backend.llm._schedule.jobs import jobs_of
from genlm.backend.llm._schedule.row_cache import RowCache
from genlm.backend.llm._tokens import pack

from ..support import WIDTH, assert_close, counted, make_tokenizer
from ..support.batches import batch_of
from ..support.internals import audit, engine_of
from ..support.prefixes import prefixes_of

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


async def queue_behind_a_step(lm, contexts):
    running = asyncio.create_task(lm.next_token_logprobs([1]))
    await asyncio.to_thread(lm.entered.wait)
    waiting = [asyncio.create_task(lm.next_token_logprobs(context)) for context in contexts]
    for _ in range(10):
        await asyncio.sleep(0)
    return running, waiting


async def test_a_cancelled_query_is_never_computed_and_a_late_twin_joins(gated):
    running, (doomed, twin, other) = await queue_behind_a_step(gated, [[2], [1], [3]])
    doomed.cancel(), running.cancel()
    await asyncio.sleep(0)
    gated.gate.set()
    await asyncio.gather(twin, other)
    assert gated.seen == [[1], [3]]
    assert threading.current_thread() not in gated.threads


async def test_reset_spares_what_the_engine_has_begun(gated):
    running, (waiting,) = await queue_behind_a_step(gated, [[2]])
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


async def test_overload_waits_in_bounded_batches_and_only_whole_rows_have_the_lower_limit(gated):
    gated.gate.set()
    contexts = [[20 + n // 400, 20 + n % 400] for n in range(MAX_QUERIES + 1)]
    rows = await gated.batch_next_token_logprobs(contexts[: 2 * max_rows(WIDTH) + 1])
    assert (len(rows), gated.stats.forward_steps) == (2 * max_rows(WIDTH) + 1, 3)
    for count, steps in ((MAX_QUERIES, 1), (MAX_QUERIES + 1, 2)):
        with counted(gated) as used:
            await asyncio.gather(*map(gated.sample_next, contexts[:count]))
        assert used.forward_steps == steps
    audit(gated)


async def test_a_short_call_passes_a_batch_that_fills_the_engine(gated):
    contexts = [[20 + n // 400, 20 + n % 400] for n in range(3 * max_rows(WIDTH))]
    short = [[2, n] for n in range(20, 20 + SPARE_PLACES)]
    batch = asyncio.create_task(gated.batch_next_token_logprobs(contexts))
    await asyncio.to_thread(gated.entered.wait)
    late = asyncio.create_task(gated.batch_next_token_logprobs([*short[1:], contexts[-1]]))
    for _ in range(10):
        await asyncio.sleep(0)
    gated.gate.set()
    await asyncio.gather(batch, late)
    assert (
        max(map(gated.seen.index, [*short[1:], contexts[-1]])) < 2 * max_rows(WIDTH) + SPARE_PLACES
    )


@pytest.mark.parametrize("abandoned", [True, False])
async def test_a_pass_that_began_before_clear_cache_serves_no_later_call(gated, abandoned):
    running, _ = await queue_behind_a_step(gated, [])
    if abandoned:
        running.cancel()
    gated.clear_cache()
    later = asyncio.create_task(gated.next_token_logprobs([1]))
    for _ in range(10):
        await asyncio.sleep(0)
    gated.gate.set()
    await asyncio.wait([running, later])
    assert (gated.seen, gated.stats.cache_hits) == ([[1], [1]], 0)


async def test_cached_rows_are_served_while_a_pass_runs(gated):
    gated.gate.set()
    row = await gated.next_token_logprobs([7])
    gated.gate.clear(), gated.entered.clear()
    running, _ = await queue_behind_a_step(gated, [])
    assert torch.equal(gated.next_token_logprobs_sync([7]), row)
    gated.gate.set()
    await running


@pytest.mark.slow
def test_forked_processes_draw_differently():
    code = """
import os, torch
from genlm.backend.llm import MockAsyncLM
from tests.support import make_tokenizer
tokenizer = make_tokenizer()
for _ in range(2):
    if os.fork() == 0:
        lm = MockAsyncLM(tokenizer)
        print([lm.sample_next_sync([1]).token_id for _ in range(8)], flush=True)
        os._exit(0)
    os.wait()
"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120)
    assert len(set(printed.splitlines())) == 2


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
    thread = engine_of(lm).thread
    del lm
    gc.collect()
    thread.join(10)
    assert not thread.is_alive()


@given(st.integers(0, 4), st.lists(st.tuples(st.sampled_from("ggppppc"), st.integers(0, 6))))
def test_the_row_cache_is_a_bounded_lru(capacity, actions):
    cache, model = RowCache(capacity), OrderedDict()
    for step, (action, key) in enumerate(actions):
        row = cache.get([key]).get(0)
        assert (None if row is None else row[0]) == model.get(key)
        if key in model:
            model.move_to_end(key)
        elif action == "p":
            cache.put([(key, np.full(2, step, dtype=np.float32))])
            model[key] = step
            if len(model) > capacity:
                model.popitem(last=False)
        if action == "c":
            cache.clear(), model.clear()
        assert len(cache) <= capacity


@given(
    st.lists(
        st.tuples(
            st.lists(st.integers(0, 1), min_size=1, max_size=5), st.booleans(), st.integers(0, 3)
        )
    )
)
@pytest.mark.parametrize("unit", [1, 2, 128])
def test_jobs_answer_every_query_and_compute_no_unwanted_row(unit, specs):
    with prefixes_of(unit):
        check_merged_jobs(specs)


def test_the_prefixes_of_a_long_sequence_make_one_job():
    ids = list(range(700))
    contexts = [ids[:n] for n in range(100, 701)] + [[*ids[:n], 0, 0] for n in (126, 128, 255)]
    jobs = jobs_of([batch_of(contexts, ROW)])
    assert sum(job.length - job.first for job in jobs) == len(contexts)
    assert max(len(job.reads) for job in jobs) > 500


def check_merged_jobs(specs):
    queries = [
        batch_of([ids], Score(pack(ids[:span])) if span else ROW, int(adapted), n)
        for n, (ids, adapted, span) in enumerate(specs)
    ]
    jobs = jobs_of(queries)
    assert sorted(read.id for job in jobs for read in job.reads) == list(range(len(queries)))
    assert len({(job.adapter_id, job.tokens) for job in jobs}) == len(jobs)
    for job in jobs:
        wanted = set()
        for read in job.reads:
            query, stop = queries[read.id], read.position + read.op.span
            assert [job.tokens.truncated(stop)] == query.contexts
            assert (job.adapter_id, read.end) == (query.adapter_id, stop)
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
