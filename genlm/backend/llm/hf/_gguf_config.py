"""Reads from a GGUF file the settings of a transformers config, as llama.cpp understands them.

transformers reads only some, and takes its defaults for the rest. A key that nothing here reads is
refused, since it may change the model.
"""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

from .._checkpoints.gguf.yarn import YARN_KEYS, default_attention_factor, read_yarn

Settings = dict[str, Any]

ROPE_FACTORS = "rope_freqs.weight"  # Llama 3's scaling: a divisor for each frequency
LONGROPE_FACTORS = ("rope_factors_short.weight", "rope_factors_long.weight")

# transformers reads these, or they follow from the tensors' shapes, or they change no row.
_READ_ELSEWHERE = (
    *("block_count", "context_length", "embedding_length", "feed_forward_length", "vocab_size"),
    *("attention.head_count", "attention.head_count_kv", "attention.value_length"),
    *("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon", "tensor_data_layout"),
    *("pooling_type", "use_parallel_residual", "rope.scaling.finetuned"),
)
# Values that change nothing, for a family that does not read the key.
_NEUTRAL = {"attention.causal": True, "ssm.dt_b_c_rms": False, "rope.scaling.attn_factor": 1}
_NEUTRAL |= dict.fromkeys(("expert_count", "expert_used_count", "attention.sliding_window"), 0)
_NEUTRAL |= {"rope.scaling.yarn_beta_fast": 32, "rope.scaling.yarn_beta_slow": 1}
_ROTATED_WEIGHTS = "prism."  # the start of the keys of a model whose weights need a transform
_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}  # which alone scale attention by the hidden size


