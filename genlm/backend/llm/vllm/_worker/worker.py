"""What we add to vLLM's worker: it gives the capture each step's plan, and returns its result."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from ..._checkpoints.adapter_config import Verdict
from ..._remote.shared_rows import SharedRows
from ..._remote.tensor_pieces import WEIGHTS, TensorInbox, TensorPiece
from ..._seam.jobs import Job, Piece
from ..._seam.reduce import Indices, in_chunks
from ..._seam.transfer import upload
from .._internals import worker as internals
from .._internals.adapters import leave_out_wide_head, merging_folder_adapter, spare_lora_slot
from .._internals.common import on_cpu
from .._internals.int8 import mend_int8_products
from .._internals.loading import explaining_missing_kernels, flatten_rotary_inputs, hooked_loader
from .._messages import StepMasks
from .._mixins import mix
from .adapters import WorkerAdapters
from .capture import GlobalLogprobsCapture
from .kv_blocks import KvBlocks
from .reload import Reloader
from .weight_check import load_and_check

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.worker.gpu_worker import Worker


class _CaptureWorker:
    """`mix` adds vLLM's worker class after this in the MRO. The caller calls `genlm_` methods."""

    vllm_config: VllmConfig

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self._genlm_stock: Worker = super()
        self._genlm_capture: GlobalLogprobsCapture | None = None  # only where logits are
        self._genlm_blocks: KvBlocks | None = None  # once the engine has started
        self._genlm_inbox = TensorInbox()
        self._genlm_reloader = Reloader(self)
        internals.skip_installed_logits_processors()

    def load_model(self, *args: object, **kwargs: object) -> None:
        config = self.vllm_config
        hooks = load_and_check, self._genlm_reading, self._genlm_reloader.note_repacked
        with hooked_loader(config.load_config, *hooks), contextlib.ExitStack() as stack:
            if on_cpu():
                from .._internals.int8_experts import add_plain_experts

                add_plain_experts()
                mend_int8_products()
                stack.enter_context(explaining_missing_kernels())
            if config.lora_config is not None and on_cpu():
                stack.enter_context(spare_lora_slot(config.lora_config))
            self._genlm_stock.load_model(*args, **kwargs)
        self._genlm_runner = internals.ModelRunner(self)
        if on_cpu():
            flatten_rotary_inputs(self._genlm_runner.model)

    @contextlib.contextmanager
    def _genlm_reading(self, model: torch.nn.Module) -> Iterator[None]:
        config = self.vllm_config.model_config
        leave_out_wide_head(model, config.get_vocab_size())
        with merging_folder_adapter(model, config):
            yield
        self._genlm_reloader.note_read(model)

    def genlm_connect(self, width: int, path: str | None, buffers: int) -> None:
        """Start capturing rows of this `width`, into the row buffers at `path` if there are any."""
        internals.unlink_collective_buffers()
        if self.vllm_config.lora_config is not None:
            self._genlm_adapters = WorkerAdapters(self)
        self._genlm_blocks = KvBlocks(self._genlm_runner)
        if not internals.has_logits():
            return
        capture = self._genlm_capture = GlobalLogprobsCapture.current
        if capture is None:
            raise RuntimeError("this model runner did not load our logits processor")
        # Every tensor-parallel rank sees the same logits. vLLM takes the first rank's output.
        if internals.is_first_tensor_rank():
            shared = None
            if path is not None:
                with contextlib.suppress(OSError):  # another host or container
                    shared = SharedRows(path, buffers, width)
                    shared.pin(self._genlm_runner.device)
            capture.start_publishing(width, shared)

    def genlm_receive(self, transfer: int, message: Sequence[TensorPiece]) -> None:
        self._genlm_inbox.add(transfer, message)

    def genlm_add_adapter(self, adapter_id: int, config: str) -> Verdict:
        return self._genlm_adapters.add(adapter_id, config, self._genlm_inbox.take(adapter_id))

    def genlm_remove_adapter(self, adapter_id: int) -> None:
        self._genlm_inbox.take(adapter_id)  # in case its transfer was interrupted
        self._genlm_adapters.remove(adapter_id)

    def genlm_describe_weights(self) -> tuple[str | None, bool]:
        return self._genlm_reloader.describe()

    def genlm_reload_weights(self) -> tuple[str | None, bool]:
        return self._genlm_reloader.reload(self._genlm_inbox.take(WEIGHTS))

    def execute_model(self, scheduler_output: internals.SchedulerOutput) -> object:
        if (plan := internals.plan_of(scheduler_output)) is not None:
            if plan.next_tokens:
                self._genlm_runner.replace_sampled_tokens(plan.next_tokens)
            if self._genlm_blocks is not None:
                self._genlm_blocks.prepare(scheduler_output, plan.blocks_to_zero)
            if self._genlm_capture is not None:
                self._genlm_capture.begin_step(plan)
        return self._genlm_stock.execute_model(scheduler_output)

    @torch.inference_mode()
    def sample_tokens(self, grammar_output: object) -> object:
        masks = {}
        if isinstance(grammar_output, StepMasks):  # vLLM's warm-up passes one of its own
            masks, grammar_output = grammar_output.by_read_id, None
        capture, hidden = self._genlm_capture, self._genlm_runner.hidden_states()
        if capture is None or hidden is None:
            return self._genlm_stock.sample_tokens(grammar_output)
        capture.hidden, capture.masks = hidden, masks
        output = self._genlm_stock.sample_tokens(grammar_output)
        self._genlm_publish_inner_rows(capture, hidden)
        return internals.attach_result(output, capture.collect())

    def _genlm_publish_inner_rows(
        self, capture: GlobalLogprobsCapture, hidden: torch.Tensor
    ) -> None:
        """Compute the logits inside sequences; the runner has done only each one's last.

        All tensor-parallel ranks take part in this.
        """
        width = self.vllm_config.model_config.get_vocab_size()
        wanted = _inner_rows(capture.batch)
        for rows, chunk in zip(*in_chunks(wanted, width, hidden.device.type), strict=True):
            if self.vllm_config.lora_config is not None:
                ids = (p.job.adapter_id for p in chunk for _ in range(p.start, p.end))
                self._genlm_adapters.manager.activate(tuple(ids))
            picked = hidden[upload(rows, hidden.device)]
            capture.publish(self._genlm_runner.compute_logits(picked), chunk, picked.detach)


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
