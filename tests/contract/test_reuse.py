"""How much work the backends with weights do, by count, and that reuse never changes a row."""

import asyncio
import dataclasses
import random
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ..support import WIDTH, assert_close, assert_rows, counted, tokens
from ..support.backends import with_kv
from ..support.internals import audit
from ..support.traffic import run_traffic

pytestmark = with_kv


@pytest.mark.equivalence
async def test_each_smc_step_is_one_forward_step_and_one_token_per_context(lm, oracle, rng):
    population = [tokens(rng, 122)] * 12  # crosses the end of a block and of a prefix
    await asyncio.gather(*map(lm.next_token_logprobs, population))
    for step in range(1, 11):
        if step % 3 == 0:
            population = rng.choices(population, k=len(population))
        population = [[*context, rng.randrange(4)] for context in population]
        with counted(lm) as used:
            rows = await asyncio.gather(*map(lm.next_token_logprobs, population))
        distinct = len({tuple(context) for context in population})
        assert (used.forward_steps, used.tokens_computed) == (1, distinct)
        assert used.tokens_reused == distinct * (len(population[0]) - 1)
        assert_rows(rows, population, oracle)


@pytest.mark.equivalence
async def test_backtracking_computes_one_token(lm, oracle, rng):
    sequence = tokens(rng, 70)
    await lm.next_token_logprobs(sequence)
    for length in (69, 65, 64, 63, 32, 10):
        for context in (sequence[:length], [*sequence[:length], (sequence[length] + 1) % WIDTH]):
            with counted(lm) as used:
                assert_close(await lm.next_token_logprobs(context), oracle.row(context))
            assert used.tokens_computed == 1


@pytest.mark.equivalence
async def test_all_prefixes_cost_one_pass(lm, oracle, rng):
    lm.clear_cache()
    sequence = tokens(rng, 100)
    with counted(lm) as used:
        rows = await lm.batch_next_token_logprobs([sequence[: n + 1] for n in range(100)])
    assert (used.forward_steps, used.tokens_computed) == (1, 100)
    assert_close(rows, oracle.rows(sequence))


async def test_a_new_prompt_is_computed_once_for_all_its_forks(lm, oracle, rng):
    lm.clear_cache()
    prompt = tokens(rng, 90)
    contexts = [[*prompt, token] for token in range(10)]
    with counted(lm) as used:
        assert_rows(await lm.batch_next_token_logprobs(contexts), contexts, oracle)
    assert used.tokens_computed == 100


async def test_cached_prompts_followed_by_the_same_token(lm, oracle, rng):
    prompts = [tokens(rng, 20), tokens(rng, 20)]
    for prompt in prompts:
        lm.cache_kv(prompt)
    contexts = [[*prompt, 7] for prompt in prompts]
    with counted(lm) as used:
        assert_rows(await lm.batch_next_token_logprobs(contexts), contexts, oracle)
    assert used.tokens_computed == 2
    lm.clear_kv_cache()
    with counted(lm) as used:
        await lm.next_token_logprobs([*prompts[0], 8])
    assert used.tokens_computed == 21


async def test_nobody_waits_for_a_batch_to_fill(lm, oracle, rng):
    """Each caller asks only once the one before has its answer, so waiting would never end."""
    await lm.batch_next_token_logprobs([tokens(rng, 3) for _ in range(32)])
    turn = asyncio.Lock()

    async def caller(context):
        async with turn:
            assert_close(await lm.next_token_logprobs(context), oracle.row(context))

    with counted(lm) as used:
        await asyncio.gather(*[caller(tokens(rng, 4)) for _ in range(8)])
    assert used.forward_steps == 8


async def test_a_caller_that_misses_a_pass_joins_the_others(lm, backend, rng):
    async def rollout():
        context = tokens(rng, 5)
        for _ in range(32):
            context = [*context, (await lm.sample_next(context)).token_id]

    with counted(lm) as used:
        early = asyncio.gather(*[rollout() for _ in range(15)])
        for _ in range(10):  # until the first call has been sent
            await asyncio.sleep(0)
        time.sleep(0.001)
        await asyncio.gather(early, rollout())
    # Apart they would take 64. A client on a busy machine misses more passes than a local caller.
    assert used.forward_steps <= (52 if backend == "remote" else 36)


@pytest.mark.usefixtures("no_guesses")
async def test_a_thousand_particles_draw_in_one_pass(lm, backend, rng):
    prompt = tokens(rng, 31)
    await lm.batch_next_token_logprobs([[*prompt, a] for a in range(2)])
    with counted(lm) as used:
        await asyncio.gather(*[lm.sample_next([*prompt, n % 2, n // 2]) for n in range(1000)])
    passes = 4 if backend == "llama_cpp" else 1  # it has 256 sequences
    assert (used.forward_steps, used.tokens_computed) == (passes, 1000)


async def test_no_count_ever_falls(lm, oracle, rng):
    traffic = asyncio.create_task(run_traffic(lm, {None: oracle}, rng, 4, 12, cancel=0.5))
    seen = []
    while not traffic.done():
        seen.append(dataclasses.astuple(lm.stats))
        await asyncio.sleep(0.001)
    await traffic
    assert all(list(counts) == sorted(counts) for counts in zip(*seen, strict=True))
    audit(lm)


async def test_ragged_callers(lm, oracle, rng):
    async def walk(ids, pauses):
        rows = []
        for length, pause in enumerate(pauses, len(ids) - len(pauses) + 1):
            await asyncio.sleep(pause)
            rows.append(await lm.next_token_logprobs(ids[:length]))
        assert_close(rows[-1], oracle.row(ids))

    lm.clear_cache()
    walks = [walk([i, *tokens(rng, 11)], [rng.random() / 50 for _ in range(6)]) for i in range(12)]
    with counted(lm) as used:
        await asyncio.gather(*walks)
    assert used.tokens_computed == 12 * 12


@pytest.mark.equivalence
@settings(max_examples=3)
@given(seed=st.integers(0, 2**32))
def test_mixed_traffic(lm, oracle, seed):
    asyncio.run(run_traffic(lm, {None: oracle}, random.Random(seed), rounds=6, size=12))
