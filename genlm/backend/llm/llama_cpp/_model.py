"""The public class of the llama.cpp backend."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

from .._checkpoints.gguf.files import find_gguf, shard_names
from .._checkpoints.load_options import nest, take_load_options
from .._checkpoints.locating import load_tokenizer, locate
from .._checkpoints.process_state import preserved_state, require_module
from .._local.engine import ThreadEngine
from ..base import AsyncLM
from ..remote import accepts_address
from ._options import parse_llama_cpp_options

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


_NOT_INSTALLED = "AsyncLlamaCppLM needs llama-cpp-python: install 'genlm-backend[llama-cpp]'"


class AsyncLlamaCppLM(AsyncLM):
    """A GGUF model on llama.cpp, with automatic batching and KV reuse. Weights stay quantised.

    Args:
        model_path: A GGUF file, any of a split model's files, or a folder with one GGUF model.
        tokenizer: A Hugging Face tokenizer, or the name or folder of one. By default it is built
            from the file.
        **options: Those below. `cache_size` and `device`, which is where rows are returned, are as
            for every backend.

    Other parameters:
        n_gpu_layers: The layers to put on a GPU, by default all.
        n_threads: CPU threads, by default as many as torch's.
        n_ctx: The tokens of KV that all contexts share, allocated at the start. By default 8,192,
            or `max_context_length` if that is more, but no more than LongRoPE's original length.
        n_seq_max: The contexts whose state is kept: by default 256, which is the most, and 32 for a
            recurrent model.
        kv_dtype: `"float16"`, or `"float32"`, which turns flash attention off. The latter is the
            default only for a float32 file.
        prefill_step_size: The most tokens in one step, by default 512.
        prepack_weights: On by default. Turn it off if a CPU that lists AMX dies of an illegal
            instruction.

    Raises:
        ImportError: If llama-cpp-python is not installed.
        ValueError: If the file can't be loaded or is not a causal language model, or if the
            tokenizer is another model's.

    Details:
        - The built tokenizer gives llama.cpp's ids. So unlike the original, it does not normalise
          Qwen's text to NFC, or tell capitals from small letters outside ASCII. For the original's
          ids, name that model as `tokenizer`.
        - YaRN's settings apply as the file states them, also where llama.cpp alone ignores them.
        - A step with a `hidden_state` call computes logits for all its tokens. LFM2 has no such
          call.
        - llama.cpp's messages go to the logger `genlm.backend.llama_cpp`.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str],
        tokenizer: PreTrainedTokenizerBase | str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        name = os.fspath(model_path)
        parsed = parse_llama_cpp_options(**options)
        require_module("llama_cpp", _NOT_INSTALLED)
        path = _find_file(name, None, {})
        with preserved_state():
            from .._checkpoints.gguf.tokenizer import load_gguf_tokenizer
            from ._loaded_model import LoadedModel
            from ._log import captured_log
            from ._runner import LlamaCppRunner

            if isinstance(tokenizer, str | os.PathLike):
                tokenizer = load_tokenizer(tokenizer)

            with captured_log():
                weights = LoadedModel(path, parsed)
                runner = functools.partial(LlamaCppRunner, name, weights, parsed)
                engine = functools.partial(ThreadEngine, runner, on_thread=captured_log())
                own = weights.tokenizer
                tokenizer = load_gguf_tokenizer(path, tokenizer, own.vocabulary, own.encode)
                super().__init__(tokenizer, engine, parsed.common)

    @classmethod
    @accepts_address
    def from_name(
        cls,
        model_name: str | os.PathLike[str],
        gguf_file: str | None = None,
        tokenizer: PreTrainedTokenizerBase | str | os.PathLike[str] | None = None,
        hub_opts: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Self:
        """Load a GGUF file from disk or from the Hugging Face hub.

        Args:
            model_name: A path as for the constructor, or the hub repository or folder that holds
                `gguf_file`.
            gguf_file: The file's name in that repository or folder.
            tokenizer: As for the constructor.
            hub_opts: Arguments for `hf_hub_download`, such as `revision` or `token`.
            **options: Those of `load_model_by_name`, and of the constructor.
        """
        common = take_load_options(options)
        parse_llama_cpp_options(**options)  # to fail before any download
        require_module("llama_cpp", _NOT_INSTALLED)
        name = os.fspath(model_name)
        dtype, trust = common.pop("dtype", "auto"), common.pop("trust_remote_code", None)
        path = _find_file(name, gguf_file, nest(common, "hub_opts", hub_opts))
        if isinstance(tokenizer, str | os.PathLike):
            with preserved_state():
                tokenizer = load_tokenizer(tokenizer, trust_remote_code=trust)
        lm = cls(path, tokenizer, **options)
        runner = cast(ThreadEngine, lm._engine).runner
        if dtype not in ("auto", runner.info.dtype):
            lm.cleanup()
            raise ValueError(
                f"backend='llama_cpp' keeps a GGUF file's weights as they are, in "
                f"{runner.info.dtype}, and not as {dtype}: leave dtype out, or convert them with "
                "backend='hf'"
            )
        runner.info = runner.info._replace(name=name)
        return lm


def _find_file(name: str, gguf_file: str | None, hub_opts: Mapping[str, Any]) -> Path:
    """Find a GGUF file. `name` is a file, a folder, or the hub repository of `gguf_file`."""
    if path := find_gguf(name, gguf_file):
        return path
    place = locate(name)
    if gguf_file is None or Path(place).exists():
        raise ValueError(
            f"{name!r} is not a GGUF file; for a hub repository, or a folder that holds other "
            "weights too, name the file in it with the option gguf_file"
        )
    from huggingface_hub import hf_hub_download

    first, *_ = [hf_hub_download(place, shard, **hub_opts) for shard in shard_names(gguf_file)]
    return Path(first)
