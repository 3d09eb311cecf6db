"""Images on real engines, against transformers' own forward pass with the pixels."""

import pytest
import torch

from ..support import assert_close, counted, vision
from ..support.engines import start
from ..support.input_traffic import (
    assert_inputs_stay_apart,
    assert_particles_cost_a_token_each,
    run_input_traffic,
    text,
)
from ..support.internals import audit, overlapping
from ..support.updates import perturbed
from ..support.vision import picture

CRAMPED = {
    "max_num_batched_tokens": 40,
    "num_gpu_blocks_override": 48,
    "kv_cache_memory_bytes": 1 << 28,
}


async def exercise_images(lm, oracle, rng, rounds=4):
    one, other = (oracle.add(lm, ["what is", picture(seed), "here"]) for seed in (0, 1))
    several = oracle.add(lm, [picture(2, 24, 32), "and", picture(0)], ["a"], [picture(3, 16, 16)])
    assert_inputs_stay_apart(lm, oracle, one, other)
    assert_particles_cost_a_token_each(lm, oracle, one, rng, steps=2)
    await run_input_traffic(lm, {None: oracle}, [one, other, several], rng, rounds, 8)
    with overlapping(lm), counted(lm) as used:
        made = await lm.generate(several, 5, allowed=text(rng, 9), stop_ids=[])
        assert_close(made.logprobs, oracle.score(several, made.token_ids), oracle.tolerance)
        await run_input_traffic(lm, {None: oracle}, [one, other, several], rng, rounds, 8)
    assert used.guesses > used.guesses_wasted and used.tokens_evicted
    audit(lm)


@pytest.mark.equivalence
async def test_positions_with_three_axes_on_vllm(tmp_path, rng):
    oracle = vision.save("qwen2_vl", tmp_path)
    with start(tmp_path, CRAMPED | {"num_gpu_blocks_override": 12}, cache_size=0) as lm:
        await exercise_images(lm, oracle, rng)


@pytest.mark.equivalence
async def test_two_way_attention_on_vllm(tmp_path, rng):
    oracle = vision.save("gemma3", tmp_path)
    with start(tmp_path, CRAMPED, cache_size=0) as lm:
        await exercise_images(lm, oracle, rng)
