"""A GGUF file that llama.cpp has loaded: its weights, vocabulary and metadata."""

import ctypes
import os
import weakref
from pathlib import Path

import llama_cpp

from .._front.gguf_files import shard_names
from ._log import take_errors
from ._settings import Settings

_DTYPES = {
    number: name.removeprefix("LLAMA_FTYPE_MOSTLY_")
    for name, number in vars(llama_cpp).items()
    if name.startswith("LLAMA_FTYPE_MOSTLY_")
} | {
    llama_cpp.LLAMA_FTYPE_ALL_F32: "float32",
    llama_cpp.LLAMA_FTYPE_MOSTLY_F16: "float16",
    llama_cpp.LLAMA_FTYPE_MOSTLY_BF16: "bfloat16",
}


class Weights:
    def __init__(self, path: Path, settings: Settings) -> None:
        llama_cpp.llama_backend_init()
        params = llama_cpp.llama_model_default_params()
        params.n_gpu_layers = settings.n_gpu_layers
        params.use_extra_bufts = settings.prepack_weights
        files = [os.fsencode(path.with_name(name)) for name in shard_names(path.name)]
        paths = (ctypes.c_char_p * len(files))(*files)
        self.handle = model = llama_cpp.llama_model_load_from_splits(paths, len(files), params)
        if not model:
            raise ValueError(
                f"llama.cpp could not load {str(path)!r}, which may be truncated, damaged, too "
                f"large or of a kind that it does not know: {take_errors()}"
            )
        # If loading fails later, the weights go with this object. At exit an engine may be running.
        self.close = weakref.finalize(self, llama_cpp.llama_model_free, model)
        self.close.atexit = False
        self.architecture = self._metadata("general.architecture")
        if not self._is_causal():
            self.close()
            raise ValueError(
                f"{str(path)!r} is a {self.architecture} model that does not predict the next "
                "token; only causal, decoder-only language models are supported"
            )
        self._vocab = llama_cpp.llama_model_get_vocab(model)
        self.vocab_size: int = llama_cpp.llama_vocab_n_tokens(self._vocab)
        self.hidden_size: int = llama_cpp.llama_model_n_embd_out(model)
        # llama.cpp gives LFM2's hidden states only in place of its logits.
        self.gives_hidden_states = not self.architecture.startswith("lfm2")
        self.trained_length: int = llama_cpp.llama_model_n_ctx_train(model)
        self.window: int = llama_cpp.llama_model_n_swa(model)  # 0 if no layer has one
        self.is_recurrent: bool = llama_cpp.llama_model_is_recurrent(
            model
        ) or llama_cpp.llama_model_is_hybrid(model)
        file_type = llama_cpp.llama_model_ftype(model) & ~llama_cpp.LLAMA_FTYPE_GUESSED
        self.dtype = _DTYPES.get(file_type, "quantised")
        offloaded = settings.n_gpu_layers and llama_cpp.llama_supports_gpu_offload()
        self.device = "gpu" if offloaded else "cpu"

    @property
    def longrope_length(self) -> int | None:
        """The length past which a LongRoPE model changes its frequencies. None for others."""
        prefix = f"{self.architecture}.rope.scaling"
        length = int(self._metadata(f"{prefix}.original_context_length") or 0)
        is_longrope = self._metadata(f"{prefix}.type") in ("", "longrope")
        return length if is_longrope and 0 < length < self.trained_length else None

    @property
    def has_vocabulary(self) -> bool:
        return bool(llama_cpp.llama_vocab_type(self._vocab) != llama_cpp.LLAMA_VOCAB_TYPE_NONE)

    @property
    def adds_bos(self) -> bool:
        return bool(llama_cpp.llama_vocab_get_add_bos(self._vocab))

    def end_ids(self) -> list[int]:
        """The tokens that end a generation."""
        return [i for i in range(self.vocab_size) if llama_cpp.llama_vocab_is_eog(self._vocab, i)]

    def pieces(self) -> list[str]:
        """Each token, as the file spells it."""
        texts = (llama_cpp.llama_vocab_get_text(self._vocab, i) for i in range(self.vocab_size))
        return [text.decode(errors="replace") for text in texts]

    def added_tokens(self) -> dict[int, bool]:
        """The ids that are matched whole in a text, and whether each is special."""
        special = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
        whole = special | llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED
        kinds = enumerate(map(self._kind, range(self.vocab_size)))
        return {i: bool(kind & special) for i, kind in kinds if kind & whole}

    def unpadded_size(self) -> int:
        """`vocab_size` without the tokens that a converter adds to fill the embedding matrix."""
        size = self.vocab_size
        while size and self._is_padding(size - 1):
            size -= 1
        return size

    def encode(self, text: str) -> list[int]:
        """llama.cpp's own tokens for a text, with no special token added."""
        data = text.encode()
        ids = (llama_cpp.llama_token * (4 * len(data)))()
        count = llama_cpp.llama_tokenize(self._vocab, data, len(data), ids, len(ids), False, False)
        return list(ids[:count])

    def _kind(self, token: int) -> int:
        return int(llama_cpp.llama_vocab_get_attr(self._vocab, token))

    def _is_padding(self, token: int) -> bool:
        is_unused = bool(self._kind(token) & llama_cpp.LLAMA_TOKEN_ATTR_UNUSED)
        return is_unused and llama_cpp.llama_vocab_get_text(self._vocab, token).startswith(b"[PAD")

    def _is_causal(self) -> bool:
        return not (
            llama_cpp.llama_model_has_encoder(self.handle)
            or llama_cpp.llama_model_is_diffusion(self.handle)
            or self._metadata(f"{self.architecture}.attention.causal") == "false"
        )

    def _metadata(self, key: str) -> str:
        """A short value as text, which is empty if the file lacks it."""
        buffer = ctypes.create_string_buffer(256)
        llama_cpp.llama_model_meta_val_str(self.handle, key.encode(), buffer, len(buffer))
        return buffer.value.decode(errors="replace")
