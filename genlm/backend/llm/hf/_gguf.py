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
from ._gguf_config import LONGROPE_FACTORS, ROPE_FACTORS, read_settings

if TYPE_CHECKING:
    from gguf import ReaderTensor
    from transformers import PreTrainedModel

_REMEDY = "give the name of the model that it was made from, or use backend='llama_cpp'"
HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "subfolder")


def find_file(name: str, opts: dict[str, Any]) -> Path | None:
    """The GGUF file that a name means with `from_pretrained`'s options, if it means one."""
    file, subfolder = opts.get("gguf_file"), opts.get("subfolder")
    path = find_gguf(Path(name, subfolder) if subfolder else name, file)
    if path is None and file:
        from huggingface_hub import hf_hub_download

        where = {key: opts[key] for key in HUB_OPTIONS if key in opts}
        path = Path(hf_hub_download(name, file, **where))
    if path and len(shard_names(path.name)) > 1:
        raise ValueError(
            f"transformers can't read a GGUF model that is split in several files, as {name!r} is; "
            f"join them with llama-gguf-split --merge, or {_REMEDY}"
        )
    return path and path.absolute()


def load_gguf_model(path: Path, opts: dict[str, object]) -> PreTrainedModel:
    """The model, with its weights unpacked to floats. `opts` are for `from_pretrained`."""
    import transformers
    from gguf import GGUFReader
    from huggingface_hub.errors import StrictDataclassError

    entries = dict(read_entries(path))
    values = {key: entry.value for key, entry in entries.items()}
    family = values.get("general.architecture", b"").decode()
    opts = {k: v for k, v in opts.items() if k not in HUB_OPTIONS} | {"gguf_file": str(path)}
    try:
        tensors = {tensor.name: tensor for tensor in GGUFReader(path).tensors}
        scalings = tensors.keys() & {ROPE_FACTORS, *LONGROPE_FACTORS}
        factors = {name: tensors.pop(name).data.tolist() for name in scalings}
        settings = read_settings(family, values, tensors, factors)
        size = sum(int(tensor.n_elements) for tensor in tensors.values())
        config = transformers.AutoConfig.from_pretrained(path.parent, gguf_file=str(path))
        config.update(settings)
        given = {key: opts.pop(key) for key in list(opts) if key in vars(config) and key != "dtype"}
        config.update(given)
        dtype = opts.get("dtype") or _default_dtype(size)
        usual = {"config": config}
        if packing := getattr(transformers, "GgufConfig", None):
            # Otherwise some families stay packed, for kernels that are fetched from the hub.
            usual["quantization_config"] = packing(dequantize=True)
        model, _ = load_model(str(path.parent), usual | opts | {"dtype": dtype}, {})
        _check_tensors(model, tensors)
    except (LookupError, RuntimeError, StrictDataclassError, TypeError, ValueError) as error:
        raise ValueError(
            f"transformers could not load {str(path)!r}, a {family!r} model ({error}); {_REMEDY}"
        ) from error
    if ROPE_FACTORS in factors:
        rotary = model.get_decoder().rotary_emb
        rotary.inv_freq = rotary.inv_freq / rotary.inv_freq.new_tensor(factors[ROPE_FACTORS])
    ends = sorted(apply_markers(read_vocabulary(entries, path)))
    model.config.eos_token_id = model.generation_config.eos_token_id = ends
    model.name_or_path = str(path)
    return model


def _check_tensors(model: PreTrainedModel, tensors: dict[str, ReaderTensor]) -> None:
    """Refuse a file with weights that the model has no place for. transformers skips those."""
    layers = model.config.num_hidden_layers  # any later ones predict further tokens
    numbers = {name: int(name.split(".")[1]) for name in tensors if name.startswith("blk.")}
    size = sum(int(t.n_elements) for name, t in tensors.items() if numbers.get(name, 0) < layers)
    if size != model.num_parameters():
        raise ValueError(f"it would use {model.num_parameters()} of the file's {size} weights")


def _default_dtype(parameters: int) -> torch.dtype:
    if parameters <= precision.MAX_FLOAT32_PARAMETERS:
        return torch.float32
    warnings.warn(
        f"this GGUF model's {parameters / 1e9:.1f} billion weights are unpacked to bfloat16, which "
        "rounds its rows; for float32, at twice the memory, pass hf_opts={'dtype': 'float32'}",
        stacklevel=4,
    )
    return torch.bfloat16
