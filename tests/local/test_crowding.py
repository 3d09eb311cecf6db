"""Short calls and the oldest work when other work holds all of something, on in-process engines.

The test starts each pass itself, so the counts do not depend on timing.
"""

import asyncio
import functools
import itertools
import threading

import pytest
import torch

from genlm.backend import load_model_by_name
from genlm.backend.llm import CustomLM, MockAsyncLM
from genlm.backend.llm._schedule.engine import MAX_QUERIES, SPARE_PLACES

from ..support import WIDTH, Oracle, assert_rows, load_plain, tokens
from ..support import gguf_files as gguf
from ..support.fairness import until_sent
from ..support.internals import audit, queue_of, runner_of
from ..support.models import build, serve, tokenizer

EXPERTS = {"num_local_experts": 4, "sliding_window": 8}
HYBRID = {"layer_types": ["conv", "full_attention"]}
TOKEN_BYTES = 512  # of KV, in `build()`

# A backend, a family of models, and options that leave room for fewer than 12 rollouts.
CRAMPED = {
    "packed, tokens": ("hf", {"family": "mixtral", **EXPERTS}, {"prefill_step_size": 8}),
    "packed, KV": ("hf", {}, {"kv_cache_bytes": 40 * TOKEN_BYTES}),
    "hybrid": ("hf", {"family": "lfm2", **HYBRID}, {"prefill_step_size": 8}),
    "snapshot": ("hf", {"family": "bloom"}, {"prefill_step_size": 8}),
    "recompute": ("hf", {}, {"kv_cache_bytes": 0, "prefill_step_size": 8}),
    "MLX": ("mlx", None, {"prefill_step_size": 8}),
    "llama.cpp, one sequence": ("llama_cpp", "llama", {"n_seq_max": 1}),
    "llama.cpp, window": ("llama_cpp", "gemma3", {"n_seq_max": 4}),
    "llama.cpp, hybrid": ("llama_cpp", "lfm2", {"n_seq_max": 4}),
    "llama.cpp, cells": ("llama_cpp", "llama", {"n_ctx": 40}),
}


class Stepper:
    """Holds an engine still in the middle of each pass, once that pass has chosen its jobs."""

    def __init__(self, lm):
        self._lm, self._tasks = lm, []
        self._go, self._waiting, self._free = threading.Semaphore(0), threading.Event(), False

    async def __aenter__(self):
        runner = runner_of(self._lm)
        forward = runner.forward

        def held(*args):
            if not self._free:
                self._waiting.set()
                self._go.acquire()
            return forward(*args)

        runner.forward = held
        return self

    async def __aexit__(self, *exc_info):
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        self._free = True
        self._go.release()
        audit(self._lm)
        del runner_of(self._lm).forward
        self._lm.clear_cache()

    async def start(self, *calls):
        """Start calls together."""
        tasks = list(map(asyncio.ensure_future, calls))
        self._tasks += tasks
        await until_sent()
        return tasks

    async def step(self):
        """Let one pass end, and its callers return."""
        await self._settle()
        self._waiting.clear()
        self._go.release()
        await self._settle()

    async def passes_until(self, tasks, most):
        for count in range(1, most + 1):
            await self.step()
            if all(task.done() for task in tasks):
                return count
        pytest.fail(f"not done in {most} passes")

    async def _settle(self):
        async with asyncio.timeout(60):
            while not (self._waiting.is_set() or all(task.done() for task in self._tasks)):
                await asyncio.sleep(0.0005)
        await until_sent()


@pytest.fixture(scope="module", params=CRAMPED)
def cramped(request, tmp_path_factory, tiny_model, tiny_oracle):
    backend, model, options = CRAMPED[request.param]
    if backend == "hf":
        model = build(**model)
        lm, oracle = serve(model, **options), Oracle(model)
    elif backend == "mlx":
        lm, oracle = load_model_by_name(tiny_model, backend, options), tiny_oracle
    else:
        file = gguf.save(tmp_path_factory.mktemp(model), model)
        lm, oracle = gguf.serve(file, **options), Oracle(load_plain(file.parent))
    with lm:
        yield lm, oracle


async def start_rollouts(engine, lm, prompts, length, apart):
    generate = functools.partial(lm.batch_generate, max_tokens=length, stop_ids=[])
    groups = [[prompt] for prompt in prompts] if apart else [prompts]
    return [(await engine.start(generate(group)))[0] for group in groups]


@pytest.mark.parametrize(("length", "apart"), [(30, False), (30, True), (12, True)])
async def test_a_short_call_passes_rollouts(cramped, length, apart, rng):
    lm, oracle = cramped
    async with Stepper(lm) as engine:
        await start_rollouts(engine, lm, [[n, n, n] for n in range(12)], length, apart)
        for _ in range(4):
            await engine.step()
        for context in [tokens(rng, 7) for _ in range(3)]:
            (task,) = await engine.start(lm.next_token_logprobs(context))
            await engine.passes_until([task], 3)
            assert (task.result() - oracle.row(context)).abs().max() < 1e-2


