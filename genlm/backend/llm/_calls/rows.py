"""Gets whole rows from the engine to where the caller wants them, with one copy."""

from collections.abc import Sequence

import numpy as np
import torch

from .._batch import Floats
from .._reduce.transfer import exclusive, wait_for
from .._schedule.engine import AnyBatch
from .batcher import Batcher
from .warm_memory import WarmMemory


class RowFetcher:
    """Fetches whole rows as tensors that the caller owns. `device` is None for the CPU."""

    def __init__(self, batcher: Batcher, width: int, device: torch.device | None) -> None:
        self.memory = WarmMemory()
        self._batcher = batcher
        self._width = width
        self._device = device

    async def row(self, batch: AnyBatch) -> torch.Tensor:
        if self._device is not None:
            return upload_rows(await self._uncopied(batch), (self._width,), self._device)
        rows: dict[int, Floats] = {}

        def store(index: int, row: Floats) -> None:
            rows[index] = self.memory.copy(row)

        await self._batcher.ask_into(batch, store)
        return torch.from_numpy(rows.pop(0))

    async def matrix(self, batch: AnyBatch) -> torch.Tensor:
        shape = len(batch.ops), self._width
        if self._device is not None:
            return upload_rows(await self._uncopied(batch), shape, self._device)
        matrix = self.memory.take(*shape)
        await self._batcher.ask_into(batch, matrix.__setitem__)
        return torch.from_numpy(matrix)

    async def _uncopied(self, batch: AnyBatch) -> list[Floats]:
        rows: dict[int, Floats] = {}
        await self._batcher.ask_into(batch, rows.__setitem__)
        return [rows.pop(i) for i in range(len(batch.ops))]


def upload_rows(
    rows: Sequence[Floats], shape: tuple[int, ...], device: torch.device
) -> torch.Tensor:
    """Copy rows to a device from where they lie, which for vLLM's is pinned shared memory."""
    with exclusive(device):
        result = torch.empty(shape, dtype=torch.float32, device=device)
        try:
            for target, row in zip(result.view(-1, shape[-1]), rows, strict=True):
                source = torch.from_numpy(row if row.flags.writeable else np.array(row))
                target.copy_(source, non_blocking=device.type == "cuda")
        finally:
            if device.type == "cuda":
                wait_for(device)  # a row's buffer is used again as soon as the row is dropped
    return result
