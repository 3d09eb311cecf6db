"""A model that transformers saved gives its own rows on MLX, or loading says why not."""

import copy
import json

import mlx_lm
import pytest
import torch
from mlx import nn

from genlm.backend.llm import AsyncMlxLM

from ..support import Oracle, assert_close, tokens
from ..support.mlx import MlxOracle
from ..support.models import build, exercise, strategy_of, tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:this model takes the slower")

HEAD, WINDOW = {"head_dim": 16}, {"sliding_window": 8}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN = EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32}
LOCAL = EXPERTS | {"num_local_experts": 4}
ROUTED = EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "num_key_value_heads": 4}
DELTA = {"num_hidden_layers": 4, "head_dim": 32, "linear_num_key_heads": 2}
DELTA |= {"linear_num_value_heads": 2, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
SECOND_FULL = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
IRREGULAR = {"num_hidden_layers": 3, "layer_types": [*MIXED["layer_types"], "full_attention"]}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 16}
PER_LAYER = {"vocab_size_per_layer_input": 512, "hidden_size_per_layer_input": 16}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 80}
ODD_YARN = {"rope_parameters": YARN | {"attention_factor": 1.5, "truncate": False}}
SHORT = {"original_max_position_embeddings": 48}
FACTORS = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8} | SHORT
LONGROPE = SHORT | {"rope_parameters": FACTORS}
EAGER = {"attn_implementation": "eager"}  # which applies Gemma 2's cap
JAMBA = {"num_experts": 4, "attn_layer_offset": 1, "use_mamba_kernels": False}

EQUAL = {
    "apertus": {},
    "deepseek_v2": ROUTED | LATENT,
    "exaone4": MIXED,
    "gemma3_text": HEAD | MIXED,
    "gemma4_text": HEAD | MIXED | PER_LAYER | {"global_head_dim": 32},
    "glm4_moe": ROUTED,
    "gpt2": {"num_key_value_heads": 4},
    "gpt_oss": HEAD | MIXED | LOCAL | {"rope_parameters": {"rope_type": "default"}},
    "granitemoehybrid": LOCAL | MAMBA | {"layer_types": ["mamba", "attention"]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "minimax_m2": HEAD | LOCAL,
    "ministral": HEAD | MIXED,
    "mixtral": LOCAL | WINDOW,
    "phi3": WINDOW,
    "qwen3_5_moe_text": QWEN | DELTA,
    "qwen3_5_text": DELTA | SECOND_FULL,
    "qwen3_next": QWEN | DELTA | SECOND_FULL,
    "qwen3_moe": QWEN,
}
# Models whose rows mlx-lm alone gets wrong.
MENDED = [
    ("deepseek_v3", ROUTED | LATENT | {"rope_interleave": False}),
    ("gemma", HEAD),
    ("gemma3_text", HEAD | WINDOW | IRREGULAR),
    ("gemma3_text", HEAD | MIXED | {"hidden_size": 48}),
    ("glm", HEAD),
    ("glm4_moe_lite", ROUTED | LATENT | {"rms_norm_eps": 0.01}),
    ("gpt_neox", {"intermediate_size": 256, "num_key_value_heads": 4}),
    ("jamba", JAMBA),
    ("llama", ODD_YARN),
    ("mamba", {"layer_norm_epsilon": 0.01}),
    ("phi3", {"hidden_act": "relu"}),
    ("qwen2", MIXED | {"use_sliding_window": True}),
    ("qwen3_moe", QWEN | {"rope_parameters": YARN, "hidden_act": "gelu"}),
    ("starcoder2", {}),
]
REFUSED = [
    ("cohere2", WINDOW | IRREGULAR, "order of its layer_types"),
    ("gpt2", EQUAL["gpt2"] | {"scale_attn_by_inverse_layer_idx": True}, "inverse_layer_idx=True"),
    ("gpt_bigcode", {"multi_query": False}, "multi_query"),
    ("gpt_oss", EQUAL["gpt_oss"] | {"swiglu_limit": 1.0}, "swiglu_limit=1.0"),
    ("jamba", JAMBA | {"hidden_act": "relu"}, "hidden_act='relu'"),
    ("llama", {"hidden_act": "tanh"}, "hidden_act='tanh'"),
    ("qwen2_moe", QWEN | {"norm_topk_prob": True}, "norm_topk_prob=True"),
]


def save(folder, family, config):
    model = build(family, **copy.deepcopy(config))
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return model


def error(lm, model, context):
    expected = Oracle(model, len(lm.byte_vocab)).row(context)
    return (lm.next_token_logprobs_sync(context) - expected).abs().max()


@pytest.mark.parametrize(("family", "config"), EQUAL.items(), ids=EQUAL)
def test_rows_are_those_of_transformers(family, config, tmp_path, rng):
    model = save(tmp_path, family, config)
    with AsyncMlxLM.from_name(tmp_path) as lm:
        assert error(lm, model, tokens(rng, 30)) < 1e-3


@pytest.mark.parametrize(("family", "config"), MENDED, ids=[family for family, _ in MENDED])
def test_a_setting_that_mlx_lm_ignores_is_followed(family, config, tmp_path, rng):
    model = save(tmp_path, family, config)
    with AsyncMlxLM.from_name(tmp_path) as lm:
        assert error(lm, model, tokens(rng, 30)) < 1e-4  # the wrong GELU moves rows by about 1e-3


@pytest.mark.parametrize(("budget", "path"), [(None, "packed"), (0, "recompute")])
@pytest.mark.parametrize(
    ("family", "config"),
    [("mistral", WINDOW), ("gemma2", HEAD | WINDOW | EAGER), ("phi3", LONGROPE)],
)
def test_windows_and_longrope_hold_on_each_path(family, config, budget, path, tmp_path, rng):
    """The contexts grow past the window, and past the length of the short factors."""
    model = save(tmp_path, family, config)
    with AsyncMlxLM.from_name(tmp_path, kv_cache_bytes=budget) as lm:
        assert strategy_of(lm).name == path
        exercise(lm, Oracle(model), rng)


@pytest.mark.parametrize(("family", "config", "cause"), REFUSED, ids=[f for f, *_ in REFUSED])
def test_a_setting_that_cannot_be_followed_is_refused(family, config, cause, tmp_path):
    save(tmp_path, family, config)
    with pytest.raises(ValueError, match=rf"{cause}.*backend='hf'"):
        AsyncMlxLM.from_name(tmp_path)


def test_a_routing_bias_that_mlx_lm_drops_is_refused(tmp_path):
    model = save(tmp_path, "ernie4_5_moe", {"moe_num_experts": 4, "moe_k": 2} | EXPERTS)
    AsyncMlxLM.from_name(tmp_path).cleanup()
    with torch.no_grad():
        model.model.layers[1].mlp.gate.moe_statics.e_score_correction_bias[0, 1] = 0.5
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"e_score_correction_bias.*backend='hf'"):
        AsyncMlxLM.from_name(tmp_path)