class _File:
    """A file's settings, without the family's prefix. `take` marks one as read."""

    def __init__(
        self,
        family: str,
        values: Mapping[str, Any],
        tensors: Collection[str],
        factors: Mapping[str, list[float]],
    ) -> None:
        self.family, self.tensors, self.factors = family, tensors, factors
        own = (key for key in values if key.startswith((f"{family}.", _ROTATED_WEIGHTS)))
        self.values = {key.removeprefix(f"{family}."): values[key] for key in own}
        self.unread = {*self.values, *factors} - {*_READ_ELSEWHERE}
        self.layers: int = self.values["block_count"]

    def take(self, key: str, default: Any = None) -> Any:
        self.unread.discard(key)
        return self.values.get(key, default)

    def take_factors(self, name: str) -> list[float]:
        self.unread.discard(name)
        return self.factors[name]

    def head_size(self) -> int:
        size = self.take("attention.key_length")
        return int(size or self.values["embedding_length"] // self.values["attention.head_count"])


def read_settings(
    family: str,
    values: Mapping[str, Any],
    tensors: Collection[str],
    factors: Mapping[str, list[float]],
) -> Settings:
    """What to set in the config that transformers makes of a file.

    Args:
        family: The file's architecture.
        values: Its metadata.
        tensors: The names of its weights.
        factors: The values of its tensors that scale RoPE's frequencies.

    Raises:
        ValueError: If the file has something that transformers would get wrong.
    """
    if family not in _FAMILIES:
        raise ValueError(f"it is known to read only these rightly: {', '.join(sorted(_FAMILIES))}")
    file = _File(family, values, tensors, factors)
    # A family's default padding token may be outside this file's vocabulary.
    settings = {"tie_word_embeddings": "output.weight" not in tensors, "pad_token_id": None}
    settings |= _FAMILIES[family](file)
    for key in sorted(file.unread):
        if key not in _NEUTRAL or file.values[key] != _NEUTRAL[key]:
            raise ValueError(f"it would ignore the file's {key}")
    return settings


def _rope(file: _File, may_be_partial: bool = False) -> Settings:
    """`rope_parameters`."""
    head = file.head_size()
    rope = {"rope_type": "default", "rope_theta": file.take("rope.freq_base", 1e4)}
    rotated = file.take("rope.dimension_count", head)
    if may_be_partial:
        rope["partial_rotary_factor"] = math.nextafter(rotated / head, 2) if rotated < head else 1.0
    elif rotated != head:
        raise ValueError("it rotates only a part of each head")
    kind = file.take("rope.scaling.type", b"linear").decode()
    older = file.take("rope.scale_linear")
    factor = 1 if kind == "none" else file.take("rope.scaling.factor", older) or 1
    file.take("rope.scaling.factor")
    length = file.values["context_length"]
    original = file.take("rope.scaling.original_context_length", length)
    stretched = {"original_max_position_embeddings": original}
    if factor == 1 and file.family in ("llama", "phi3") and LONGROPE_FACTORS[0] in file.factors:
        short, long = map(file.take_factors, LONGROPE_FACTORS)
        rope |= {"rope_type": "longrope", "short_factor": short, "long_factor": long} | stretched
        scale = file.take("rope.scaling.attn_factor", 1.0)
        return rope | {"factor": length / original, "attention_factor": scale}
    if factor == 1:
        return rope
    if kind == "yarn":
        file.unread -= YARN_KEYS
        yarn = read_yarn(file.values)
        gain = file.take("rope.scaling.attn_factor", yarn.gain or 1.0)
        scale = default_attention_factor(factor) * gain
        rope |= {**yarn.betas, "truncate": yarn.truncate}
        return rope | {"rope_type": kind, "factor": factor, "attention_factor": scale} | stretched
    if kind != "linear":
        raise ValueError(f"it has {kind!r} RoPE scaling with settings that can't be passed on")
    return rope | {"rope_type": kind, "factor": factor}


def _rotary(file: _File, may_be_partial: bool = False) -> Settings:
    return {"head_dim": file.head_size(), "rope_parameters": _rope(file, may_be_partial)}


def _llama(file: _File) -> Settings:
    file.unread.discard(ROPE_FACTORS)  # which is applied to the loaded model
    return _rotary(file) | {
        "attention_bias": "blk.0.attn_q.bias" in file.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in file.tensors,
        "sliding_window": None,  # a file named "mistral" would get 4,096
    }


def _phi3(file: _File) -> Settings:
    settings = _rotary(file, may_be_partial=True)
    original = file.values.get("rope.scaling.original_context_length")
    return settings | {
        "original_max_position_embeddings": original or file.values["context_length"],
        "sliding_window": file.take("attention.sliding_window") or None,
    }


def _gemma(file: _File) -> Settings:
    is_second, settings = file.family == "gemma2", _rotary(file)
    window = file.take("attention.sliding_window", 4096 * is_second)
    slides = file.take("attention.sliding_window_pattern", 2 if is_second else 6)
    if isinstance(slides, int):
        slides = [not slides or (layer + 1) % slides for layer in range(file.layers)]
    is_27b = file.layers == _LAYERS_OF_27B[file.family]
    per_head = file.values["embedding_length"] // file.values["attention.head_count"]
    settings |= {
        "layer_types": ["sliding_attention" if window and s else "full_attention" for s in slides],
        "sliding_window": window or file.values["context_length"],
        "query_pre_attn_scalar": per_head if is_27b else file.head_size(),
        "final_logit_softcapping": file.take("final_logit_softcapping", 30.0 * is_second) or None,
    }
    if is_second:
        cap = file.take("attn_logit_softcapping", 50.0)
        # transformers' default attention leaves the cap out.
        return settings | {"attn_logit_softcapping": cap, "_attn_implementation": "eager"}
    local = {"rope_type": "default", "rope_theta": file.take("rope.freq_base_swa", 1e4)}
    ropes = {"full_attention": settings["rope_parameters"], "sliding_attention": local}
    return settings | {"rope_parameters": ropes}


def _qwen_experts(file: _File) -> Settings:
    used, count = file.take("expert_used_count"), file.take("expert_count")
    dense = file.values.get("feed_forward_length", 0)
    is_second = file.family == "qwen2moe"
    settings = _rotary(file) | {"num_experts": count, "num_experts_per_tok": used}
    settings["moe_intermediate_size"] = file.take("expert_feed_forward_length", dense // used)
    shared = file.take("expert_shared_feed_forward_length", dense)
    settings["norm_topk_prob"] = not is_second
    return settings | ({"shared_expert_intermediate_size": shared} if is_second else {})


def _qwen3_5(file: _File) -> Settings:
    sizes = ("conv_kernel", "inner_size", "state_size", "time_step_rank", "group_count")
    file.unread -= {f"ssm.{size}" for size in sizes}
    file.unread -= {"full_attention_interval", "attention.recurrent_layers", "nextn_predict_layers"}
    if file.family == "qwen35moe":
        experts = ("count", "used_count", "feed_forward_length", "shared_feed_forward_length")
        file.unread -= {f"expert_{key}" for key in experts}
    sections = [size for size in file.take("rope.dimension_sections") if size]
    rope = _rope(file, may_be_partial=True) | {"mrope_section": sections, "mrope_interleaved": True}
    layers = range(file.layers - file.values.get("nextn_predict_layers", 0))
    recurrent = [f"blk.{layer}.ssm_a" in file.tensors for layer in layers]
    kinds = ["linear_attention" if each else "full_attention" for each in recurrent]
    return {"rope_parameters": rope, "layer_types": kinds}


def _stablelm(file: _File) -> Settings:
    return {"rope_parameters": _rope(file, may_be_partial=True)}


def _starcoder2(file: _File) -> Settings:
    return _rotary(file) | {"use_bias": "blk.0.attn_q.bias" in file.tensors}


def _nemotron(file: _File) -> Settings:
    epsilon = file.values["attention.layer_norm_epsilon"]
    return _rotary(file, may_be_partial=True) | {"norm_eps": epsilon}


def _lfm2(file: _File) -> Settings:
    file.take("shortconv.l_cache")
    epsilon = file.values["attention.layer_norm_rms_epsilon"]
    return {"rope_parameters": _rope(file), "norm_eps": epsilon}


def _mamba(file: _File) -> Settings:
    file.unread -= {"ssm.conv_kernel", "ssm.inner_size", "ssm.state_size", "ssm.time_step_rank"}
    return {}


def _gpt2(file: _File) -> Settings:
    values = file.values
    return {"n_positions": values["context_length"], "n_inner": values["feed_forward_length"]}


_FAMILIES: dict[str, Callable[[_File], Settings]] = {
    "bloom": lambda file: {},
    **dict.fromkeys(("gemma2", "gemma3"), _gemma),
    "gpt2": _gpt2,
    "lfm2": _lfm2,
    "llama": _llama,
    "mamba": _mamba,
    "nemotron": _nemotron,
    "phi3": _phi3,
    **dict.fromkeys(("qwen2", "qwen3"), _rotary),
    **dict.fromkeys(("qwen2moe", "qwen3moe"), _qwen_experts),
    **dict.fromkeys(("qwen35", "qwen35moe"), _qwen3_5),
    "stablelm": _stablelm,
    "starcoder2": _starcoder2,
}
