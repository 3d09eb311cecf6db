"""What we add to vLLM's worker: it gives the capture each step's plan, and returns its result."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..._checkpoints.adapter_config import Verdict
from ..._remote.shared_rows import SharedRows
from ..._remote.tensor_pieces import WEIGHTS, TensorInbox, TensorPiece
from ..._seam.jobs import Job, Piece
from ..._seam.reduce import Indices, in_chunks
from ..._seam.transfer import upload
from .. import _internals, _reload_internals
from .._mixins import mix
from .adapter_fit import add_adapter
from .adapter_store import AdapterStore
from .capture import GlobalLogprobsCapture
from .kv_blocks import KvBlocks
from .reload import Reloader
from .weight_check import refusing_missing_weights


class _CaptureWorker:
    model_runner: Any
    vllm_config: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._genlm_stock: Any = super()
        self._genlm_capture: GlobalLogprobsCapture | None = None  # only where logits are
        self._genlm_blocks: KvBlocks | None = None  # once the engine has started
        self._genlm_inbox = TensorInbox()
        self._genlm_reloader = Reloader(self)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        lora_config, on_cpu = self.vllm_config.lora_config, _internals.current_platform.is_cpu()
        with refusing_missing_weights(), contextlib.ExitStack() as stack:
            stack.enter_context(self._genlm_reloader.watching_first_load())
            if lora_config is not None and on_cpu:
                stack.enter_context(_internals.spare_lora_slot(lora_config))
            self._genlm_stock.load_model(*args, **kwargs)
        if on_cpu:
            _internals.flatten_rotary_inputs(self.model_runner.get_model())

    def genlm_connect(self, width: int, path: str | None, buffers: int, scratch: str) -> None:
        _unlink_collective_buffers()
        if self.vllm_config.lora_config is not None:
            self._genlm_adapters = AdapterStore(scratch)
            _reload_internals.redirect_adapters(self.model_runner, self._genlm_adapters.path_of)
        self._genlm_blocks = KvBlocks(self.model_runner)
        if not _internals.has_logits():
            return
        capture = self._genlm_capture = GlobalLogprobsCapture.current
        if capture is None:
            raise RuntimeError("this model runner did not load our logits processor")
        # Every tensor-parallel rank sees the same logits. The first is the one that vLLM hears.
        if _internals.is_first_tensor_rank():
            shared = None
            if path is not None:
                with contextlib.suppress(OSError):  # another host or container
                    shared = SharedRows(path, buffers, width)
                    shared.pin(self.model_runner.device)
            capture.start_publishing(width, shared)

    def genlm_receive(self, transfer: int, message: Sequence[TensorPiece]) -> None:
        self._genlm_inbox.add(transfer, message)

    def genlm_add_adapter(self, adapter_id: int, config: str) -> Verdict:
        tensors = self._genlm_inbox.take(adapter_id)
        return add_adapter(self.model_runner, self._genlm_adapters, adapter_id, config, tensors)

    def genlm_remove_adapter(self, adapter_id: int) -> None:
        self._genlm_inbox.take(adapter_id)  # in case its transfer was interrupted
        self.model_runner.remove_lora(adapter_id)
        self._genlm_adapters.remove(adapter_id)

    def genlm_describe_weights(self) -> tuple[str | None, bool]:
        return self._genlm_reloader.describe()

    def genlm_reload_weights(self) -> tuple[str | None, bool]:
        return self._genlm_reloader.reload(self._genlm_inbox.take(WEIGHTS))

    def execute_model(self, scheduler_output: Any) -> Any:
        if (plan := _internals.plan_of(scheduler_output)) is not None:
            if plan.next_tokens:
                _internals.replace_sampled_tokens(self.model_runner, plan.next_tokens)
            if self._genlm_blocks is not None:
                self._genlm_blocks.prepare(scheduler_output, plan.blocks_to_zero)
            if self._genlm_capture is not None:
                self._genlm_capture.begin_step(plan)
        return self._genlm_stock.execute_model(scheduler_output)

    @torch.inference_mode()
    def sample_tokens(self, grammar_output: Any) -> Any:
        capture, hidden = self._genlm_capture, _internals.hidden_states(self.model_runner)
        if capture is None or hidden is None:
            return self._genlm_stock.sample_tokens(grammar_output)
        capture.hidden = hidden
        output = self._genlm_stock.sample_tokens(grammar_output)
        self._genlm_publish_inner_rows(capture, hidden)
        return _internals.attach_result(output, capture.collect())

    def _genlm_publish_inner_rows(
        self, capture: GlobalLogprobsCapture, hidden: torch.Tensor
    ) -> None:
        """Compute the logits inside sequences; the runner has done only each one's last.

        All tensor-parallel ranks take part in this.
        """
        width = self.vllm_config.model_config.get_vocab_size()
        for rows, chunk in zip(*in_chunks(_inner_rows(capture.batch), width), strict=True):
            if self.vllm_config.lora_config is not None:
                self._genlm_map_adapters(chunk)
            picked = hidden[upload(rows, hidden.device)]
            capture.publish(
                self.model_runner.get_model().compute_logits(picked), chunk, picked.detach
            )

    def _genlm_map_adapters(self, pieces: Sequence[Piece]) -> None:
        ids = tuple(piece.job.adapter_id for piece in pieces for _ in range(piece.start, piece.end))
        loras = {_internals.lora_request(adapter_id) for adapter_id in set(ids) if adapter_id}
        _internals.map_adapters(self.model_runner, ids, loras)


def _unlink_collective_buffers() -> None:
    """Unlink what CPU workers would leave behind if killed. By now every rank has mapped it."""
    if engine := os.environ.get("VLLM_DIST_IDENT"):
        for file in Path("/dev/shm").glob(f"{engine}-*-cpushm_*"):
            file.unlink(missing_ok=True)


def _inner_rows(batch: Sequence[Piece | None]) -> Iterator[tuple[Job, int, Indices]]:
    """The wanted positions of each piece but its last, in the form that `in_chunks` takes."""
    offset = 0
    for piece in batch:
        if piece is None:
            raise RuntimeError("a request that we did not schedule shares a step with ours")
        first = max(piece.start, piece.job.first)
        if first < piece.end - 1:
            yield piece.job, first, np.arange(first, piece.end - 1) + offset - piece.start
        offset += piece.end - piece.start


def __getattr__(name: str) -> type:
    return mix(_CaptureWorker, name)
