"""A model that transformers saved gives its own rows on MLX, or loading says why not."""

import copy

import pytest

from genlm.backend.llm import AsyncMlxLM

from ..support import Oracle, tokens
from ..support.models import build, exercise, strategy_of, tokenizer

pytestmark = pytest.mark.filterwarnings(
    "error:mlx-lm ignores", "ignore:this model takes the slower"
)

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
DIFFERENT = [
    ("gemma2", HEAD | WINDOW, "sliding window, which matters past 8 tokens"),
    ("gemma3_text", HEAD | WINDOW | IRREGULAR, "order of its layer_types"),
    ("gemma3_text", HEAD | MIXED | {"hidden_size": 48}, "embedding's scale"),
    ("gpt_oss", EQUAL["gpt_oss"] | {"swiglu_limit": 1.0}, "swiglu_limit"),
    ("deepseek_v3", ROUTED | LATENT | {"rope_interleave": False}, "rope_interleave"),
    ("qwen2", MIXED | {"use_sliding_window": True}, "sliding window"),
    ("qwen3_moe", QWEN | {"rope_parameters": YARN}, "'yarn' RoPE"),
    ("qwen2_moe", QWEN | {"norm_topk_prob": True}, "norm_topk_prob"),
    ("llama", {"hidden_act": "gelu"}, "hidden_act"),
    ("glm", HEAD, "partial_rotary_factor"),
    ("jamba", {"num_experts": 4, "attn_layer_offset": 1, "use_mamba_kernels": False}, "experts"),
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


@pytest.mark.parametrize(("budget", "path"), [(None, "packed"), (0, "recompute")])
def test_a_window_that_mlx_lm_lacks_is_applied(budget, path, tmp_path, rng):
    model = save(tmp_path, "mistral", WINDOW)
    with AsyncMlxLM.from_name(tmp_path, kv_cache_bytes=budget) as lm:
        assert strategy_of(lm).name == path
        exercise(lm, Oracle(model), rng)


@pytest.mark.parametrize(("family", "config", "cause"), DIFFERENT, ids=[f for f, *_ in DIFFERENT])
def test_a_difference_is_warned_of(family, config, cause, tmp_path, rng):
    model = save(tmp_path, family, config)
    with pytest.warns(UserWarning, match=cause), AsyncMlxLM.from_name(tmp_path) as lm:
        assert error(lm, model, tokens(rng, 30)) > 1e-3


@pytest.mark.parametrize("family", ["opt", "gemma3_text"])  # which has no full layer among two
def test_a_model_that_mlx_lm_lacks_is_told_its_backend(family, tmp_path):
    save(tmp_path, family, HEAD)
    with pytest.raises(ValueError, match=rf"(?s)'{family}' model.*backend='hf'"):
        AsyncMlxLM.from_name(tmp_path)
