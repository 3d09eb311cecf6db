"""What we add to vLLM's worker: it tells the capture what each step holds, and returns its parcels.

Runs in every worker process.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..._remote.capture import GlobalLogprobsCapture
from ..._remote.shared_rows import SharedRows
from ..._remote.wire import KEY, MASKS_KEY, Ticket, ticket_of
from ..._seam.adapter_config import Verdict
from ..._seam.draw import upload
from ..._seam.reduce import LOGITS_PER_CHUNK, Span
from .. import _internals
from .._mixins import mix
from .adapter_fit import add_adapter


class _CaptureWorker:
    model_runner: Any
    vllm_config: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._genlm_requests: dict[str, tuple[Ticket, Any]] = {}  # with the LoRA request
        self._genlm_capture: GlobalLogprobsCapture | None = None  # only where logits are

    def genlm_connect(self, width: int, path: str | None, slots: int) -> None:
        _unlink_collective_buffers()
        if not _internals.get_pp_group().is_last_rank:
            return
        capture = self._genlm_capture = GlobalLogprobsCapture.current
        if capture is None:
            raise RuntimeError("this model runner did not load our logits processor")
        # Every tensor-parallel rank sees the same logits. The first is the one that vLLM hears.
        if _internals.get_tp_group().rank_in_group == 0:
            shared = None
            if path is not None:
                with contextlib.suppress(OSError):  # another host or container
                    shared = SharedRows(path, slots, width)
            capture.start_publishing(width, shared)

    def genlm_add_adapter(self, adapter_id: int, path: str) -> Verdict:
        return add_adapter(self.model_runner, adapter_id, path)

    def execute_model(self, scheduler_output: Any) -> Any:
        if self._genlm_capture is not None:
            self._genlm_locate(scheduler_output, self._genlm_capture)
        return super().execute_model(scheduler_output)  # type: ignore[misc]

    @torch.inference_mode()
    def sample_tokens(self, grammar_output: Any) -> Any:
        capture, state = self._genlm_capture, self.model_runner.execute_model_state
        if capture is None or state is None:
            return super().sample_tokens(grammar_output)  # type: ignore[misc]
        capture.batch = ()
        output = super().sample_tokens(grammar_output)  # type: ignore[misc]
        self._genlm_publish_inner_rows(capture, state.hidden_states)
        parcels = capture.collect()
        if isinstance(output, _internals.AsyncModelRunnerOutput):
            output = output.get_output()
        # The scheduler only looks up request ids here, so another key passes through.
        output.prompt_logprobs_dict = {**output.prompt_logprobs_dict, KEY: parcels}
        return output

    def _genlm_locate(self, step: Any, capture: GlobalLogprobsCapture) -> None:
        """Write on each ticket which of its positions this step computes."""
        requests = self._genlm_requests
        for request_id in step.finished_req_ids:
            requests.pop(request_id, None)
        cached = step.scheduled_cached_reqs
        starts = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        for new in step.scheduled_new_reqs:
            ticket = ticket_of(new.sampling_params)
            if ticket is not None:
                requests[new.req_id] = ticket, new.lora_request
                starts[new.req_id] = new.num_computed_tokens
                if MASKS_KEY in new.sampling_params.extra_args:
                    capture.change_masks(new.sampling_params.extra_args.pop(MASKS_KEY))
        for request_id, start in starts.items():
            ticket = requests[request_id][0]
            ticket.start, ticket.stop = start, start + step.num_scheduled_tokens[request_id]

    def _genlm_publish_inner_rows(
        self, capture: GlobalLogprobsCapture, hidden_states: torch.Tensor
    ) -> None:
        """The runner computes logits for a request's last token only; scores and prefixes need
        more. All tensor-parallel ranks take part in that."""
        rows = max(1, LOGITS_PER_CHUNK // self.vllm_config.model_config.get_vocab_size())
        for spans, indices in inner_chunks(capture.batch, rows):
            if self.vllm_config.lora_config is not None:
                self._genlm_map_adapters(spans)
            picked = hidden_states[upload(np.array(indices), hidden_states.device)]
            capture.publish(self.model_runner.get_model().compute_logits(picked), spans)

    def _genlm_map_adapters(self, spans: Sequence[Span]) -> None:
        """An adapter may cover the output layer, which has to know whose each row is."""
        ids = tuple(span.job.adapter_id for span in spans for _ in range(span.start, span.stop))
        loras = {lora for t, lora in self._genlm_requests.values() if lora and t.adapter_id in ids}
        self.model_runner._set_active_loras(ids, ids, loras)


def _unlink_collective_buffers() -> None:
    """CPU workers would leave these behind if killed. By now every rank has mapped them."""
    if engine := os.environ.get("VLLM_DIST_IDENT"):
        for file in Path("/dev/shm").glob(f"{engine}-*-cpushm_*"):
            file.unlink(missing_ok=True)


def inner_chunks(
    batch: Sequence[Ticket | None], rows: int
) -> Iterator[tuple[list[Span], list[int]]]:
    """The wanted positions before each ticket's last, with their indices in the step."""
    spans: list[Span] = []
    indices: list[int] = []
    offset = 0
    for ticket in batch:
        if ticket is None:
            raise RuntimeError("a request without a ticket shares a step with ours")
        start = max(ticket.start, ticket.first)
        while start < ticket.stop - 1:
            stop = min(ticket.stop - 1, start + rows - len(indices))
            spans.append(Span(ticket, start, stop, len(indices)))
            indices += range(offset + start - ticket.start, offset + stop - ticket.start)
            start = stop
            if len(indices) == rows:
                yield spans, indices
                spans, indices = [], []
        offset += ticket.stop - ticket.start
    if spans:
        yield spans, indices


def __getattr__(name: str) -> type:
    return mix(_CaptureWorker, name)
