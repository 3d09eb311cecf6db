"""How callers share an engine, counted in forward passes.

Each check wants an engine that takes 48 tokens a pass, and `PASS_SECONDS` longer than it would, so
that a caller is woken well before the next pass ends.
"""

import asyncio
import contextlib

from . import assert_close, counted, tokens
from .internals import audit

PASS_SECONDS = 0.05


@contextlib.asynccontextmanager
async def under_way(lm, *calls):
    """Runs the calls from the end of their first pass to the end of the block."""
    before, tasks = lm.stats.forward_steps, [asyncio.ensure_future(call) for call in calls]
    while lm.stats.forward_steps == before:
        await asyncio.sleep(0.001)
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def until_sent():
    for _ in range(6):
        await asyncio.sleep(0)


async def passes_for_a_short_call(lm, rng):
    with counted(lm) as used:
        await lm.next_token_logprobs(tokens(rng, 5))
    return used.forward_steps


async def a_short_call_passes_a_large_batch(lm, rng):
    batch = lm.batch_next_token_logprobs([tokens(rng, 3) for _ in range(5000)])
    async with under_way(lm, batch) as (task,):
        assert max([await passes_for_a_short_call(lm, rng) for _ in range(3)]) <= 3
        assert not task.done()


async def a_short_call_passes_many_long_prompts(lm, rng):
    calls = [lm.next_token_logprobs(tokens(rng, 200)) for _ in range(1200)]
    async with under_way(lm, *calls) as tasks:
        assert max([await passes_for_a_short_call(lm, rng) for _ in range(3)]) <= 3
        assert not tasks[-1].done()


async def a_short_call_passes_rollouts_that_came_one_by_one(lm, rng):
    tasks = []
    for n in range(60):  # more than a pass has tokens
        tasks.append(asyncio.ensure_future(lm.generate([n], 100, stop_ids=[])))
        await until_sent()
    async with under_way(lm, *tasks):
        await asyncio.sleep(2 * PASS_SECONDS)
        assert max([await passes_for_a_short_call(lm, rng) for _ in range(3)]) <= 3
        assert not any(task.done() for task in tasks)


async def a_call_that_needs_most_of_a_pass_interrupts_a_long_score(lm, rng):
    pair = [0], tokens(rng, 300)
    async with under_way(lm, lm.score(*pair)) as (task,):
        with counted(lm) as used:
            await lm.next_token_logprobs([1, *tokens(rng, 39)])
        assert used.forward_steps <= 3
        scores = await task
    lm.clear_cache()
    assert_close(scores, await lm.score(*pair))


async def an_answer_does_not_wait_for_the_calls_made_with_it(lm, rng):
    long, cut = [0, *tokens(rng, 300)], 10
    with counted(lm) as used:
        slow = asyncio.ensure_future(lm.score(long[:cut], long[cut:]))
        await asyncio.gather(*map(lm.next_token_logprobs, [long[:cut], [1, *tokens(rng, 4)]]))
    assert used.forward_steps <= 3
    assert not slow.done()
    await slow


async def long_work_advances_under_a_stream_of_short_calls(lm, rng):
    async def pester():
        while True:
            await lm.next_token_logprobs(tokens(rng, 10))

    async with under_way(lm, *[pester() for _ in range(20)]):
        with counted(lm) as used:
            await lm.next_token_logprobs(tokens(rng, 120))
    assert (
        used.forward_steps <= 20 + 120 // 12 + 3
    )  # each earlier call, then a quarter of the tokens


async def abandoned_work_is_dropped(lm, rng):
    batch = lm.batch_next_token_logprobs([tokens(rng, 300) for _ in range(50)])
    async with under_way(lm, batch):
        before = lm.stats.forward_steps
    audit(lm)
    assert lm.stats.forward_steps - before <= 2


CHECKS = [
    a_short_call_passes_a_large_batch,
    a_short_call_passes_many_long_prompts,
    a_short_call_passes_rollouts_that_came_one_by_one,
    a_call_that_needs_most_of_a_pass_interrupts_a_long_score,
    an_answer_does_not_wait_for_the_calls_made_with_it,
    long_work_advances_under_a_stream_of_short_calls,
    abandoned_work_is_dropped,
]