async def test_many_short_calls_and_a_short_generation_pass_rollouts(cramped, rng):
    lm, _ = cramped
    async with Stepper(lm) as engine:
        rollouts = await start_rollouts(engine, lm, [[n] for n in range(12)], 38, apart=True)
        for _ in range(4):
            await engine.step()
        calls = [lm.sample_next([n, *tokens(rng, 2)]) for n in range(20, 25)]
        await engine.passes_until(await engine.start(*calls), 1 + 2 * len(calls))
        await engine.passes_until(await engine.start(lm.generate([30] * 5, 2, stop_ids=[])), 5)
        assert not any(task.done() for task in rollouts)


@pytest.mark.parametrize(("streams", "most"), [(True, 3), (False, 7)], ids=["streams", "samplers"])
async def test_a_short_call_is_not_kept_out_by_cheaper_steps(cramped, streams, most, rng):
    """A rollout is the oldest work throughout, and a step of one token arrives for each pass."""
    lm, _ = cramped

    def step(token):
        return anext(lm.stream([token], 9)) if streams else lm.sample_next([token])

    async with Stepper(lm) as engine:
        await start_rollouts(engine, lm, [[0]], 38, apart=True)
        await engine.step()
        (task,) = await engine.start(lm.next_token_logprobs(tokens(rng, 7)))
        for token in range(most):
            await engine.start(step(1 + token))
            await engine.step()
        assert task.done()


async def test_the_oldest_rollout_ends_rightly_under_a_stream_of_short_calls(cramped, rng):
    lm, _ = cramped
    prompt = tokens(rng, 25)
    expected = await lm.sample(prompt, 4, [], temperature=0)
    lm.clear_cache()
    async with Stepper(lm) as engine:
        (oldest,) = await engine.start(lm.sample(prompt, 4, [], temperature=0))
        for _ in range(30):
            await engine.start(*[lm.sample_next(tokens(rng, 8)) for _ in range(5)])
            if oldest.done():
                break
            await engine.step()
        assert oldest.result() == expected


async def test_a_short_call_takes_as_many_of_llama_cpps_sequences_as_it_needs(tmp_path, rng):
    file, contexts = gguf.save(tmp_path, "llama"), [tokens(rng, 4) for _ in range(6)]
    with gguf.serve(file, n_seq_max=8) as lm:
        async with Stepper(lm) as engine:
            await start_rollouts(engine, lm, [[n] for n in range(8)], 30, apart=False)
            await engine.step()
            (task,) = await engine.start(lm.batch_next_token_logprobs(contexts))
            await engine.passes_until([task], 2)
    assert_rows(task.result(), contexts, Oracle(load_plain(tmp_path)))


class Flat(CustomLM):
    def compute_logits(self, contexts):
        return torch.zeros(len(contexts), WIDTH)


def distinct(count, first=0):
    return [
        [first, *pair] for pair in itertools.islice(itertools.product(range(99), repeat=2), count)
    ]


def in_engine(lm):
    return len(queue_of(lm)._running)


@pytest.mark.parametrize("length", [10, 100])
@pytest.mark.parametrize("with_them", [True, False], ids=["with them", "later"])
async def test_short_calls_pass_rollouts_that_fill_the_engine(length, with_them):
    with Flat(tokenizer()) as lm:
        async with Stepper(lm) as engine:
            calls = [lm.batch_generate(distinct(MAX_QUERIES + 50), length, stop_ids=[])]
            if not with_them:
                await engine.start(calls.pop())
                await start_rollouts(engine, lm, distinct(2 * SPARE_PLACES, 1), length, apart=True)
                await engine.step()
            tasks = await engine.start(*calls, *map(lm.next_token_logprobs, distinct(40, 2)))
            await engine.passes_until(tasks[-40:-39], 3)
            assert MAX_QUERIES <= in_engine(lm) <= MAX_QUERIES + SPARE_PLACES
            await engine.passes_until(tasks[-40:], 3)


async def test_long_calls_and_batches_leave_spare_places_for_a_short_call():
    with Flat(tokenizer()) as lm:
        async with Stepper(lm) as engine:
            await engine.start(lm.batch_generate(distinct(MAX_QUERIES), 100, stop_ids=[]))
            await engine.step()
            for n in range(2 * SPARE_PLACES):
                await engine.start(lm.score([n], [n] * 3000))
                await engine.start(lm.batch_sample_next(distinct(40, 100 + n)))
            await engine.step()
            await engine.passes_until(await engine.start(lm.next_token_logprobs([3])), 3)
            assert in_engine(lm) <= MAX_QUERIES + SPARE_PLACES


def test_the_mock_takes_a_long_score_in_several_passes():
    with MockAsyncLM(tokenizer()) as lm:
        scores = lm.score_sync([1], [2] * (MAX_QUERIES + SPARE_PLACES + 1))
        assert lm.stats.forward_steps == 2
        assert scores[-1] == pytest.approx(lm._get_logprobs([1] + [2] * (len(scores) - 1))[2])
