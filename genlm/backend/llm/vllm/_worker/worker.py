"""What we add to vLLM's worker: it gives the capture each step's plan, and returns its result."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch

from ..._checkpoints.adapter_config import Verdict
from ..._reduce.transfer import mark_stream, start_download, upload
from .._internals import worker as internals
from .._internals.adapters import leave_out_wide_head, merging_folder_adapter, spare_lora_slot
from .._internals.common import on_cpu
from .._internals.int8 import mend_int8_products
from .._internals.loading import explaining_missing_kernels, flatten_rotary_inputs, hooked_loader
from .._internals.sampling import take_over_sampling
from .._messages import Overlap, StepPlan, StepResult
from .._mixins import mix
from .._shared_rows import SharedRows
from .._tensor_pieces import WEIGHTS, TensorInbox, TensorPiece
from .adapters import WorkerAdapters
from .capture import GlobalLogprobsCapture, read
from .inputs import Outcome, WorkerInputs, outcome_of
from .kv_blocks import KvBlocks
from .reload import Reloader
from .weight_check import load_and_check

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.worker.gpu_worker import Worker


class _CaptureWorker:
    """A mixin that `mix` puts before vLLM's worker class. `genlm_` methods serve the caller."""

    vllm_config: VllmConfig

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self._genlm_stock: Worker = super()
        self._genlm_capture: GlobalLogprobsCapture | None = None  # only on ranks that have logits
        self._genlm_blocks: KvBlocks | None = None  # once the engine has started
        # Of the last overlapped step: the runner's output until that is read, and the step's end.
        self._genlm_output: internals.Output | None = None
        self._genlm_step_end: torch.Event | None = None
        self._genlm_inputs: WorkerInputs | None = None  # from the first image or soft prompt on
        self._genlm_inbox = TensorInbox()
        self._genlm_reloader = Reloader(self)
        internals.skip_installed_logits_processors()

    def load_model(self, *args: object, **kwargs: object) -> None:
        config = self.vllm_config
        hooks = load_and_check, self._genlm_around_weights_read, self._genlm_reloader.note_repacked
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
    def _genlm_around_weights_read(self, model: torch.nn.Module) -> Iterator[None]:
        """Wrap the loader's reading of a checkpoint's weights into `model`."""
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
        capture.alone = len(self.vllm_config.model_config.logits_processors) == 1
        self._genlm_sampling = take_over_sampling(self, capture if capture.alone else None)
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

    def genlm_open_inputs(self, scale: float) -> Outcome:
        def start() -> None:
            self._genlm_inputs = self._genlm_inputs or WorkerInputs(self, self._genlm_inbox, scale)

        return outcome_of(start)

    def genlm_on_inputs(self, method: str, *args: object) -> Outcome:
        return outcome_of(lambda: getattr(self._genlm_inputs, method)(*args))

    def genlm_describe_weights(self) -> tuple[str | None, bool]:
        return self._genlm_reloader.describe()

    def genlm_reload_weights(self) -> tuple[str | None, bool]:
        # A guess may still be reading the old weights.
        self._genlm_wait(mark_stream(self._genlm_runner.device))
        return self._genlm_reloader.reload(self._genlm_inbox.take(WEIGHTS))

    def execute_model(self, scheduler_output: internals.SchedulerOutput) -> object:
        """Launch a step's forward pass. An overlapped step also returns its result from here."""
        if (plan := internals.plan_of(scheduler_output)) is None:
            return self._genlm_stock.execute_model(scheduler_output)
        with torch.inference_mode():
            if self._genlm_capture is not None:
                self._genlm_capture.begin_step(plan, scheduler_output.num_scheduled_tokens)
            if plan.overlap is not None:
                return self._genlm_overlap(scheduler_output, plan, plan.overlap)
        return self._genlm_launch(scheduler_output, plan)

    @torch.inference_mode()
    def sample_tokens(self, grammar_output: object) -> object:
        """Finish a step that does not overlap. The plan's readings come as `grammar_output`."""
        plan = StepPlan()
        if isinstance(grammar_output, StepPlan):  # vLLM's warm-up passes one of its own
            plan, grammar_output = grammar_output, None
        capture = self._genlm_capture
        if capture is None or self._genlm_runner.hidden_states() is None:
            return self._genlm_stock.sample_tokens(grammar_output)
        capture.plan = plan
        output = self._genlm_capture_logits(capture)
        self._genlm_wait(mark_stream(self._genlm_runner.device))
        result = StepResult(read(capture.take_unread()))
        return internals.attach_result(internals.wait_for_output(output), result)

    def _genlm_overlap(
        self, step: internals.SchedulerOutput, plan: StepPlan, overlap: Overlap
    ) -> object:
        """Launch a step, and return the answers from earlier steps' rows while it runs.

        Waiting for those answers keeps at most two forward passes under way. Runner V2 has host
        buffers for no more.
        """
        capture, output, tokens, fed = self._genlm_capture, None, None, None
        assert capture is not None
        is_late = self._genlm_is_idle() if overlap.asks_if_late else None
        if overlap.fed_tokens:
            tokens = self._genlm_tokens(capture, overlap)
            self._genlm_sampling.feed(overlap.fed_tokens, tokens)
            fed = start_download(tokens)
        earlier, mark = capture.take_unread(), mark_stream(self._genlm_runner.device)
        if step.num_scheduled_tokens:
            self._genlm_launch(step, plan)
            output = self._genlm_capture_logits(capture)
            self._genlm_step_end = mark_stream(self._genlm_runner.device)
        self._genlm_wait(mark)
        self._genlm_output = output
        result = StepResult(read(earlier), [] if fed is None else fed.tolist(), is_late)
        return internals.attach_result(internals.wait_for_output(None), result)

    def _genlm_tokens(self, capture: GlobalLogprobsCapture, overlap: Overlap) -> torch.Tensor:
        """The ids of a step's guesses, on the device, clamped to those that the model can read."""
        drawn = capture.drawn_tokens([query_id for _, _, query_id in overlap.fed_tokens])
        if drawn is None:  # only one rank draws
            count, device = len(overlap.fed_tokens), self._genlm_runner.device
            drawn = torch.zeros(count, dtype=torch.float32, device=device)
        highest = self.vllm_config.model_config.get_vocab_size() - 1
        return internals.from_first_tensor_rank(drawn).clamp(0, highest).int()

    def _genlm_launch(self, step: internals.SchedulerOutput, plan: StepPlan) -> object:
        if self._genlm_inputs is None:
            return self._genlm_run(step, plan, plan.next_tokens)
        with self._genlm_inputs.in_step(step, plan.next_tokens) as next_tokens:
            return self._genlm_run(step, plan, next_tokens)

    def _genlm_run(
        self, step: internals.SchedulerOutput, plan: StepPlan, next_tokens: list[int] | None
    ) -> object:
        if self._genlm_capture is not None:
            self._genlm_sampling.extend(step, next_tokens)
        if self._genlm_blocks is not None:
            self._genlm_blocks.prepare(step, plan.blocks_to_zero)
        return self._genlm_stock.execute_model(step)

    def _genlm_capture_logits(self, capture: GlobalLogprobsCapture) -> internals.Output:
        """Take a launched step's logits, without waiting for them."""
        hidden = capture.hidden = self._genlm_runner.hidden_states()
        assert hidden is not None
        output = self._genlm_stock.sample_tokens(None)
        self._genlm_publish_inner_rows(capture, hidden)
        capture.end_step()
        return output

    def _genlm_is_idle(self) -> bool:
        """Whether the device has finished the last overlapped step. False where that is no help."""
        if self.vllm_config.parallel_config.data_parallel_size > 1:
            return False  # with experts, a step that only answers would run a dummy pass
        end = self._genlm_step_end  # 0.32's stand-in for a CPU has no `query`
        return end is not None and hasattr(end, "query") and end.query()

    def _genlm_wait(self, mark: torch.Event) -> None:
        """Wait until the device reaches `mark`, and for the last overlapped step's output."""
        mark.synchronize()
        # That output's copies use another stream, and reading it raises any fault of its step.
        output, self._genlm_output = self._genlm_output, None
        if output is not None:
            internals.wait_for_output(output)

    def _genlm_publish_inner_rows(
        self, capture: GlobalLogprobsCapture, hidden: torch.Tensor
    ) -> None:
        """Compute the logits inside sequences; the runner has done only each one's last.

        All tensor-parallel ranks take part in this.
        """
        for reading in capture.inner:
            if self.vllm_config.lora_config is not None:
                ids = (adapter_id for _, _, count, adapter_id in reading.runs for _ in range(count))
                self._genlm_adapters.manager.activate(tuple(ids))
            picked = hidden[upload(capture.token_indices(reading), hidden.device)]
            logits = self._genlm_runner.compute_logits(picked)
            capture.publish(reading.number, logits, reading.step, picked.detach)


def __getattr__(name: str) -> type:
    return mix(_CaptureWorker, name)
