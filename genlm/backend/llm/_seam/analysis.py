"""The logprob, entropy and rank of given tokens, beside the logits."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .transfer import select_rows, upload

_CELLS_AT_ONCE = 1 << 23


def analyse(logprobs: torch.Tensor, rows: NDArray[Any], targets: NDArray[Any]) -> torch.Tensor:
    """[rows, 3]: each target's logprob, its row's entropy, and how many tokens are likelier."""
    size = max(1, _CELLS_AT_ONCE // logprobs.shape[1])  # many targets may ask about one row
    # Made first: small results left between the chunks keep a CPU's allocator from reusing those.
    table = logprobs.new_empty(len(rows), 3)
    for start in range(0, len(rows), size):
        some = select_rows(logprobs, rows[start : start + size].tolist())
        ids = upload(targets[start : start + size, None].astype(np.int64), logprobs.device)
        chosen = some.gather(1, ids)
        scratch = some.exp().mul_(some)
        entropy = -scratch.nansum(1, keepdim=True)  # an impossible token gives 0 * -inf
        rank = torch.gt(some, chosen, out=scratch).sum(1, keepdim=True)
        torch.cat([chosen, entropy, rank], dim=1, out=table[start : start + size])
    return table
