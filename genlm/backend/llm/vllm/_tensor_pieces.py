"""Carries tensors to another process in messages of bounded size, with no shared disk."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch

MESSAGE_BYTES = 16 << 20
# The transfer that carries the model's own weights. An adapter's has its id, and one of inputs has
# minus their first id.
WEIGHTS = 0

# A tensor's name, dtype and shape, then an offset in its bytes and the bytes from there on.
TensorPiece = tuple[str, str, Sequence[int], int, bytes | memoryview]


def cut_into_messages(tensors: Mapping[str, torch.Tensor]) -> Iterator[list[TensorPiece]]:
    """Lists of pieces, each with at most `MESSAGE_BYTES` of data."""
    message: list[TensorPiece] = []
    room = MESSAGE_BYTES
    for name, tensor in tensors.items():
        data = _bytes_of(tensor.cpu().contiguous()).data
        dtype, offset = str(tensor.dtype).removeprefix("torch."), 0
        while True:
            part = data[offset : offset + room]
            message.append((name, dtype, tuple(tensor.shape), offset, part))
            offset, room = offset + len(part), room - len(part)
            if not room:
                yield message
                message, room = [], MESSAGE_BYTES
            if offset == len(data):
                break
    if message:
        yield message


class TensorInbox:
    """Puts tensors together again. Several transfers may be under way, each with its own id."""

    def __init__(self) -> None:
        self._transfers: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)

    def add(self, transfer: int, message: Sequence[TensorPiece]) -> None:
        tensors = self._transfers[transfer]
        for name, dtype, shape, offset, part in message:
            if not offset:
                tensors[name] = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
            _bytes_of(tensors[name])[offset : offset + len(part)] = np.frombuffer(part, np.uint8)

    def take(self, transfer: int) -> dict[str, torch.Tensor]:
        return self._transfers.pop(transfer, {})


def _bytes_of(tensor: torch.Tensor) -> np.ndarray:
    # `as_strided`, since a contiguous tensor's dimensions of size 1 may have any stride.
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()
