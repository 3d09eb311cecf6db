"""Images and soft prompts, as the engines get them: embeddings that stand under token ids.

Those ids lie above every vocabulary, and never get another meaning. So caches, keys and trees
handle them like any other token, and two different inputs never share a row or KV.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

FIRST_INPUT_ID = 1 << 24


@dataclass(frozen=True, eq=False)
class Input:
    """A soft prompt, or one unbroken run of an image's positions. Nobody writes to its arrays."""

    ids: range
    # `[len(ids), embedding size]` on the CPU, as transformers' `inputs_embeds` has them.
    embeddings: torch.Tensor
    # For M-RoPE: `[axes, len(ids)]`, counted from the position that a token in its place would
    # have. The next token's position is one past the highest. None if it counts as text does.
    positions: NDArray[np.int32] | None = None
    is_two_way: bool = False  # each of its positions attends to all of them
