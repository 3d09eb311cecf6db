"""Tiny GGUF files, each in the folder of the transformers model that it was written from."""

import transformers

from benchmarks.gguf_writer import write_gguf
from genlm.backend.llm import AsyncLlamaCppLM

from ..support import save_tiny_model

FAMILIES = {
    "llama": {"num_attention_heads": 4},
    "gemma3": {
        "model_class": transformers.Gemma3ForCausalLM,
        "config_class": transformers.Gemma3TextConfig,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 16,
        "head_dim": 32,
        "query_pre_attn_scalar": 32,
    },
    "lfm2": {
        "model_class": transformers.Lfm2ForCausalLM,
        "config_class": transformers.Lfm2Config,
        "layer_types": ["conv", "full_attention"],
        "block_auto_adjust_ff_dim": False,
    },
    "mamba": {
        "model_class": transformers.MambaForCausalLM,
        "config_class": transformers.MambaConfig,
    },
}


def save(folder, family):
    save_tiny_model(folder, **FAMILIES[family])
    return write_gguf(folder)


def serve(file, **options):
    return AsyncLlamaCppLM(file, cache_size=0, **options)
