"""The capture as a logits processor of Model Runner V1, which vLLM 0.35 no longer has."""

import torch
from vllm.config import VllmConfig
from vllm.v1.sample.logits_processor import BatchUpdate, LogitsProcessor, MoveDirectionality

from .._messages import request_id_of
from .capture import GlobalLogprobsCapture


class Capture(GlobalLogprobsCapture, LogitsProcessor):
    def __init__(self, vllm_config: VllmConfig, device: torch.device, is_pin_memory: bool) -> None:
        GlobalLogprobsCapture.__init__(self)
        self._request_ids: dict[int, str | None] = {}  # by row

    def is_argmax_invariant(self) -> bool:
        return False  # or greedy sampling would skip `apply`

    def update_state(self, batch_update: BatchUpdate | None) -> None:
        if batch_update is None:
            return
        ids = self._request_ids
        for row in batch_update.removed:
            ids.pop(row, None)
        for row, sampling_params, *_ in batch_update.added:
            ids[row] = request_id_of(sampling_params)
        for source, target, direction in batch_update.moved:
            moved, displaced = ids.pop(source, None), ids.get(target)
            ids[target] = moved
            if direction is MoveDirectionality.SWAP:
                ids[source] = displaced

    def apply(self, logits: torch.Tensor) -> torch.Tensor:
        self.capture(logits, [self._request_ids.get(row) for row in range(len(logits))])
        return logits
