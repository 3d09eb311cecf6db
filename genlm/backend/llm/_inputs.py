"""Images and soft prompts, as the engines get them: embeddings that stand under token ids.

Those ids lie above every vocabulary, and never get another meaning. So caches, keys and trees
handle them like any other token, and two different inputs never share a row or KV.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

FIRST_INPUT_ID = 1 << 24
END_OF_IDS = 1 << 31


def up_to_last_input(packed: bytes) -> bytes:
    """Packed ids without the text at their end. Only an input's id has a highest byte above 0."""
    return packed[: 4 * len(packed[3::4].rstrip(b"\0"))]


def as_ranges(numbers: Sequence[int]) -> list[range]:
    """Split ascending numbers into their unbroken runs."""
    pieces = np.split(np.array(numbers), np.flatnonzero(np.diff(numbers) != 1) + 1)
    return [range(piece[0], piece[-1] + 1) for piece in pieces if len(piece)]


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


@dataclass(eq=False)
class Entry:
    """What the store knows of one image or soft prompt. No engine sees this."""

    digest: bytes
    is_image: bool
    runs: list[range] = field(default_factory=list)  # the ids of its `Input`s, with no gap between
    why_outdated: str | None = None  # set once the encoder that made it has changed

    def may_start_at(self, token: int) -> bool:
        return not self.is_image or any(token == run[0] for run in self.runs)

    def may_end_at(self, token: int) -> bool:
        return not self.is_image or any(token == run[-1] for run in self.runs)


@dataclass(eq=False)
class Hold:
    """An entry's inputs stay loaded while anything refers to this object."""

    entry: Entry
