"""The capture as a logits processor of Model Runner V2."""

from typing import Any

import torch
from vllm import SamplingParams
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from .._messages import request_id_of
from .capture import GlobalLogprobsCapture


class Capture(GlobalLogprobsCapture, LogitsProcessor):
    def __init__(self, vllm_config: object, req_states: object) -> None:
        GlobalLogprobsCapture.__init__(self)
        self._request_ids: dict[int, str | None] = {}  # by the runner's request index

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        self._request_ids[req_idx] = request_id_of(sampling_params)
        return self._request_ids[req_idx] is not None  # or the sampler would skip `apply`

    def apply(self, logits: torch.Tensor, ctx: Any) -> torch.Tensor:
        self.capture(
            logits, [self._request_ids.get(index) for index in ctx.idx_mapping_np.tolist()]
        )
        return logits
