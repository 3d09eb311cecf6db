"""Tiny models of many families, in shapes that vLLM's CPU kernels take."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from . import Oracle, make_tokenizer

SMALL = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 320,
    "initializer_range": 0.1,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"


def layers(*types):
    """Give two full layers: with one, each block is in one piece, which hides wrong copies."""
    return {"layer_types": list(types), "num_hidden_layers": len(types)}


WINDOW = {"sliding_window": 24, **layers(SLIDING, SLIDING, FULL, SLIDING, FULL)}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
GATED_DELTA = {
    **layers(LINEAR, FULL, LINEAR, FULL),
    "initializer_range": 0.05,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "head_dim": 64,
}
GRANITE = {
    **layers("mamba", "attention", "mamba", "mamba", "attention"),
    "hidden_size": 256,
    "head_dim": 128,
    "initializer_range": 0.05,
    "mamba_n_heads": 8,
    "mamba_d_state": 128,
    "mamba_chunk_size": 32,
    "num_local_experts": 0,
    "shared_intermediate_size": 128,
}
NEMOTRON = {
    "hybrid_override_pattern": "M*-M*",
    "num_hidden_layers": 5,
    "mamba_num_heads": 8,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 1,
    "chunk_size": 32,
}
MAMBA_2 = {"hidden_size": 256, "num_heads": 8, "head_dim": 64, "n_groups": 1, "chunk_size": 32}
M_ROPE = {
    "rope_parameters": {"rope_type": "default", "mrope_section": [4, 6, 6], "rope_theta": 1e4}
}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
FAMILIES = {
    "gemma3_text": WINDOW,
    "granitemoehybrid": GRANITE,
    "gemma2": WINDOW | {"attn_implementation": "eager"},
    "gemma4_text": WINDOW | {"global_head_dim": 64, "hidden_size_per_layer_input": 0},
    "gpt_oss": EXPERTS | {"sliding_window": 24, "attn_implementation": "eager"},
    "llama4_text": EXPERTS
    | {"attention_chunk_size": 32, "no_rope_layers": [1, 1, 0], "intermediate_size_mlp": 64}
    | {"num_experts_per_tok": 1, "floor_scale": 16},
    "olmo3": WINDOW,
    "mistral": {"sliding_window": 24},
    "qwen2_vl": {
        "text_config": SMALL | M_ROPE,
        "vision_config": {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 1},
    },
    "gemma3": {
        "text_config": SMALL | WINDOW,
        "vision_config": VISION | {"image_size": 28, "patch_size": 14},
        "mm_tokens_per_image": 4,
    },
    "qwen3_5_text": GATED_DELTA,
    "qwen3_next": GATED_DELTA
    | {
        "num_experts": 2,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 64,
    },
    "nemotron_h": NEMOTRON,
    "lfm2": layers("conv", FULL, "conv", FULL) | {"conv_dim": 64, "block_dim": 64},
    "mamba2": MAMBA_2 | {"initializer_range": 0.05, "intermediate_size": 512},
}


def save(family, path):
    settings = FAMILIES[family]
    multimodal = "text_config" in settings
    config = AutoConfig.for_model(family, **settings if multimodal else SMALL | settings)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        auto = AutoModelForImageTextToText if multimodal else AutoModelForCausalLM
        model = auto.from_config(config)
    model.save_pretrained(path)
    make_tokenizer().save_pretrained(path)
    return Oracle(model)
