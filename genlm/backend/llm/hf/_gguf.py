"""Loads a GGUF file as a transformers model, with the settings that transformers does not read."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from .._checkpoints import precision
from .._checkpoints.gguf.files import find_gguf, shard_names
from .._checkpoints.gguf.header import read_entries
from .._checkpoints.gguf.markers import apply_markers
from .._checkpoints.gguf.vocabulary import read_vocabulary
from ._checkpoint import load_model

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_COMPARED = ("llama", "qwen2", "qwen3", "gemma3")  # with llama.cpp, by the tests
_REMEDY = "give the name of the model that it was made from, or use genlm.backend's 'llama_cpp'"
_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "subfolder")
_ROPE_FACTORS = "rope_freqs.weight"  # Llama 3's scaling: a divisor for each frequency
_LAYERS_OF_GEMMA3_27B = 62


def find_file(name: str, opts: dict[str, Any]) -> Path | None:
    """The GGUF file that a name means with `from_pretrained`'s options, if it means one."""
    file, subfolder = opts.get("gguf_file"), opts.get("subfolder")
    path = find_gguf(Path(name, subfolder) if subfolder else name, file)
    if path is None and file:
        from huggingface_hub import hf_hub_download

        where = {key: opts[key] for key in _HUB_OPTIONS if key in opts}
        path = Path(hf_hub_download(name, file, **where))
    if path and len(shard_names(path.name)) > 1:
        raise ValueError(
            f"transformers can't read a GGUF model that is split in several files, as {name!r} is; "
            f"join them with llama-gguf-split --merge, or {_REMEDY}"
        )
    return path and path.absolute()


def load_gguf_model(path: Path, opts: dict[str, object]) -> PreTrainedModel:
    """The model, with its weights unpacked to floats. `opts` are for `from_pretrained`."""
    from gguf import GGUFReader
    from transformers import AutoConfig

    entries = dict(read_entries(path))
    values = {key: entry.value for key, entry in entries.items()}
    family = values.get("general.architecture", b"").decode()
    settings = {key.removeprefix(f"{family}."): value for key, value in values.items()}
    opts = {k: v for k, v in opts.items() if k not in _HUB_OPTIONS} | {"gguf_file": str(path)}
    try:
        tensors = {tensor.name: tensor for tensor in GGUFReader(path).tensors}
        factors = tensors.pop(_ROPE_FACTORS, None)
        size = sum(int(tensor.n_elements) for tensor in tensors.values())
        config = AutoConfig.from_pretrained(path.parent, gguf_file=str(path))
        if family in _COMPARED:
            _complete(config, settings, set(tensors))
        given = {key: opts.pop(key) for key in list(opts) if key in vars(config) and key != "dtype"}
        config.update(given)
        dtype = opts.get("dtype") or _default_dtype(size)
        model = load_model(str(path.parent), {"config": config} | opts | {"dtype": dtype}, {})
    except (LookupError, NotImplementedError, RuntimeError, ValueError) as error:
        raise ValueError(
            f"transformers could not load {str(path)!r}, a {family!r} model ({error}); {_REMEDY}"
        ) from error
    if factors is not None:
        rotary = model.get_decoder().rotary_emb
        rotary.inv_freq = rotary.inv_freq / rotary.inv_freq.new_tensor(factors.data.tolist())
    model.generation_config.eos_token_id = sorted(apply_markers(read_vocabulary(entries, path)))
    model.name_or_path = str(path)
    if family not in _COMPARED or size != model.num_parameters():
        warnings.warn(
            f"transformers reads only some settings and tensors of a GGUF file, so the rows of "
            f"this {family!r} model may not be its own; to be sure, {_REMEDY}",
            stacklevel=3,
        )
    return model


def _complete(config: PreTrainedConfig, settings: dict[str, Any], tensors: set[str]) -> None:
    """Put in the config what llama.cpp reads from the file and transformers does not."""
    size = settings.get("attention.key_length")
    config.head_dim = size or config.hidden_size // config.num_attention_heads
    if settings.get("rope.dimension_count", config.head_dim) != config.head_dim:
        raise ValueError("it rotates only a part of each head")
    if config.model_type == "llama":
        config.attention_bias = "blk.0.attn_q.bias" in tensors
        config.mlp_bias = "blk.0.ffn_up.bias" in tensors
    rope = {"rope_theta": settings.get("rope.freq_base", 1e4)} | _rope_scaling(settings)
    if config.model_type != "gemma3_text":
        config.rope_parameters = rope
        return
    local = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base_swa", 1e4)}
    config.rope_parameters = {"full_attention": rope, "sliding_attention": local}
    config.final_logit_softcapping = settings.get("final_logit_softcapping") or None
    layers = config.num_hidden_layers
    config.query_pre_attn_scalar = (
        config.hidden_size // config.num_attention_heads
        if layers == _LAYERS_OF_GEMMA3_27B
        else config.head_dim
    )
    slides = settings.get("attention.sliding_window_pattern", 6)
    if isinstance(slides, int):
        slides = [not slides or (layer + 1) % slides for layer in range(layers)]
    if not settings.get("attention.sliding_window"):
        slides = [False] * layers
    config.layer_types = ["sliding_attention" if each else "full_attention" for each in slides]


def _rope_scaling(settings: dict[str, Any]) -> dict[str, object]:
    kind = settings.get("rope.scaling.type", b"linear").decode()
    factor = settings.get("rope.scaling.factor") or settings.get("rope.scale_linear") or 1
    if kind == "none" or factor == 1:
        return {"rope_type": "default"}
    known = ("rope.scaling.type", "rope.scaling.factor", "rope.scaling.original_context_length")
    others = {key for key in settings if key.startswith("rope.scaling.") and key not in known}
    if kind not in ("linear", "yarn") or others - {"rope.scaling.finetuned"}:
        raise ValueError(f"it has {kind!r} RoPE scaling with settings that can't be passed on")
    original = settings.get("rope.scaling.original_context_length", settings["context_length"])
    lengths = {"original_max_position_embeddings": original} if kind == "yarn" else {}
    return {"rope_type": kind, "factor": factor} | lengths


def _default_dtype(parameters: int) -> torch.dtype:
    if parameters <= precision.MAX_FLOAT32_PARAMETERS:
        return torch.float32
    warnings.warn(
        f"this GGUF model's {parameters / 1e9:.1f} billion weights are unpacked to bfloat16, which "
        "rounds its rows; for float32, at twice the memory, pass hf_opts={'dtype': 'float32'}",
        stacklevel=4,
    )
    return torch.bfloat16
