"""What we do to a worker's KV blocks before a step."""

from typing import Any

import numpy as np
import torch

from ..._seam.transfer import upload
from .. import _internals

_LARGE_BLOCK = 1 << 16  # bytes


class KvBlocks:
    def __init__(self, model_runner: Any) -> None:
        self._views = _internals.kv_blocks(model_runner)
        self._device = model_runner.device
        # On a CPU vLLM copies blocks a byte at a time, through a temporary.
        self._copies_here = self._device.type == "cpu" and all(
            view[0].nbytes >= _LARGE_BLOCK for view in self._views
        )

    @torch.inference_mode()
    def prepare(self, step: Any, blocks_to_zero: list[int]) -> None:
        """Zero these blocks, and make the step's copies if vLLM would be slow at them."""
        if blocks_to_zero:
            index = upload(np.array(blocks_to_zero), self._device)
            for view in self._views:
                view.index_fill_(0, index, 0)
        for source, target in _internals.take_block_copies(step) if self._copies_here else ():
            for view in self._views:
                view[target].copy_(view[source])
