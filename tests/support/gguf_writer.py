"""Converts a Llama, Gemma 3, Mamba or LFM2 with a byte-level tokenizer to GGUF."""

import json
from pathlib import Path

import gguf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "gemma3_text": gguf.MODEL_ARCH.GEMMA3,
    "mamba": gguf.MODEL_ARCH.MAMBA,
    "lfm2": gguf.MODEL_ARCH.LFM2,
}


def write_gguf(folder, path=None, kind="F32", *, edit=None, **writer_options):
    """Write the model in `folder`, with its matrices as `kind`, and return the file's path.

    `edit` may change the `GGUFWriter`.
    """
    path = Path(path or Path(folder, "model.gguf"))
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer, config = AutoTokenizer.from_pretrained(folder), model.config
    architecture = ARCHITECTURES[config.model_type]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture], **writer_options)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"])
    _add_shape(writer, config)
    _add_vocabulary(writer, tokenizer, config.vocab_size)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        new_name = names.get_name(name, (".weight", ".bias"))
        array = _as_llama_cpp_wants(name, parameter.detach(), config).contiguous().numpy()
        stored = gguf.GGMLQuantizationType[kind if array.ndim == 2 else "F32"]
        writer.add_tensor(new_name, gguf.quantize(array, stored), raw_dtype=stored)
    if edit:
        edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _as_llama_cpp_wants(name, tensor, config):
    if config.model_type == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
        # It rotates neighbouring pairs, where transformers rotates a head's two halves.
        return tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    if config.model_type == "gemma3_text" and name.endswith("norm.weight"):
        return tensor + 1
    if name.endswith("A_log"):
        return -tensor.exp()
    return tensor.squeeze(1) if tensor.ndim == 3 else tensor


def _add_shape(writer, config):
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    if config.model_type == "mamba":
        writer.add_feed_forward_length(0)
        writer.add_head_count(0)
        writer.add_ssm_conv_kernel(config.conv_kernel)
        writer.add_ssm_inner_size(config.intermediate_size)
        writer.add_ssm_state_size(config.state_size)
        writer.add_ssm_time_step_rank(config.time_step_rank)
        writer.add_layer_norm_rms_eps(config.layer_norm_epsilon)
        return
    rope, key_heads = config.rope_parameters, config.num_key_value_heads
    if config.model_type == "lfm2":
        writer.add_shortconv_l_cache(config.conv_L_cache)
        key_heads = [0 if kind == "conv" else key_heads for kind in config.layer_types]
    if config.model_type == "gemma3_text":
        writer.add_sliding_window(config.sliding_window)
        writer.add_sliding_window_pattern([k == "sliding_attention" for k in config.layer_types])
        rope = rope["full_attention"]
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(key_heads)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_layer_norm_rms_eps(getattr(config, "rms_norm_eps", None) or config.norm_eps)


def _add_vocabulary(writer, tokenizer, size):
    count, special = len(tokenizer), tokenizer.added_tokens_decoder
    kinds = [
        gguf.TokenType.CONTROL if i in special else gguf.TokenType.NORMAL for i in range(count)
    ]
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    padding = [f"[PAD{i}]" for i in range(count, size)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(count)) + padding)
    writer.add_token_types(kinds + [gguf.TokenType.UNUSED] * len(padding))
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
