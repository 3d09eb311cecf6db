"""`sample` and `batch_sample`, on every backend."""

import asyncio
import random

import numpy as np
import torch

from ..support import assert_frequencies, counted, tokens


async def test_temperature_zero_is_greedy(lm, oracle, rng):
    prompt = tokens(rng, 5)
    sampled = await lm.sample(prompt, 8, [], temperature=0)
    assert sampled == oracle.rows(prompt + sampled[:-1])[4:].argmax(1).tolist()
    assert len(sampled) == 8


async def test_a_seed_belongs_to_its_request(lm, rng):
    prompt = tokens(rng, 5)
    states = random.getstate(), np.random.get_state()[1].copy(), torch.get_rng_state()
    alone = await lm.sample(prompt, 10, [], seed=3)
    among, other_seed, *_, batch = await asyncio.gather(
        lm.sample(prompt, 10, [], seed=3),
        lm.sample(prompt, 10, [], seed=-3),
        lm.sample(prompt, 10, []),
        lm.sample(tokens(rng, 9), 4, [], temperature=0.5, seed=3),
        lm.batch_sample([tokens(rng, 2), prompt], 10, [], seed=3),
    )
    assert alone == among == batch[1] != other_seed
    assert (await lm.sample_next(prompt, seed=3)).token_id == alone[0]
    assert states[0] == random.getstate()
    assert (states[1] == np.random.get_state()[1]).all()
    assert torch.equal(states[2], torch.get_rng_state())


async def test_unseeded_samples_are_independent_and_share_steps(lm, rng):
    prompt = tokens(rng, 5)
    with counted(lm) as used:
        samples = await asyncio.gather(*[lm.sample(prompt, 6, [], 2.0) for _ in range(8)])
    assert len({tuple(sample) for sample in samples}) == 8
    assert used.forward_steps == 6


async def test_stop_tokens_end_a_sample_and_are_left_out(lm, rng):
    prompt = tokens(rng, 5)
    free = await lm.sample(prompt, 8, None, seed=1)
    for stop in ({free[4]}, free[4], np.int64(free[4]), torch.tensor(free[4]), iter([free[4]])):
        assert await lm.sample(prompt, 8, stop, seed=1) == free[: free.index(free[4])]
    assert await lm.sample(prompt, 0, []) == []
    assert await lm.batch_sample([], 3, []) == []


async def test_a_sample_ends_at_the_context_limit(lm, rng):
    assert len(await lm.sample(tokens(rng, lm.max_context_length - 2), 10, [])) == 3


async def test_frequencies_follow_the_rows(lm, oracle, rng):
    prompt = tokens(rng, 5)
    samples = await asyncio.gather(*[lm.sample(prompt, 1, [], 0.7, seed) for seed in range(3000)])
    assert_frequencies([token for (token,) in samples], (oracle.row(prompt) / 0.7).softmax(0))
