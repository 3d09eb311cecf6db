"""Images on real engines, against transformers' own forward pass with the pixels.

LLaVA is in `test_saved_models.py`, and soft prompts are tried on the engines of other tests.
"""

import copy

import pytest
import torch

from genlm.backend.llm import EngineDeadError
from genlm.backend.llm._checkpoints.layer_names import is_for_other_media
from genlm.backend.llm._inputs import FIRST_INPUT_ID, Input

from ..support import assert_close, counted, vision
from ..support.engines import start
from ..support.input_traffic import (
    assert_inputs_stay_apart,
    assert_particles_cost_a_token_each,
    text,
)
from ..support.internals import engine_of, on_workers
from ..support.updates import perturbed
from ..support.vision import picture
from ..support.vllm_inputs import exercise_images

SMALL_STEPS = {
    "max_num_batched_tokens": 40,
    "kv_cache_memory_bytes": 1 << 28,
    "worker_extension_cls": "tests.plugins.workers.Inspector",
}


async def assert_an_evicted_image_is_computed_again(lm, oracle, rng, blocks):
    """Its blocks go from the last to the first, so at some point only a part of it is cached."""
    prompt = text(rng, 20) + oracle.add(lm, [picture(4, 32, 32)])
    inside = [n for n, token in enumerate(prompt) if token >= FIRST_INPUT_ID]
    assert inside[0] < 32 < inside[-1] < len(prompt) <= 64
    lm.clear_cache()
    await lm.next_token_logprobs(prompt)
    before, token = lm.stats.tokens_evicted, 0
    while lm.stats.tokens_evicted == before:
        count = blocks - 2 if not token else 1
        await lm.batch_next_token_logprobs([[token + n] for n in range(1, count + 1)])
        token += count
    with counted(lm) as used:
        assert_close(await lm.next_token_logprobs(prompt), oracle.row(prompt), oracle.tolerance)
    assert used.tokens_computed == len(prompt) - 32


def assert_images_follow_updates(lm, oracle, prompt):
    old, new = oracle.model, perturbed(oracle.model)
    same_tower = copy.deepcopy(new)
    same_tower.load_state_dict(
        {name: w for name, w in old.state_dict().items() if is_for_other_media(name)}, strict=False
    )
    lm.update_weights(same_tower.state_dict())
    oracle.model = same_tower
    assert_close(lm.next_token_logprobs_sync(prompt), oracle.row(prompt))

    lm.update_weights(new.state_dict())
    with pytest.raises(ValueError, match="update_weights changed the vision tower"):
        lm.next_token_logprobs_sync(prompt)
    with pytest.raises(ValueError, match="save the model and load it again"):
        oracle.add(lm, [picture(0)])

    lm.update_weights(old.state_dict())
    oracle.model = old
    prompt = oracle.add(lm, [picture(0)])
    assert_close(lm.next_token_logprobs_sync(prompt), oracle.row(prompt))


@pytest.mark.equivalence
async def test_positions_with_three_axes_on_vllm(tmp_path, rng):
    oracle = vision.save("qwen2_vl", tmp_path)
    with start(tmp_path, SMALL_STEPS | {"num_gpu_blocks_override": 41}, cache_size=0) as lm:
        on_workers(lm, "read_token_ids", True)
        with pytest.raises(ValueError, match="own embeddings did not give those tokens' row"):
            oracle.add(lm, [picture(0)])
        on_workers(lm, "read_token_ids", False)

        prompt, other = await exercise_images(lm, oracle, rng)
        assert_inputs_stay_apart(lm, oracle, prompt, other)
        assert_particles_cost_a_token_each(lm, oracle, prompt, rng, steps=2)
        await assert_an_evicted_image_is_computed_again(lm, oracle, rng, 40)
        assert_images_follow_updates(lm, oracle, prompt)

        soft = lm.add_embeddings(torch.ones(5, 64))
        on_workers(lm, "compile_to_fail")
        await lm.next_token_logprobs(soft)
        on_workers(lm, "bypass_embedding_layer", 4)
        with pytest.raises(EngineDeadError, match="bypassed its embedding layer"):
            await lm.next_token_logprobs(soft[1:])


@pytest.mark.equivalence
async def test_two_way_attention_on_vllm(tmp_path, rng):
    oracle = vision.save("gemma3", tmp_path)
    with start(tmp_path, SMALL_STEPS | {"num_gpu_blocks_override": 121}, cache_size=0) as lm:
        prompt, other = await exercise_images(lm, oracle, rng)
        assert_inputs_stay_apart(lm, oracle, prompt, other)
        assert_particles_cost_a_token_each(lm, oracle, prompt, rng, steps=2)
        await assert_an_evicted_image_is_computed_again(lm, oracle, rng, 40)
        ids = range(FIRST_INPUT_ID, FIRST_INPUT_ID + 41)
        with pytest.raises(ValueError, match="holds only 40; raise max_num_batched_tokens"):
            engine_of(lm).load_inputs([Input(ids, torch.zeros(41, 64), is_two_way=True)])


@pytest.mark.slow
async def test_a_hybrid_with_three_axes(tmp_path, rng):
    oracle = vision.save("qwen3_5", tmp_path)
    oracle.tolerance = 0.1  # plain positions would move a row by 0.3
    with start(tmp_path, SMALL_STEPS | {"dtype": "bfloat16"}, cache_size=0) as lm:
        await exercise_images(lm, oracle, rng)
