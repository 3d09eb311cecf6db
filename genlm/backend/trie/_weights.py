"""Checking the weights that callers pass."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

Row: TypeAlias = NDArray[np.floating] | torch.Tensor
Weights: TypeAlias = Row | Sequence[float]


def as_row(ws: Weights, size: int, of: str = "items") -> Row:
    """Return `ws` as a vector of real numbers, on the device where it already is."""
    row: Row
    if isinstance(ws, torch.Tensor):
        row = ws.detach().to_dense()
        real = not row.is_complex()
    else:
        row = np.asarray(ws)
        real = row.dtype.kind in "biuf"
    if not real:
        raise TypeError(f"Weights must be real numbers, got {row.dtype}")
    if row.shape != (size,):
        raise ValueError(
            f"Expected one weight for each of {size} {of}, got shape {tuple(row.shape)}"
        )
    return row


def to_numpy(row: Row) -> NDArray[np.floating]:
    """Return a row on the host, without losing precision."""
    if isinstance(row, np.ndarray):
        return row
    row = row.cpu()
    # NumPy lacks bfloat16 and its smaller relatives.
    return (row.float() if row.is_floating_point() and row.itemsize < 4 else row).numpy()


def snapshot(row: Row, device: str) -> Row:
    """Return a float64 copy of a row: an array for `"cpu"`, otherwise a tensor on `device`."""
    if device == "cpu":
        return to_numpy(row).astype(np.float64)
    if isinstance(row, np.ndarray):
        row = torch.from_numpy(row.astype(np.float64))
    return row.to(device, torch.float64, copy=True)
