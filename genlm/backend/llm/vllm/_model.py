"""The vLLM backend's public class, and how its engine comes up."""

import warnings
from collections.abc import Mapping
from typing import Any, Self

from .._front.options import parse_options
from .._front.process_state import preserved_state
from .._front.row_cache import default_capacity
from .._seam.engine import Engine
from ..base import AsyncLM
from ..errors import EngineStartError
from ._caller.config import check_engine_opts
from ._caller.hosting import require_vllm
from ._caller.start_up import start_checked_engine


class AsyncVirtualLM(AsyncLM):
    """A model served by a vLLM `AsyncLLM`, which this object starts and owns.

    Args:
        model_name: A name on the Hugging Face hub, or a folder.
        engine_opts: Arguments for vLLM's `AsyncEngineArgs`. They override our defaults; one that
            would make rows inexact raises `ValueError`.
        token_exact_kv: Reuse KV state token by token. If false, only whole blocks are reused.
        shared_memory: Bring rows from the worker through shared memory where that is possible.
            If false, they always travel by vLLM's own channel.
        **options: `cache_size` and `device`, as for every backend.

    Attributes:
        token_exact_kv: Whether KV state is in fact reused token by token.
    """

    def __init__(
        self,
        model_name: str,
        engine_opts: Mapping[str, Any] | None = None,
        *,
        token_exact_kv: bool = True,
        shared_memory: bool = True,
        **options: Any,
    ) -> None:
        require_vllm()
        common, opts = parse_options(**options), check_engine_opts(engine_opts)
        model_name = str(model_name)

        def start_engine(width: int) -> Engine:
            spare = default_capacity(width)
            if common.cache_size is not None:
                spare = min(spare, common.cache_size)
            engine, reason = start_checked_engine(
                model_name, opts, width, token_exact_kv, shared_memory, spare
            )
            self.token_exact_kv = reason is None
            if token_exact_kv and reason:
                warnings.warn(f"KV state is reused by whole blocks only: {reason}", stacklevel=4)
            return engine

        with preserved_state():
            super().__init__(_load_tokenizer(model_name, opts), start_engine, common)

    @classmethod
    def from_name(
        cls, model_name: str, engine_opts: Mapping[str, Any] | None = None, **options: Any
    ) -> Self:
        """Start an engine for a model. The arguments are those of the class."""
        return cls(model_name, engine_opts, **options)


def _load_tokenizer(model_name: str, opts: Mapping[str, Any]) -> Any:
    """Our own, not vLLM's wrapper: clients read the real tokenizer's internals."""
    from transformers import AutoTokenizer

    revision = opts.get("tokenizer_revision")
    if revision is None and not opts.get("tokenizer"):
        revision = opts.get("revision")
    try:
        return AutoTokenizer.from_pretrained(
            opts.get("tokenizer") or model_name,
            revision=revision,
            token=opts.get("hf_token"),
            trust_remote_code=opts.get("trust_remote_code", False),
        )
    except OSError as error:
        raise EngineStartError(f"could not load {model_name}: {error}") from error
