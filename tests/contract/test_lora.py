"""Adapters on the backends with weights, against peft."""

import asyncio
import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from genlm.backend.llm import NonFiniteError

from ..support import (
    Oracle,
    assert_close,
    assert_rows,
    counted,
    load_plain,
    save_adapter,
    save_tiny_model,
    tokens,
    with_lora,
)
from ..support.backends import with_weights
from ..support.internals import audit
from ..support.research import assert_words
from ..support.traffic import run_traffic

pytestmark = with_weights


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    """name -> (folder, oracle). The last also adapts the output layer."""
    made, patterns = {}, {"rank_pattern": {"v_proj": 4}, "alpha_pattern": {"down_proj": 5}}
    for seed, targets in enumerate([("q_proj", "v_proj"), ("down_proj",), ("k_proj", "lm_head")]):
        path = tmp_path_factory.mktemp("adapter")
        made[f"adapter{seed}"] = path, save_adapter(tiny_model, path, seed, targets, **patterns)
    return made


@pytest.fixture
def oracles(lm, adapters, tiny_oracle):
    for name, (path, _) in adapters.items():
        lm.add_new_lora(path, name)
    yield {None: tiny_oracle} | {name: oracle for name, (_, oracle) in adapters.items()}
    for name in adapters:
        lm.remove_lora(name)


@pytest.mark.equivalence
async def test_adapters_mix_in_one_batch_and_share_nothing(lm, oracles, rng):
    context = tokens(rng, 40)
    for _ in range(2):
        rows = await asyncio.gather(*[lm.next_token_logprobs(context, name) for name in oracles])
        for row, oracle in zip(rows, oracles.values(), strict=True):
            assert_close(row, oracle.row(context))
        assert all((row - rows[0]).abs().max() > 0.05 for row in rows[1:])
        context = context + tokens(rng, 1)
    pair = context[:20], context[20:]
    scores = await asyncio.gather(*[lm.score(*pair, name) for name in oracles])
    for actual, oracle in zip(scores, oracles.values(), strict=True):
        assert_close(actual, oracle.score(*pair))


async def test_mixed_traffic(lm, oracles, rng):
    await run_traffic(lm, oracles, rng, rounds=8, size=12)


async def test_sampling_uses_the_adapter(lm, oracles, rng):
    prompt = tokens(rng, 5)
    sampled = await lm.sample(prompt, 6, [], temperature=0, lora_name="adapter1")
    assert sampled == oracles["adapter1"].rows(prompt + sampled[:-1])[4:].argmax(1).tolist()


async def test_new_weights_under_the_same_name_and_path(lm, tiny_model, tmp_path, rng):
    context = tokens(rng, 70)
    old = save_adapter(tiny_model, tmp_path, seed=10)
    lm.add_new_lora(str(tmp_path))
    assert_close(await lm.next_token_logprobs(context, "lora_1"), old.row(context))
    new = save_adapter(tiny_model, tmp_path, seed=11)
    early = asyncio.create_task(lm.next_token_logprobs([*context, 1], "lora_1"))
    await asyncio.sleep(0)
    lm.add_new_lora(str(tmp_path))
    contexts = [context, [*context, 1]]
    with counted(lm) as used:
        assert_rows(await lm.batch_next_token_logprobs(contexts, "lora_1"), contexts, new)
    assert used.cache_hits == 0
    assert_close(await early, old.row([*context, 1]))
    lm.remove_lora("lora_1")
    with pytest.raises(ValueError, match="unknown LoRA adapter 'lora_1'"):
        await lm.next_token_logprobs(context, "lora_1")
    with pytest.raises(ValueError, match="unknown LoRA adapter 'lora_1'"):
        lm.remove_lora("lora_1")


