"""A llama.cpp context: one KV cache, the sequences in it, and `llama_decode`."""

import ctypes
from array import array
from typing import Any

import llama_cpp
import torch

from .._tokens import pack
from ..errors import BackendError, EngineStartError
from ._assertions import without_aborting
from ._loaded_model import LoadedModel
from ._log import take_errors
from ._options import KV_TYPES, MAX_CELLS, MAX_SEQUENCES, LlamaCppOptions

_DEFAULT_CELLS = 8192
_DEFAULT_RECURRENT_SEQUENCES = 32  # each has a whole state, allocated at the start
_FIELD_TYPES: dict[str, Any] = {field[0]: field[1] for field in llama_cpp.llama_batch._fields_}


class Context:
    """Its KV cache is made of *cells*. A cell holds a token's KV, for any number of sequences."""

    def __init__(self, weights: LoadedModel, options: LlamaCppOptions) -> None:
        self.cells = _count_cells(weights, options)
        self.sequences = options.n_seq_max or (
            _DEFAULT_RECURRENT_SEQUENCES if weights.is_recurrent else MAX_SEQUENCES
        )
        self.max_tokens = min(options.prefill_step_size, self.cells)  # in one step
        self._window = weights.window
        self._vocab_size = weights.vocab_size
        self._hidden_size = weights.hidden_size
        self._keeps_hidden = False
        params = self._params(weights, options)
        self._handle = without_aborting(lambda: _open(weights, params), weights.path)
        self._memory = llama_cpp.llama_get_memory(self._handle)
        # For each token, llama.cpp takes a pointer to the id of its sequence.
        self._ids = array("i", range(self.sequences))
        first, size = self._ids.buffer_info()[0], self._ids.itemsize
        self._pointers = range(first, first + size * self.sequences, size)
        try:
            if not self._memory:
                raise ValueError(f"a {weights.architecture} model is not a causal language model")
            if weights.has_narrow_vectors:
                without_aborting(lambda: self._try_one_thread(options.n_threads), weights.path)
            self.can_rewind = not weights.is_recurrent and self._try_rewinding()
        except BaseException:
            self.close()
            raise

    def decode(
        self,
        tokens: bytes,
        positions: list[int],
        sequences: list[int],
        wanted: list[bool],
        keep_hidden: bool = False,
    ) -> torch.Tensor:
        """Append tokens to their sequences. The `wanted` ones' logits last until the next call.

        `keep_hidden` keeps their hidden states too, and requires that all tokens are wanted.
        """
        if keep_hidden != self._keeps_hidden:
            llama_cpp.llama_set_embeddings(self._handle, keep_hidden)
            self._keeps_hidden = keep_hidden
        fields = {
            "token": array("i", tokens),
            "pos": array("i", positions),
            "n_seq_id": array("i", [1]) * len(positions),
            "seq_id": array("Q", map(self._pointers.__getitem__, sequences)),
            "logits": array("b", wanted),
        }
        batch = llama_cpp.llama_batch(n_tokens=len(positions))
        for name, values in fields.items():
            setattr(batch, name, ctypes.cast(values.buffer_info()[0], _FIELD_TYPES[name]))
        if status := llama_cpp.llama_decode(self._handle, batch):
            raise BackendError(f"llama_decode failed with status {status}: {take_errors()}")
        if not (rows := sum(wanted)):
            return torch.empty(0, self._vocab_size)
        return _view(llama_cpp.llama_get_logits(self._handle), rows, self._vocab_size)

    def hidden_states(self, rows: list[int]) -> torch.Tensor:
        """Copy some rows of the hidden states that the last `decode` kept."""
        states = llama_cpp.llama_get_embeddings(self._handle)
        return _view(states, max(rows) + 1, self._hidden_size)[rows]

    def copy(self, source: int, target: int, length: int | None) -> None:
        """Make an empty sequence share another's first tokens, or with None all of them."""
        bounds = (-1, -1) if length is None else (0, length)
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, *bounds)

    def truncate(self, sequence: int, length: int) -> None:
        if not llama_cpp.llama_memory_seq_rm(self._memory, sequence, length, -1):
            raise BackendError(f"llama.cpp could not cut a sequence to {length} tokens")

    def can_resume(self, sequence: int, length: int) -> bool:
        """Whether the first `length` tokens of a longer sequence can be extended.

        llama.cpp overwrites cells that have left a sliding window, and would decode without them.
        """
        if not self._window:
            return True
        first: int = llama_cpp.llama_memory_seq_pos_min(self._memory, sequence)
        return 0 <= first <= max(0, length - self._window)

    def clear(self, wipe: bool = False) -> None:
        """Empty all sequences. `wipe` also zeroes the cells, as a NaN passes through any mask."""
        llama_cpp.llama_synchronize(self._handle)
        llama_cpp.llama_memory_clear(self._memory, wipe)

    def length(self, sequence: int) -> int:
        return int(llama_cpp.llama_memory_seq_pos_max(self._memory, sequence)) + 1

    def close(self) -> None:
        llama_cpp.llama_free(self._handle)

    def _params(
        self, weights: LoadedModel, options: LlamaCppOptions
    ) -> llama_cpp.llama_context_params:
        params = llama_cpp.llama_context_default_params()
        # llama.cpp aborts unless a batch could hold a token of every sequence.
        params.n_ctx = max(self.cells, self.sequences)
        params.n_batch = params.n_ubatch = max(self.max_tokens, self.sequences)
        params.n_seq_max = self.sequences
        params.n_threads = params.n_threads_batch = options.n_threads
        params.kv_unified = params.swa_full = params.no_perf = True
        params.pooling_type = llama_cpp.LLAMA_POOLING_TYPE_NONE
        for name, beta in weights.yarn.betas.items():
            setattr(params, f"yarn_{name}", beta)
        kv_dtype = options.kv_dtype or ("float32" if weights.dtype == "float32" else "float16")
        params.type_k = params.type_v = KV_TYPES[kv_dtype]
        if kv_dtype == "float32":  # flash attention would round it to float16
            params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        return params

    def _try_one_thread(self, threads: int) -> None:
        """Decode a token on this thread alone, which is then the one to fail any assertion."""
        llama_cpp.llama_set_n_threads(self._handle, 1, 1)
        self.decode(pack([0]), [0], [0], [True])
        self.clear()
        llama_cpp.llama_set_n_threads(self._handle, threads, threads)

    def _try_rewinding(self) -> bool:
        """Whether a sequence can lose its last token. Some caches keep a summary of their past."""
        self.decode(pack([0, 0]), [0, 1], [0, 0], [False, True])
        keeps_all = llama_cpp.llama_memory_seq_pos_min(self._memory, 0) == 0
        rewinds = keeps_all and llama_cpp.llama_memory_seq_rm(self._memory, 0, 1, -1)
        self.clear()
        return bool(rewinds)


def _open(
    weights: LoadedModel, params: llama_cpp.llama_context_params
) -> llama_cpp.llama_context_p:
    if not (handle := llama_cpp.llama_init_from_model(weights.handle, params)):
        raise EngineStartError(
            f"llama.cpp could not make a context ({take_errors()}); if memory is short, "
            "lower n_ctx, n_seq_max or n_gpu_layers"
        )
    return handle


def _view(floats: "ctypes._Pointer[ctypes.c_float]", rows: int, width: int) -> torch.Tensor:
    memory = (ctypes.c_float * (rows * width)).from_address(ctypes.addressof(floats.contents))
    return torch.frombuffer(memory, dtype=torch.float32).view(rows, width)


def _count_cells(weights: LoadedModel, options: LlamaCppOptions) -> int:
    if options.n_ctx is not None:
        return options.n_ctx
    wanted = min(options.common.max_context_length or 0, weights.trained_length, MAX_CELLS)
    return min(max(_DEFAULT_CELLS, wanted), weights.longrope_length or MAX_CELLS)
