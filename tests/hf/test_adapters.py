"""Kinds of adapter, against peft."""

import asyncio
import copy
import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import Gemma3Config, Gemma3ForConditionalGeneration

from ..support import Oracle, assert_close, counted, tokens
from ..support.models import SMALL, build, exercise, serve, strategy_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def adapt(model, path, seed=0, **config):
    config = {"r": 4, "init_lora_weights": False, "target_modules": ["q_proj"]} | config
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        adapted = get_peft_model(copy.deepcopy(model), LoraConfig(**config))
    adapted.save_pretrained(path, save_embedding_layers=False)
    return Oracle(adapted)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True}),
        ("llama", {"rank_pattern": {"0.self_attn.q_proj": 2}, "alpha_pattern": {"q_proj": 3}}),
        ("llama", {"target_modules": ["lm_head", "k_proj"]}),
        ("gemma", {"target_modules": ["embed_tokens", "q_proj"]}),
        ("gemma", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("gpt2", {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True}),
        ("opt", {"target_modules": ["fc1", "v_proj"]}),
        ("bloom", {"target_modules": ["query_key_value"]}),
    ],
)
async def test_rows_match_peft(family, config, tmp_path, rng):
    model, context = build(family), tokens(rng, 9)
    oracles = {name: adapt(model, tmp_path / name, i, **config) for i, name in enumerate("ab")}
    with serve(model) as lm:
        for name in oracles:
            lm.add_new_lora(tmp_path / name, name)
        exercise(lm, oracles["a"], rng, "a")
        oracles[None] = Oracle(model)
        with counted(lm) as used:
            rows = await asyncio.gather(*(lm.next_token_logprobs(context, n) for n in oracles))
        assert used.forward_steps == (1 if strategy_of(lm).name == "packed" else 3)
    for row, oracle in zip(rows, oracles.values(), strict=True):
        assert_close(row, oracle.row(context))


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "changes the base"),
        ({"bias": "all"}, "bias"),
    ],
)
def test_an_inexact_adapter_is_refused(config, reason, tmp_path):
    model = build(attention_bias=True)
    adapt(model, tmp_path, **config)
    for parameter in model.parameters():  # as if training had moved the adapter's copies away
        parameter.data += 1e-4
    with serve(model) as lm, pytest.raises(ValueError, match=reason):
        lm.add_new_lora(tmp_path, "a")


@pytest.mark.parametrize(
    ("other", "reason"),
    [({"num_hidden_layers": 3}, "no linear layer"), ({"hidden_size": 32}, "wide")],
)
def test_another_models_adapter_is_refused(other, reason, tmp_path):
    adapt(build(**other), tmp_path)
    with serve(build()) as lm, pytest.raises(ValueError, match=reason):
        lm.add_new_lora(tmp_path, "a")


@pytest.mark.parametrize("prefix", ["model.language_model.", "language_model.model."])
def test_gemma_3_with_vision_keys_under_new_and_old_names(prefix, tmp_path, rng):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    config = Gemma3Config(text_config=SMALL, vision_config=vision, image_token_index=511)
    model, file = Gemma3ForConditionalGeneration(config), tmp_path / "adapter_model.safetensors"
    oracle, weights = adapt(model, tmp_path), load_file(file)
    assert any("vision_tower" in key for key in weights)
    renamed = {k.replace("model.language_model.", prefix): v.clone() for k, v in weights.items()}
    save_file(renamed, file)
    context = tokens(rng, 9)
    with serve(model) as lm:
        lm.add_new_lora(tmp_path, "a")
        assert_close(lm.next_token_logprobs_sync(context, "a"), oracle.row(context))


def test_a_setting_that_we_do_not_know_is_refused(tmp_path):
    adapt(build(), tmp_path)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"use_new_idea": True}))
    with serve(build()) as lm, pytest.raises(ValueError, match="use_new_idea"):
        lm.add_new_lora(tmp_path, "a")


def test_a_layer_that_the_model_bypasses_is_refused(tmp_path):
    model = build()
    model.unused = torch.nn.Linear(4, 4)
    adapt(model, tmp_path, target_modules=["unused", "q_proj"])
    with serve(model) as lm, pytest.raises(ValueError, match="does not call 'unused'"):
        lm.add_new_lora(tmp_path, "a")


def test_a_peft_model_is_served_with_its_own_adapter(tmp_path, rng):
    oracle = adapt(build(), tmp_path)
    with serve(oracle.model) as lm:
        assert strategy_of(lm).name == "packed"
        exercise(lm, oracle, rng)
