"""Tiny GGUF files: converted from a transformers model in its folder, or around a vocabulary."""

import gguf
import numpy as np
import transformers
from tokenizers import pre_tokenizers

from genlm.backend.llm import AsyncLlamaCppLM

from . import save_tiny_model
from .gguf_writer import write_gguf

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
ALPHABET = sorted(pre_tokenizers.ByteLevel.alphabet())
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


def write_llama(path, tokens, kinds, edit=None, **metadata):
    """Write a one-layer Llama whose weights depend only on the count of tokens.

    Each name in `metadata` is that of a `GGUFWriter` method, without `add_`.
    """
    writer, rng = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    shape = {"context_length": 64, "embedding_length": 32, "feed_forward_length": 32}
    shape |= {"block_count": 1, "head_count": 1, "layer_norm_rms_eps": 1e-5}
    for key, value in (shape | {"token_list": tokens, "token_types": kinds} | metadata).items():
        if value is not None:
            getattr(writer, f"add_{key}")(value)
    sizes = {"token_embd": (len(tokens), 32), "output_norm": 32}
    sizes |= {"blk.0.attn_norm": 32, "blk.0.ffn_norm": 32}
    for part in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        sizes[f"blk.0.{part}"] = (32, 32)
    for name, size in sizes.items():
        writer.add_tensor(f"{name}.weight", rng.normal(0, 0.2, size).astype(np.float32))
    if edit:
        edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_byte_level(path, extra=(("qz", NORMAL),), merges=("q z",), alphabet=ALPHABET, **metadata):
    """Id 0 ends a text, 1 to 256 are bytes, and `extra` has the others' texts and kinds."""
    tokens = [("<|endoftext|>", CONTROL), *((char, NORMAL) for char in alphabet), *extra]
    usual = {"tokenizer_model": "gpt2", "tokenizer_pre": "gpt-2", "token_merges": list(merges)}
    usual |= {"bos_token_id": 0, "eos_token_id": 0}
    return write_llama(path, *map(list, zip(*tokens, strict=True)), **usual | metadata)


def write_sentencepiece(path, pieces, extra=(), has_bytes=True, **metadata):
    """Earlier `pieces` have higher scores. No special ids are stated."""
    tokens = [("<unk>", UNKNOWN), ("<s>", CONTROL), ("</s>", CONTROL)]
    tokens += [(f"<0x{byte:02X}>", BYTE) for byte in range(256 * has_bytes)]
    tokens += [*((piece, NORMAL) for piece in pieces), *extra]
    usual = {"tokenizer_model": "llama", "token_scores": [-float(i) for i in range(len(tokens))]}
    return write_llama(path, *map(list, zip(*tokens, strict=True)), **usual | metadata)


def save(folder, family):
    save_tiny_model(folder, **FAMILIES[family])
    return write_gguf(folder)


def serve(file, **options):
    return AsyncLlamaCppLM(file, cache_size=0, **options)
