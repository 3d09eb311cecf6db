"""Converts a tiny model with a byte-level tokenizer to GGUF, as llama.cpp's converter does."""

import json
import math
from pathlib import Path

import gguf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
_RENAMED = {"gemma3_text": "gemma3", "qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe"}
_NORMS_FROM_ZERO = ("gemma", "nemotron", "qwen3_5")  # which scale by 1 + weight
# `GGUFWriter`'s methods, without `add_`, and the names that configs have for their values.
_SETTINGS = {
    "head_count": "num_attention_heads",
    "feed_forward_length": "intermediate_size n_inner",
    "layer_norm_rms_eps": "rms_norm_eps",
    "layer_norm_eps": "layer_norm_epsilon layer_norm_eps norm_epsilon norm_eps",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "shortconv_l_cache": "conv_L_cache",
    "ssm_conv_kernel": "conv_kernel linear_conv_kernel_dim",
    "ssm_state_size": "state_size linear_key_head_dim",
    "ssm_time_step_rank": "time_step_rank linear_num_value_heads",
    "ssm_group_count": "linear_num_key_heads",
}


def write_gguf(folder, path=None, kind="F32", *, edit=None, **writer_options):
    """Write the model in `folder`, with its matrices as `kind`, and return the file's path.

    `edit` may change the `GGUFWriter`.
    """
    path = Path(path or Path(folder, "model.gguf"))
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer, config = AutoTokenizer.from_pretrained(folder), model.config
    architecture = ARCHITECTURES[
        _RENAMED.get(config.model_type, config.model_type.replace("_", ""))
    ]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture], **writer_options)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"])
    _add_shape(writer, config)
    _add_vocabulary(writer, tokenizer, config.vocab_size)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, parameter in _named_weights(model):
        forms = (name, name.removeprefix("transformer."))
        new_name = next(filter(None, (names.get_name(n, (".weight", ".bias")) for n in forms)))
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


def _named_weights(model):
    for name, weight in model.named_parameters():
        if name.endswith("experts.gate_up_proj"):
            for part, half in zip(("gate", "up"), weight.chunk(2, 1), strict=True):
                yield name.replace("gate_up_proj", f"{part}_proj.weight"), half
        elif name.endswith("experts.down_proj"):
            yield f"{name}.weight", weight
        else:
            yield name.replace("dt_bias", "dt_proj.bias"), weight


def _as_llama_cpp_wants(name, tensor, config):
    if config.model_type == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
        # It rotates neighbouring pairs, where transformers rotates a head's two halves.
        return tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    if config.model_type == "bloom" and "query_key_value" in name:
        return tensor.unflatten(0, (config.n_head, 3, -1)).transpose(0, 1).flatten(0, 2)
    if config.model_type == "gpt2" and ".c_" in name:
        return tensor.t()
    if config.model_type.startswith(_NORMS_FROM_ZERO) and name.endswith("norm.weight"):
        return tensor + ("linear_attn" not in name)
    if name.endswith("A_log"):
        return -tensor.exp()
    if "shared_expert_gate" in name:
        return tensor[0]
    return tensor.squeeze(1) if tensor.ndim == 3 else tensor


def _add_shape(writer, config):
    family = config.model_type
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    found = {
        method: getattr(config, key)
        for method, keys in _SETTINGS.items()
        for key in keys.split()
        if getattr(config, key, None) is not None
    }
    if family in ("mamba", "lfm2"):
        found["layer_norm_rms_eps"] = found.pop("layer_norm_eps")
    if family == "mamba":
        found |= {"ssm_inner_size": config.intermediate_size}
        found |= {"feed_forward_length": 0, "head_count": 0}
    if family == "bloom":
        found["feed_forward_length"] = 4 * config.hidden_size
    if family.startswith("qwen3_5"):
        found["ssm_inner_size"] = config.linear_value_head_dim * config.linear_num_value_heads
        found["full_attention_interval"] = config.layer_types.index("full_attention") + 1
        found["rope_dimension_sections"] = [2, 1, 1, 0]
    if family in ("gemma2", "gemma3_text", "phi3"):
        found["sliding_window"] = config.sliding_window or 0
    if family == "gemma3_text":
        found["sliding_window_pattern"] = [k == "sliding_attention" for k in config.layer_types]
    for method, value in found.items():
        getattr(writer, f"add_{method}")(value)
    if hasattr(config, "rope_parameters"):
        _add_attention(writer, config)


def _add_attention(writer, config):
    rope, key_heads = config.rope_parameters, config.num_key_value_heads
    rope, head = rope.get("full_attention", rope), config.hidden_size // config.num_attention_heads
    if config.model_type == "lfm2":
        key_heads = [0 if kind == "conv" else key_heads for kind in config.layer_types]
    if (size := getattr(config, "head_dim", None) or head) != head:
        writer.add_key_length(size)
        writer.add_value_length(size)
    if "partial_rotary_factor" in rope:
        writer.add_rope_dimension_count(int(size * rope["partial_rotary_factor"]))
    writer.add_head_count_kv(key_heads)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "longrope":
        length = rope["original_max_position_embeddings"]
        stretch = config.max_position_embeddings / length
        writer.add_rope_scaling_orig_ctx_len(length)
        writer.add_rope_scaling_attn_factors(math.sqrt(1 + math.log(stretch, length)))
        for kind in ("short", "long"):
            factors = torch.tensor(rope[f"{kind}_factor"]).numpy()
            writer.add_tensor(f"rope_factors_{kind}.weight", factors)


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