def load_alone(folder):
    """mlx-lm's own model, from a config in the older form that published models have."""
    config = json.loads((folder / "config.json").read_text())
    rope = config.pop("rope_parameters")
    scaling = None if rope["rope_type"] == "default" else rope | {"type": rope["rope_type"]}
    config |= {"rope_theta": rope["rope_theta"], "rope_scaling": scaling}
    (folder / "config.json").write_text(json.dumps(config))
    return mlx_lm.load(folder)


@pytest.mark.parametrize(
    ("family", "config"), [("llama", ODD_YARN), ("phi3", LONGROPE), ("mistral", WINDOW)]
)
def test_a_model_passed_in_follows_its_arguments_and_is_unchanged(family, config, tmp_path, rng):
    source, context = save(tmp_path, family, config), tokens(rng, 30)
    model, _ = load_alone(tmp_path)
    with AsyncMlxLM(model, tokenizer()) as lm:
        assert error(lm, source, context) < 1e-3
    assert (MlxOracle(model).row(context) - Oracle(source).row(context)).abs().max() > 0.01


@pytest.mark.parametrize(("family", "config"), [("glm", HEAD), ("gemma2", HEAD | WINDOW | EAGER)])
def test_a_model_passed_in_follows_the_config_beside_its_tokenizer(family, config, tmp_path, rng):
    source = save(tmp_path, family, config)
    with AsyncMlxLM(*mlx_lm.load(tmp_path)) as lm:
        assert error(lm, source, tokens(rng, 30)) < 1e-3


def test_a_rotary_embedding_that_the_user_chose_stays(tmp_path, rng):
    save(tmp_path, "llama", ODD_YARN)
    (model, _), context = load_alone(tmp_path), tokens(rng, 30)
    for layer in model.layers:
        layer.self_attn.rope = nn.RoPE(16, base=50)
    with AsyncMlxLM(model, tokenizer()) as lm:
        assert_close(lm.next_token_logprobs_sync(context), MlxOracle(model).row(context))


def test_a_glm_whose_config_is_not_known_is_refused(tmp_path):
    save(tmp_path, "glm", HEAD)
    with pytest.raises(ValueError, match=r"partial_rotary_factor.*from_name"):
        AsyncMlxLM(load_alone(tmp_path)[0], tokenizer())


@pytest.mark.parametrize("family", ["opt", "olmo", "gemma3_text"])  # the last has no full layer
def test_a_model_that_mlx_lm_lacks_is_told_its_backend(family, tmp_path):
    save(tmp_path, family, HEAD)
    with pytest.raises(ValueError, match=rf"(?s)'{family}' model.*backend='hf'"):
        AsyncMlxLM.from_name(tmp_path)
