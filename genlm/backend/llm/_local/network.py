"""What a framework must do with a model. Everything else is decided without tensors."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .kv.tree import Indices
from .lora import Adapters

UNLIMITED = 1 << 20  # the context length of a model that states none


class UnsupportedModelError(ValueError):
    """The model does something that a fast path can't reproduce."""


# What a model's code raises when it is called in a way that it was not written for.
PROBE_ERRORS = (
    AssertionError,
    AttributeError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
)


class Branch(NamedTuple):
    """Tokens of one context that are next to each other in a packed pass."""

    adapter_id: int
    path: Indices  # the slot of each position of the context, up to the last of these tokens
    positions: Indices  # ascending


@dataclass
class Packed:
    """The tokens of many contexts as one sequence, in which each attends to its own path."""

    branches: list[Branch]
    tokens: Indices
    positions: Indices
    slots: Indices  # where each token's KV goes
    adapter_ids: Indices
    pool_size: int


def visibility(branches: Sequence[Branch]) -> tuple[Indices, Indices, NDArray[np.bool_]]:
    """The slots that the branches read, their positions, and a [tokens, slots] ancestor mask."""
    if len(branches) == 1:
        _, path, positions = branches[0]
        depths = np.arange(len(path))
        return path, depths, depths <= positions[:, None]
    # Only what follows the prefix common to all differs between the branches.
    shortest = min(len(branch.path) for branch in branches)
    lead = branches[0].path[:shortest]
    shared = int((np.stack([b.path[:shortest] for b in branches]) == lead).all(axis=0).sum())
    tails = [branch.path[shared:] for branch in branches]
    slots, columns = np.unique(np.concatenate(tails), return_inverse=True)
    slots = np.concatenate([lead[:shared], slots])
    columns += shared
    depths = np.arange(len(slots))
    depths[columns] = np.concatenate([np.arange(shared, len(b.path)) for b in branches])
    on_path = np.zeros((len(branches), len(slots)), dtype=np.bool_)
    on_path[:, :shared] = True
    on_path[np.repeat(np.arange(len(branches)), [len(tail) for tail in tails]), columns] = True
    positions = np.concatenate([branch.positions for branch in branches])
    mask = np.repeat(on_path, [len(branch.positions) for branch in branches], axis=0)
    return slots, depths, mask & (depths <= positions[:, None])


class Network(ABC):
    """One model. A pass runs its layers at once, and its head lazily for each chunk of `rows`.

    Rows index the pass's tokens, flattened. The logits must be read before the next pass.
    """

    adapters: Adapters
    array_type: type
    max_context_length: int
    num_embeddings: int
    default_kv_bytes = 2 << 30
    default_step_size = 2048
    # How much pool to reserve at once, where memory costs nothing until it is written.
    lazy_bytes = 0
    # Past this length a token's KV depends on how long the whole context is.
    stable_length: int
    # The error, as a share of the logits' spread, that rounding alone may cause.
    tolerance: float
    # Whether the head may be run apart from the layers. The self-check turns it off if not.
    split_head = True

    @abstractmethod
    def reference(self, tokens: Indices) -> torch.Tensor:
        """[tokens, vocabulary] logits from the model's ordinary forward pass."""

    @abstractmethod
    def run_batch(
        self, tokens: Indices, adapter_id: int, rows: list[Indices], start: int | None, state: Any
    ) -> tuple[Iterator[torch.Tensor], Any]:
        """Run [contexts, length] tokens, and return the model's own cache after them.

        `state` is that cache after `start` tokens, and is used up. `start=None` makes no cache.
        """

    @abstractmethod
    def run_packed(self, packed: Packed, rows: list[Indices]) -> Iterator[torch.Tensor]:
        """Run packed tokens against the pool, which grows to `packed.pool_size` slots."""

    @abstractmethod
    def pool_bytes(self) -> int: ...

    @abstractmethod
    def release_pool(self) -> None: ...

    @abstractmethod
    def join(self, arrays: list[Any]) -> Any:
        """A new array with these along its first axis."""

    @abstractmethod
    def separate(self, array: Any) -> list[Any]:
        """The inverse of `join`, into arrays of one entry that share no memory."""

    @abstractmethod
    def find_linear(self, name: str) -> tuple[str, int, int] | None:
        """The own name, inputs and outputs of the linear layer that an adapter calls `name`."""

    @abstractmethod
    def adapt(self, name: str) -> None:
        """From now on, add `adapters.updates` to that layer's output."""

    @abstractmethod
    def upload(self, name: str, weight: torch.Tensor) -> Any:
        """A float32 adapter matrix, where that layer runs."""

    def refresh(self) -> None:  # noqa: B027
        """Catch up with changes that the model's owner has made to its weights."""

    @abstractmethod
    def close(self) -> None:
        """Let go of the weights now, not at the next garbage collection."""
