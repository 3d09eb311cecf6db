"""The test oracle: rows from stock vLLM, the slow way.

It shares no capture, cache, scheduler or batching code with `AsyncVirtualLM`.
"""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from ..tokenization import decode_vocab
from ._checkpoints.locating import locate
from ._checkpoints.positions import longrope_length
from .errors import ModelClosedError
from .vllm._caller.dtypes import dtype_options, float32_environment
from .vllm._caller.hosting import hosting_vllm, quiet_vllm, require_vllm
from .vllm._caller.model_options import attention_temperature_options
from .vllm._caller.rope import check_longrope, longrope_overrides, table_length
from .vllm._caller.versions import check_release

if TYPE_CHECKING:
    from vllm import LLM

_WHICH_MODEL = {
    *("model", "revision", "code_revision", "trust_remote_code", "hf_token", "model_impl"),
    *("config_format", "hf_config_path", "hf_overrides", "quantization", "quantization_config"),
    *("tokenizer", "load_format", "max_model_len"),
}


class ReferenceVirtualLM:
    """Asks a synchronous `vllm.LLM` for one token, with the logprobs of the whole vocabulary.

    Args:
        llm: An `LLM` started with `max_logprobs=-1`.

    Attributes:
        tokenizer: The Hugging Face tokenizer.
        byte_vocab: Each token's bytes, by id.
        str_vocab: Each token's text, by id.
    """

    def __init__(self, llm: LLM) -> None:
        require_vllm()
        self._llm: LLM | None = llm
        self._lock = threading.Lock()  # `LLM` serves one thread at a time
        self._max_length = table_length(llm.llm_engine.model_config.hf_text_config)
        tokenizer = llm.get_tokenizer()  # for Mistral's, a wrapper of vLLM's own
        self.tokenizer = getattr(tokenizer, "transformers_tokenizer", tokenizer)
        self.byte_vocab, self.str_vocab = decode_vocab(self.tokenizer)

    @classmethod
    def from_name(cls, model_name: str, llm_opts: Mapping[str, object] | None = None) -> Self:
        """Start a stock engine. `llm_opts` are for `vllm.LLM`, with `AsyncVirtualLM`'s dtype."""
        require_vllm()
        check_release()
        env = {"VLLM_CPU_NUM_OF_RESERVED_CPU": "0", "VLLM_HOST_IP": "127.0.0.1"}
        with hosting_vllm(env):
            from vllm import LLM

            opts = _stock_options({"model": locate(model_name), **(llm_opts or {})})
            os.environ.update(float32_environment(opts["dtype"]))
            return cls(LLM(**opts))

    async def next_token_logprobs(self, token_ids: Sequence[int]) -> NDArray[np.float32]:
        """The logprob of every token after a context."""
        rows = await self.batch_next_token_logprobs([token_ids])
        return rows.reshape(-1)

    def next_token_logprobs_sync(self, token_ids: Sequence[int]) -> NDArray[np.float32]:
        """`next_token_logprobs`, blocking."""
        return self._rows([list(map(int, token_ids))]).reshape(-1)

    async def batch_next_token_logprobs(
        self, token_ids_list: Iterable[Sequence[int]]
    ) -> NDArray[np.float32]:
        """One row per context, in order."""
        contexts = [list(map(int, ids)) for ids in token_ids_list]
        return await asyncio.to_thread(self._rows, contexts)

    def cleanup(self) -> None:
        """Stop the engine."""
        with self._lock, quiet_vllm():
            if self._llm is not None:
                self._llm.llm_engine.engine_core.shutdown()
                self._llm = None

    def _rows(self, contexts: list[list[int]]) -> NDArray[np.float32]:
        from vllm import SamplingParams

        if any(len(ids) > self._max_length for ids in contexts):
            raise ValueError(f"vLLM computes this model's positions only up to {self._max_length}")
        params = SamplingParams(
            max_tokens=1, temperature=0, logprobs=-1, flat_logprobs=True, detokenize=False
        )
        prompts = [{"prompt_token_ids": ids} for ids in contexts]
        with self._lock:
            if self._llm is None:
                raise ModelClosedError("the model has been cleaned up")
            outputs = self._llm.generate(prompts, params, use_tqdm=False) if prompts else []
        width = len(self.byte_vocab)
        rows = np.full((len(contexts), width), -np.inf)
        for row, output in zip(rows, outputs, strict=True):
            flat = output.outputs[0].logprobs
            ids, logprobs = np.array(flat.token_ids), np.array(flat.logprobs)
            row[ids[ids < width]] = logprobs[ids < width]
            row -= np.logaddexp.reduce(row)  # without the padding's share
        return rows.astype(np.float32)


def _stock_options(given: Mapping[str, object]) -> dict[str, object]:
    """The arguments for `vllm.LLM`. Raises `ValueError` if it would not give the model's rows."""
    from .vllm._internals import caller, common

    model = caller.model_config({name: given[name] for name in given.keys() & _WHICH_MODEL})
    if Path(model.model, "adapter_config.json").is_file():
        raise ValueError(
            f"stock vLLM would leave out the adapter in {model.model!r}; merge it into the "
            "weights, or move it out to get the base model"
        )
    opts: dict[str, object] = {"max_logprobs": -1, "use_tqdm_on_load": False, **given}
    if given.get("max_model_len") is None:
        opts["max_model_len"] = min(model.max_model_len, longrope_length(model.hf_text_config))
    else:
        check_longrope(model)
    opts["hf_overrides"] = longrope_overrides(model, given.get("hf_overrides"))
    opts |= attention_temperature_options(model, given)
    if common.on_cpu():
        opts.setdefault("enforce_eager", True)
        if "gpu_memory_utilization" not in given:
            opts.setdefault("kv_cache_memory_bytes", 1 << 30)
    return opts | dtype_options(model, given, common.on_cpu())
