"""`update_weights`, on engines of their own."""

import asyncio
import shutil

import pytest
import torch
from transformers import GenerationConfig

from genlm.backend import AsyncTransformer, load_model_by_name

from .conftest import OPTIONS
from .hf.models import build, serve, tokenizer
from .support import Oracle, assert_close, load_plain, save_adapter, save_tiny_model, tokens

SETUPS = {
    "hf": ("hf", {}),
    "mlx": ("mlx", {}),
    "vllm": pytest.param("vllm", {}, marks=pytest.mark.equivalence),
    "two workers": ("vllm", {"tensor_parallel_size": 2}),
}
Q = "model.layers.0.self_attn.q_proj.weight"


@pytest.mark.parametrize(("name", "engine_opts"), SETUPS.values(), ids=SETUPS)
async def test_updates(name, engine_opts, tmp_path, rng, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_SIM_MULTI_NUMA", "1")
    tied = not engine_opts
    first, second, third = (
        save_tiny_model(tmp_path / str(seed), seed=seed, tie_word_embeddings=tied)
        for seed in range(3)
    )
    GenerationConfig(eos_token_id=[7, 8]).save_pretrained(first)
    options = {key: value | engine_opts for key, value in OPTIONS[name].items()}
    context = tokens(rng, 40)

    async def assert_serves(model):
        for each in (context, [*context, 1], [*context, 2]):
            assert_close(await lm.next_token_logprobs(each), Oracle(model).row(each))

    with load_model_by_name(first, name, options) as lm:
        for token, reason in ((0, "stop"), (8, "stop"), (9, "length")):
            assert (await lm.generate(context, 2, allowed=[token])).finish_reason == reason
        save_adapter(first, tmp_path / "adapter", seed=0)
        lm.add_new_lora(tmp_path / "adapter", "a")
        old, new = load_plain(first), load_plain(second)
        await assert_serves(old)

        weights = dict(new.named_parameters())
        for source, message in [
            (tmp_path / "nowhere", "does not exist"),
            (tmp_path / "adapter", "add_new_lora"),
            (save_tiny_model(tmp_path / "wide", intermediate_size=64), "shape|ties"),
            (save_tiny_model(tmp_path / "deep", num_hidden_layers=3), "layers.2"),
            (save_tiny_model(tmp_path / "flat", num_hidden_layers=1), "is missing"),
            (weights | {"model.nothing.weight": weights[Q]}, "no weight named 'model.nothing"),
            (weights | {Q: weights[Q][:3]}, r"has shape \(3, 64\)"),
            ([], "no weights were given"),
        ]:
            with pytest.raises(ValueError, match=message):
                lm.update_weights(source)
        lm.clear_cache()
        await assert_serves(old)

        # Neither of these has reached the engine yet, and one takes many passes.
        early = asyncio.create_task(lm.next_token_logprobs([*context, 3]))
        rollout = asyncio.create_task(lm.generate(context, 5, stop_ids=[]))
        await asyncio.sleep(0)
        lm.update_weights(second)
        await assert_serves(new)
        assert_close(await early, Oracle(old).row([*context, 3]))
        generation = await rollout
        assert_close(generation.logprobs, Oracle(old).score(context, generation.token_ids))
        adapted = save_adapter(second, tmp_path / "again", seed=0)
        assert_close(await lm.next_token_logprobs(context, "a"), adapted.row(context))

        for key in (Q, "model.norm.weight"):  # a part of a fused layer, then on top of that
            weights[key].data *= -0.5
            lm.update_weights([(key, weights[key])])
            await assert_serves(new)

        lm.update_weights(third)
        last = load_plain(third)
        await assert_serves(last)
        shutil.rmtree(third)
        if name == "vllm":
            with pytest.raises(ValueError, match="has changed since it was loaded"):
                lm.update_weights({Q: weights[Q]})
        lm.update_weights(old.state_dict())
        await assert_serves(old)
        lm._batcher.audit()


def test_an_update_is_written_into_the_users_model_however_it_is_named(rng):
    model, context = build(tie_word_embeddings=True), tokens(rng, 5)
    with serve(model) as lm:
        swapped = {
            Q: model.get_parameter(Q.replace(".0.", ".1.")),
            Q.replace(".0.", ".1."): model.get_parameter(Q),
        }
        expected = {key: value.clone() for key, value in swapped.items()}
        lm.update_weights((f"module._orig_mod.{key}", value) for key, value in swapped.items())
        assert all(torch.equal(model.get_parameter(key), value) for key, value in expected.items())
        assert_close(lm.next_token_logprobs_sync(context), Oracle(model).row(context))
        head = model.lm_head.weight
        with pytest.raises(ValueError, match="ties"):
            lm.update_weights({"lm_head.weight": head + 1, "model.embed_tokens.weight": head})


async def test_calls_from_other_threads_get_the_old_weights_or_the_new_and_never_a_mix(rng):
    models = [build(), build(initializer_range=0.2)]
    contexts = [tokens(rng, 4) for _ in range(6)]
    expected = [torch.stack([Oracle(model).row(c) for c in contexts]) for model in models]

    def update():
        for turn in range(10):
            lm.update_weights(models[turn % 2].state_dict())

    with AsyncTransformer(build(), tokenizer()) as lm:
        updating, seen = asyncio.create_task(asyncio.to_thread(update)), set()
        while not updating.done():
            await lm.next_token_logprobs(contexts[0])  # so that a part of the batch is cached
            rows = await lm.batch_next_token_logprobs(contexts)
            (which,) = [i for i in (0, 1) if torch.allclose(rows, expected[i], atol=1e-3)]
            seen.add(which)
        await updating
        assert_close(await lm.batch_next_token_logprobs(contexts), expected[1])
    assert 0 in seen
