"""The trie that can reduce on a GPU."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np
import torch

from ._reduce import DeviceReducer, HostReducer, Plan
from ._trie import TokenCharacterTrie


class ParallelTokenCharacterTrie(TokenCharacterTrie):
    """A `TokenCharacterTrie` that reduces on a chosen device and returns float32 arrays.

    Sums are accumulated in float64 and rounded once. float32 can't hold weights below about 1e-45,
    so use `TokenCharacterTrie` for those.

    Args:
        decode: The vocabulary, as for `TokenCharacterTrie`.
        device: `"cpu"` or `"cuda"`. The default is `"cuda"` where it is available.

    Raises:
        ValueError: If the device is unknown or unavailable.
    """

    def __init__(self, decode: Sequence[Iterable[Hashable]], device: str | None = None) -> None:
        if device is None:
            device = "cuda" if torch.cuda.is_available() else "cpu"
        self.device = str(device)
        if self.device not in ("cpu", "cuda"):
            raise ValueError(f"Invalid device {device!r}: use 'cpu', 'cuda' or None")
        if self.device == "cuda" and not torch.cuda.is_available():
            raise ValueError("CUDA is not available: use device='cpu' or None")
        super().__init__(decode)

    def _make_reducer(self, plan: Plan) -> HostReducer | DeviceReducer:
        if self.device == "cpu":
            return HostReducer(plan, np.float32)
        return DeviceReducer(plan, self.device)
