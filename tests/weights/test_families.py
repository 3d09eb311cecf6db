"""`update_weights` on families whose checkpoints differ from their modules, in your process."""

import pytest
from transformers import AutoConfig, AutoModelForImageTextToText

from genlm.backend import load_model_by_name
from genlm.backend.llm import AsyncMlxLM

from ..support import Oracle, assert_close, tokens
from ..support.models import SMALL, build, tokenizer
from ..support.updates import exercise_updates, perturbed

EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GATED_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
WINDOW = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "gemma3_text": WINDOW | {"head_dim": 16, "tie_word_embeddings": False},
    "qwen3_next": GATED_DELTA | EXPERTS | {"shared_expert_intermediate_size": 32},
    "mixtral": {"num_local_experts": 2, "num_hidden_layers": 1},
    "gpt2": {"num_hidden_layers": 1},
}


def save(model, folder):
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.filterwarnings("ignore:this model takes the slower")
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", ["hf", "mlx"])
def test_every_way_to_update_equals_a_fresh_load(name, family, tmp_path, rng):
    model = build(family, **FAMILIES[family])
    with load_model_by_name(save(model, tmp_path / "model"), name) as lm:
        exercise_updates(lm, Oracle(model), tmp_path / "model", tmp_path, rng, singles=6)


def test_an_mlx_model_that_was_passed_in_is_known_by_its_arguments(tmp_path, rng):
    model = build("qwen3_next", **FAMILIES["qwen3_next"])
    other = build("qwen3_next", **FAMILIES["qwen3_next"], rms_norm_eps=0.1)
    with load_model_by_name(save(model, tmp_path / "model"), "mlx") as loaded:
        passed_in = loaded.model
    with AsyncMlxLM(passed_in, tokenizer()) as lm:
        with pytest.raises(ValueError, match=r"rms_norm_eps=0\.1"):
            lm.update_weights(save(other, tmp_path / "other"))
        exercise_updates(lm, Oracle(model), tmp_path / "model", tmp_path, rng, singles=2)


@pytest.mark.parametrize("name", ["hf", "mlx"])
def test_a_multimodal_model_takes_text_only_names_and_the_reverse(name, tmp_path, rng):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=SMALL | WINDOW | {"head_dim": 16},
        vision_config=vision | {"num_attention_heads": 1, "image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    both = AutoModelForImageTextToText.from_config(config).eval()
    text, context = build("gemma3_text", **WINDOW, head_dim=16), tokens(rng, 20)
    for served, trained in ((both, perturbed(text)), (text, perturbed(both))):
        with load_model_by_name(save(served, tmp_path / served.config.model_type), name) as lm:
            lm.update_weights(trained.named_parameters())
            assert_close(lm.next_token_logprobs_sync(context), Oracle(trained).row(context))


@pytest.mark.parametrize("name", ["hf", "mlx"])
def test_a_setting_that_was_overridden_at_loading_stays(name, tmp_path, rng):
    override, context = {"rms_norm_eps": 0.1}, tokens(rng, 5)
    options = {"hf": {"hf_opts": override}, "mlx": {"mlx_opts": {"model_config": override}}}
    old, new = build(**override), perturbed(build(**override))
    with load_model_by_name(save(build(), tmp_path / "old"), name, options[name]) as lm:
        for folder, model in ((save(new, tmp_path / "new"), new), (tmp_path / "old", old)):
            lm.update_weights(folder)
            assert_close(lm.next_token_logprobs_sync(context), Oracle(model).row(context))
        with pytest.raises(ValueError, match=r"rms_norm_eps=0\.2"):
            lm.update_weights(save(build(rms_norm_eps=0.2), tmp_path / "other"))