async def test_hundreds_of_adapters_outlive_their_folders(lm, adapters, tmp_path, rng):
    sources = list(adapters.values())
    for n in range(200):
        shutil.copytree(sources[n % 3][0], tmp_path / "copy")
        lm.add_new_lora(tmp_path / "copy", f"many{n}")
        shutil.rmtree(tmp_path / "copy")
    for size in (1, 1, 30, 1, 5):
        context, picked = tokens(rng, 6), rng.sample(range(200), size)
        rows = await asyncio.gather(*[lm.next_token_logprobs(context, f"many{n}") for n in picked])
        for row, n in zip(rows, picked, strict=True):
            assert_close(row, sources[n % 3][1].row(context))
    for n in range(200):
        lm.remove_lora(f"many{n}")


@pytest.mark.equivalence
async def test_base_queries_stay_exact_past_every_adapter_slot(lm, adapters, tiny_oracle, rng):
    path, adapted = adapters["adapter2"]
    for count in range(1, 7):
        lm.add_new_lora(path, f"slot{count}")
        context = tokens(rng, 5)
        names = [None, *(f"slot{n}" for n in range(1, count + 1))]
        base, *rows = await asyncio.gather(*[lm.next_token_logprobs(context, n) for n in names])
        assert_close(base, tiny_oracle.row(context))
        assert_rows(rows, [context] * count, adapted)
        pair = context, tokens(rng, 3)
        assert_close(await lm.score(*pair), tiny_oracle.score(*pair))
    for name in names[1:]:
        lm.remove_lora(name)


async def test_an_adapter_that_gives_nan_fails_its_own_queries_alone(
    lm, oracles, adapters, tmp_path, rng
):
    file = shutil.copytree(adapters["adapter0"][0], tmp_path / "nan") / "adapter_model.safetensors"
    save_file({key: value * math.nan for key, value in load_file(file).items()}, file)
    for _ in range(5):  # so that it has been in every slot
        lm.add_new_lora(file.parent, "nan")
        context = tokens(rng, 35)
        calls = [lm.next_token_logprobs(context, name) for name in ("nan", *oracles)]
        failed, *rows = await asyncio.gather(*calls, return_exceptions=True)
        assert isinstance(failed, NonFiniteError)
        for row, oracle in zip(rows, oracles.values(), strict=True):
            assert_close(row, oracle.row(context))
    lm.remove_lora("nan")
    audit(lm)


async def test_loading_others_between_two_equal_steps(lm, oracles, adapters, rng):
    """vLLM may reload the adapter into another slot while the step's mapping looks unchanged."""
    context = tokens(rng, 5)
    for extra in (0, 4, 5, 7):
        for _ in range(extra):
            lm.add_new_lora(adapters["adapter1"][0], "passing")
        context = context + tokens(rng, 1)
        row = await lm.next_token_logprobs(context, "adapter0")
        assert_close(row, oracles["adapter0"].row(context))
    lm.remove_lora("passing")


@pytest.mark.parametrize(
    ("settings", "saving"),
    [
        ({"target_modules": ["q_proj", "lm_head"]}, {}),
        ({"target_modules": ["q_proj", "embed_tokens"]}, {}),
        ({}, {"save_embedding_layers": True}),
        ({}, {"safe_serialization": False}),
        ({"ensure_weight_tying": True, "bias": "all", "modules_to_save": ["score"]}, {}),
    ],
)
async def test_folders_as_peft_saves_them(lm, tiny_model, tmp_path, rng, settings, saving):
    model, context = with_lora(load_plain(tiny_model), **settings), tokens(rng, 9)
    model.save_pretrained(tmp_path, **saving)
    file = tmp_path / "adapter_config.json"
    file.write_text(file.read_text(), encoding="utf-8-sig")
    lm.add_new_lora(tmp_path, "a")
    assert_close(await lm.next_token_logprobs(context, "a"), Oracle(model).row(context))
    lm.remove_lora("a")


