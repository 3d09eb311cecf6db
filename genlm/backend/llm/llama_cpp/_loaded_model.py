"""A GGUF file that llama.cpp has loaded: its weights, vocabulary and metadata."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import llama_cpp

from .._checkpoints.gguf.files import describe_non_model, shard_names
from .._checkpoints.gguf.header import Entry, TensorInfo, read_entries, read_tensor_infos
from .._checkpoints.gguf.vocabulary import read_vocabulary
from .._checkpoints.gguf.yarn import read_yarn
from ._model_handle import ModelHandle
from ._options import MAX_CELLS, LlamaCppOptions
from ._own_tokenizer import OwnTokenizer

_DTYPES = {
    number: name.removeprefix("LLAMA_FTYPE_MOSTLY_")
    for name, number in vars(llama_cpp).items()
    if name.startswith("LLAMA_FTYPE_MOSTLY_")
} | {
    llama_cpp.LLAMA_FTYPE_ALL_F32: "float32",
    llama_cpp.LLAMA_FTYPE_MOSTLY_F16: "float16",
    llama_cpp.LLAMA_FTYPE_MOSTLY_BF16: "bfloat16",
}
_FLOAT32 = 0
_UNUSABLE_TYPES = {24: "int8", 25: "int16", 28: "float64"}  # on which ggml crashes
_ORIGINAL_LENGTH = "rope.scaling.original_context_length"
_WINDOW_IGNORED = ("phi3", "phimoe")  # llama.cpp runs them without the window that a file states


class LoadedModel:
    def __init__(self, path: Path, options: LlamaCppOptions) -> None:
        self.path = path
        entries = dict(read_entries(path))
        if content := describe_non_model(entries.items()):
            raise ValueError(f"{str(path)!r} holds {content}, and not a language model")
        stated = read_vocabulary(entries, path)
        has_hidden = bool(stated.hidden_ids())
        files = _all_files(path, entries)
        tensors = _read_tensors(files, entries)
        # llama.cpp's converter keeps norms and biases in float32, and some devices need that.
        self.has_narrow_vectors = any(t.dimensions == 1 and t.kind != _FLOAT32 for t in tensors)
        self.architecture = name = _architecture(entries)
        settings = {key.removeprefix(f"{name}."): entry.value for key, entry in entries.items()}
        overrides = _without_vocabulary(name, len(stated.tokens)) if has_hidden else {}
        self.yarn = read_yarn(settings)
        if not self.yarn.truncate:
            raise ValueError(
                f"llama.cpp would ignore that {str(path)!r} turns yarn_truncate off, and give "
                "other rows; load the original checkpoint with backend='hf' or 'vllm'"
            )
        if self.yarn.gain is not None:
            overrides[f"{name}.rope.scaling.attn_factor"] = self.yarn.gain
        self.longrope_length = _longrope_length(settings, tensors)
        if self.longrope_length:
            # llama.cpp takes the long factors if its whole cache is larger than this, whatever the
            # length of a context. So it is kept to the short ones, and contexts to their length.
            overrides[f"{name}.{_ORIGINAL_LENGTH}"] = 2 * MAX_CELLS
        self._model = ModelHandle(
            files,
            path,
            overrides,
            n_gpu_layers=options.n_gpu_layers,
            use_extra_bufts=options.prepack_weights,
        )
        self.handle = model = self._model.pointer
        self.close = self._model.close
        if (
            llama_cpp.llama_model_has_encoder(model)
            or llama_cpp.llama_model_is_diffusion(model)
            or settings.get("attention.causal") is False
        ):
            self.close()
            raise ValueError(
                f"{str(path)!r} is a {self.architecture} model that does not predict the next "
                "token; only causal, decoder-only language models are supported"
            )
        if has_hidden:
            self.tokenizer = OwnTokenizer.from_copy(entries, stated, path)
        else:
            self.tokenizer = OwnTokenizer(self._model, stated)
        self.vocab_size: int = llama_cpp.llama_vocab_n_tokens(
            llama_cpp.llama_model_get_vocab(model)
        )
        self.hidden_size: int = llama_cpp.llama_model_n_embd_out(model)
        # llama.cpp gives LFM2's hidden states only in place of its logits.
        self.gives_hidden_states = not self.architecture.startswith("lfm2")
        self.trained_length: int = llama_cpp.llama_model_n_ctx_train(model)
        self.window: int = llama_cpp.llama_model_n_swa(model)  # 0 if no layer has one
        lacks_window = name in _WINDOW_IGNORED and not self.window
        ignored_window = settings.get("attention.sliding_window") if lacks_window else None
        limits = (self.trained_length, self.longrope_length, ignored_window)
        self.max_length: int | None = min(filter(None, limits), default=None)  # with right rows
        self.is_recurrent: bool = llama_cpp.llama_model_is_recurrent(
            model
        ) or llama_cpp.llama_model_is_hybrid(model)
        file_type = llama_cpp.llama_model_ftype(model) & ~llama_cpp.LLAMA_FTYPE_GUESSED
        self.dtype = _DTYPES.get(file_type, "quantised")
        offloaded = options.n_gpu_layers and llama_cpp.llama_supports_gpu_offload()
        self.device = "gpu" if offloaded else "cpu"

    def end_ids(self) -> list[int]:
        """The tokens that end a generation."""
        return self.tokenizer.end_ids


def _all_files(path: Path, entries: Mapping[str, Entry]) -> list[Path]:
    if "split.count" not in entries or entries["split.count"].value in (0, 1):
        return [path]
    files = [path.with_name(name) for name in shard_names(path.name)]
    if len(files) != (count := entries["split.count"].value):
        raise ValueError(
            f"{str(path)!r} is one of a model's {count} files, and the others are found by name: "
            "keep names that end as in -00001-of-00002.gguf"
        )
    if missing := [file.name for file in files if not file.is_file()]:
        raise FileNotFoundError(f"{str(path)!r} is part of a split model that lacks {missing[0]}")
    return files


def _read_tensors(files: list[Path], entries: Mapping[str, Entry]) -> list[TensorInfo]:
    """List and check a model's tensors. `entries` are the first file's."""
    tensors = read_tensor_infos(files[0], entries)
    for file in files[1:]:
        tensors += read_tensor_infos(file, dict(read_entries(file)))
    for name, _, kind in tensors:
        if kind in _UNUSABLE_TYPES:
            raise ValueError(
                f"llama.cpp cannot run {str(files[0])!r}, whose {name} is {_UNUSABLE_TYPES[kind]}"
            )
    return tensors


def _architecture(entries: Mapping[str, Entry]) -> str:
    name = entries["general.architecture"].value if "general.architecture" in entries else None
    return name.decode(errors="replace") if isinstance(name, bytes) else ""


def _longrope_length(settings: Mapping[str, Any], tensors: list[TensorInfo]) -> int | None:
    """The length past which a LongRoPE model changes its frequencies. None for other models."""
    if not any(tensor.name.endswith("rope_factors_long.weight") for tensor in tensors):
        return None
    length = settings.get(_ORIGINAL_LENGTH) or settings.get("context_length")
    return length if isinstance(length, int) else None


def _without_vocabulary(architecture: str, size: int) -> dict[str, float | str]:
    """Overrides that hide a file's tokens, since llama.cpp aborts on repeated ones.

    Logits depend only on their count.
    """
    return {"tokenizer.ggml.model": "none", f"{architecture}.vocab_size": size}
