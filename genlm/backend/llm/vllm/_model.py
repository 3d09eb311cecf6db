"""The vLLM backend's public class."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self, cast

from .._calls.options import parse_options
from .._calls.weight_updates import Write
from .._checkpoints.locating import check_model, load_tokenizer, locate
from .._checkpoints.process_state import preserved_state
from .._checkpoints.weights.pairs import WeightSource
from .._images.encoder import ImageEncoder
from .._schedule.engine import Engine
from ..base import AsyncLM
from ..errors import EngineStartError
from ..remote import accepts_address
from ._caller.config import JOIN_SECONDS, check_engine_opts, check_join_timeout, on_one_host
from ._caller.engine import VllmEngine
from ._caller.hosting import require_vllm
from ._caller.images import Tower
from ._caller.start_up import start_checked_engine
from ._caller.weights import WeightUpdater

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_HOW_REUSED = {
    "block": "reused by whole blocks only",
    "none": "not reused, so each query computes its whole context",
}


class AsyncVirtualLM(AsyncLM):
    """A model served by a vLLM `AsyncLLM`, which this object starts and owns.

    Args:
        model_name: A name on the Hugging Face hub, or a folder.
        engine_opts: Arguments for vLLM's `AsyncEngineArgs`. They override our defaults; one that
            would make rows inexact raises `ValueError`.
        token_exact_kv: Reuse KV state token by token. If false, only whole blocks are reused.
        shared_memory: Bring rows from the worker through a private file in `/dev/shm`, of up to
            about 900 MiB and half of the free space. Without room, or if this is false, they travel
            more slowly by vLLM's own channel.
        join_timeout: With several hosts, how many seconds they wait for each other.
        **options: Those of `load_model_by_name`.

    Attributes:
        token_exact_kv: Whether KV state is in fact reused token by token.

    Our defaults:
        - On a GPU, `gpu_memory_utilization` is 0.9, and steps overlap. A recurrent model has a
          `max_num_seqs` of 256. On CUDA and ROCm, an unquantised half-precision model computes its
          logits in float32, which `hf_overrides={"head_dtype": "model"}` turns off.
        - On a CPU, `enforce_eager` is on, `block_size` is 32 and `max_num_seqs` is 1,024. The KV
          cache holds 65,536 tokens, within 2 GiB (4 for a recurrent model) and a quarter of the
          free memory. `kv_cache_memory_bytes` changes that.
        - `max_model_len` is the model's, or what the KV cache holds. A context has one token less.
        - `max_loras` is 4, `language_model_only` is on, and one host's workers use `"mp"`.

    When to give a dtype:
        vLLM can't run these in their own dtype, so loading asks you to choose one:

        - float32 on a GPU, with LoRA, quantisation, latent attention or recurrent layers.
        - float32 on a CPU, with most kinds of quantisation.
        - Qwen3.5 or Qwen3-Next on a CPU, unless it is in bfloat16.
        - bfloat16 on a GPU that lacks it, and float16 for Gemma 2, Gemma 3 and GLM-4.

        float32 turns TF32 off, unless you set `VLLM_FLOAT32_MATMUL_PRECISION=high`.

    Checkpoints:
        - A LongRoPE model stops at its original length, above which vLLM would use the long factors
          for short contexts too. If you want that, make the config's `short_factor` and
          `short_mscale` equal to the long ones.
        - A LoRA adapter in the model's folder is merged into the weights, and into any that
          `update_weights` gives. The sum is rounded to the model's dtype.
        - A checkpoint that lacks a tensor is refused, unless you give
          `model_loader_extra_config={"enable_weights_track": False}`.

    Running it:
        - Your `logits_processors` can't change a row, and those that are installed as vLLM's entry
          points are not run.
        - With `enable_lora`, a step whose adapters or lengths change does not overlap the last.
        - A script needs no `__main__` guard, and vLLM's processes end with yours.
        - vLLM logs only errors, unless you set `VLLM_LOGGING_LEVEL`.
    """

    def __init__(
        self,
        model_name: str | os.PathLike[str],
        engine_opts: Mapping[str, object] | None = None,
        *,
        token_exact_kv: bool = True,
        shared_memory: bool = True,
        join_timeout: float = JOIN_SECONDS,
        **options: Any,
    ) -> None:
        require_vllm()
        opts = check_engine_opts(engine_opts, options)
        common = parse_options(**options)
        join_timeout = check_join_timeout(join_timeout)
        try:
            with preserved_state():
                name = locate(model_name)
                as_saved, tokenizer = _load_config_and_tokenizer(name, opts)
        except OSError as error:
            raise EngineStartError(f"could not load {model_name}: {error}") from error

        def start_engine(width: int) -> Engine:
            asked = None if token_exact_kv else "it was turned off"
            engine = start_checked_engine(
                name, opts, width, asked, shared_memory, common, join_timeout
            )
            self._tower = Tower(engine.launch.llm.vllm_config, on_one_host(opts))
            self._updater = WeightUpdater(engine, as_saved, self._tower)
            reason = engine.report.why_by_block
            self.token_exact_kv = reason is None
            if token_exact_kv and reason:
                how = _HOW_REUSED[engine.info.kv_reuse]
                warnings.warn(f"KV state is {how}: {reason}", stacklevel=4)
            return engine

        with preserved_state():
            super().__init__(tokenizer, start_engine, common)
        cast(VllmEngine, self._engine).inputs.ask = self._front.batcher.ask_sync

    @classmethod
    @accepts_address
    def from_name(
        cls,
        model_name: str | os.PathLike[str],
        engine_opts: Mapping[str, object] | None = None,
        **options: Any,
    ) -> Self:
        """Start an engine for a model. The arguments are those of the class."""
        return cls(model_name, engine_opts, **options)

    def _prepare_update(self, source: WeightSource) -> Write:
        return self._updater.prepare(source, self._front.drop_images)

    def _image_encoder(self) -> ImageEncoder:
        return self._tower.encoder()


def _load_config_and_tokenizer(
    name: str, opts: dict[str, Any]
) -> tuple[dict[str, object], PreTrainedTokenizerBase]:
    """A model's config as saved, and its tokenizer. Clients can't use vLLM's wrapper of that."""
    access = {
        "token": opts.get("hf_token"),
        "trust_remote_code": opts.get("trust_remote_code", False),
    }
    revision, config = opts.get("revision"), {}
    # With a tokenizer from elsewhere, the model may be a file or a URL that only vLLM can read.
    if not opts.get("tokenizer") or os.path.isdir(name):
        config = check_model(name, revision=revision, **access)
    _refuse_adapter_on_hub(name, revision, opts.get("hf_token"))
    if opts.get("tokenizer"):
        name = opts["tokenizer"] = locate(opts["tokenizer"])
        revision = None
    revision = opts.get("tokenizer_revision") or revision
    return config, load_tokenizer(name, revision=revision, **access)


def _refuse_adapter_on_hub(name: str, revision: str | None, token: str | bool | None) -> None:
    """transformers would put that adapter on the model that it names, and not on these weights."""
    from transformers.utils import find_adapter_config_file

    with contextlib.suppress(OSError):  # it is not on this hub, but vLLM has other sources
        is_on_hub = not os.path.exists(name) and "://" not in name
        if is_on_hub and find_adapter_config_file(name, revision=revision, token=token):
            raise ValueError(
                f"{name!r} holds a LoRA adapter, which its weights may or may not include. Download"
                " it to a folder, without the adapter_* files if they do, or use backend='hf'"
            )