@pytest.mark.parametrize("layer", ["lm_head", "model.embed_tokens"])
def test_a_trained_or_misshapen_embedding_is_refused(lm, tiny_model, tmp_path, layer):
    model = with_lora(load_plain(tiny_model), target_modules=[layer])
    with torch.no_grad():
        model.get_base_model().get_submodule(layer).base_layer.weight[-1, -1] += 1e-3
    model.save_pretrained(tmp_path / "trained", save_embedding_layers=True)
    with pytest.raises(ValueError, match=rf"whole '{layer}\.weight' that is not the model's"):
        lm.add_new_lora(tmp_path / "trained")
    save_adapter(save_tiny_model(tmp_path / "other", hidden_size=32), tmp_path / "a", 0, [layer])
    with pytest.raises(ValueError, match=r"wide in the adapter|wrong shape"):
        lm.add_new_lora(tmp_path / "a")


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_a_damaged_file_is_named(lm, adapters, tmp_path, name):
    shutil.copytree(adapters["adapter0"][0], tmp_path / "a")
    (tmp_path / "a" / name).write_text("{")
    with pytest.raises(ValueError, match=f"could not read.*{name}"):
        lm.add_new_lora(tmp_path / "a")


async def test_a_high_rank(lm, backend, tiny_model, tmp_path):
    oracle = save_adapter(tiny_model, tmp_path, seed=0, r=48)
    if backend == "vllm":
        with pytest.raises(ValueError, match=r"engine_opts=\{'max_lora_rank': 64\}"):
            lm.add_new_lora(tmp_path, "a")
    else:
        lm.add_new_lora(tmp_path, "a")
        assert_close(await lm.next_token_logprobs([1, 2], "a"), oracle.row([1, 2]))
        lm.remove_lora("a")


@pytest.mark.equivalence
async def test_unusable_adapters_are_refused(lm, oracles, tmp_path, rng):
    with pytest.raises(ValueError, match=r"no LoRA adapter at .*adapter_config\.json"):
        lm.add_new_lora(tmp_path / "missing", "adapter0")
    misfits = [{"hidden_size": 128}, {"intermediate_size": 64}, {"num_hidden_layers": 3}]
    for n, config in enumerate([*misfits, {"num_key_value_heads": 1}]):
        save_adapter(save_tiny_model(tmp_path / f"model{n}", **config), tmp_path / f"lora{n}", 0)
        with pytest.raises(ValueError, match="can't be applied exactly"):
            lm.add_new_lora(tmp_path / f"lora{n}", "adapter0")
    file = tmp_path / "lora0" / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"init_lora_weights": "pissa"}))
    with pytest.raises(ValueError, match="changes the base model's weights"):
        lm.add_new_lora(file.parent, "adapter0")
    context = tokens(rng, 5)
    for name, oracle in oracles.items():
        assert_close(await lm.next_token_logprobs(context, name), oracle.row(context))


@pytest.mark.equivalence
def test_a_peft_model_is_copied_as_it_is_now(lm, tiny_model, rng):
    targets = {"target_modules": ["q_proj", "down_proj", "lm_head"], "rank_pattern": {"q_proj": 4}}
    policy, context = with_lora(load_plain(tiny_model), use_rslora=True, **targets), tokens(rng, 9)
    first = Oracle(policy).row(context)
    lm.add_new_lora(policy, "first")
    policy.add_adapter("other", policy.peft_config["default"])
    policy.set_adapter("other")
    lm.add_new_lora(policy, "second")
    assert_words(lm, Oracle(policy), "the rain", lora_name="second")
    second = Oracle(policy).row(context)
    with torch.no_grad():
        for name, weight in policy.named_parameters():
            weight *= "lora_" not in name
    for name, expected in ("first", first), ("second", second):
        assert_close(lm.next_token_logprobs_sync(context, name), expected)
        assert_close(lm.top_logprobs_sync(context, 2, name).logprobs, expected.topk(2).values)
        lm.remove_lora(name)
    assert (first - second).abs().max() > 0.1


def test_a_peft_model_with_other_trained_weights_is_refused(lm, tiny_model):
    policy = with_lora(load_plain(tiny_model), modules_to_save=["lm_head"])
    unfrozen = with_lora(load_plain(tiny_model))
    unfrozen.get_input_embeddings().requires_grad_()
    for model, layer in (policy, "lm_head"), (unfrozen, "embed_tokens"):
        with torch.no_grad():
            for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
                weight += 0.1
        with pytest.raises(ValueError, match=f"{layer}.*not the model's own"):
            lm.add_new_lora(model, "refused")
