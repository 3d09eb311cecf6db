"""Batching the reductions of concurrent callers."""

import asyncio
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ._parallel import ParallelTokenCharacterTrie
from ._trie import TokenCharacterTrie
from ._weights import Row, Weights, as_row, snapshot

_BatchReduction: TypeAlias = Callable[[list[Row]], NDArray[np.floating]]

_BACKENDS = {"parallel": ParallelTokenCharacterTrie, "sequential": TokenCharacterTrie}


@dataclass(eq=False)
class _Request:
    row: Row
    result: NDArray[np.floating] | None = None


class AsyncTokenCharacterTrie:
    """Awaitable reductions over a trie, batched across concurrent callers.

    Calls made in the same turn of an event loop are reduced together, on the loop's thread. There
    is no background task, so one instance serves any number of loops and threads and needs no
    closing. A caller that is cancelled or passes bad weights affects no other.

    Args:
        trie: The trie to reduce over.

    Attributes:
        trie: The trie to reduce over.
    """

    def __init__(self, trie: TokenCharacterTrie) -> None:
        self.trie = trie
        # By thread id and reduction; only that thread touches the entry.
        self._queues: dict[tuple[int, _BatchReduction], list[_Request]] = {}

    @classmethod
    def from_vocab(
        cls, vocab: Sequence[Iterable[Hashable]], backend: str = "parallel", **kwargs: Any
    ) -> Self:
        """Build a trie and wrap it.

        Args:
            vocab: The vocabulary, as for `TokenCharacterTrie`.
            backend: `"parallel"` for a `ParallelTokenCharacterTrie`, or `"sequential"` for a
                `TokenCharacterTrie`.
            **kwargs: Passed to the trie's constructor.

        Raises:
            ValueError: If the backend is unknown.
        """
        if backend not in _BACKENDS:
            raise ValueError(f"Unknown backend {backend!r}: use one of {list(_BACKENDS)}")
        return cls(_BACKENDS[backend](vocab, **kwargs))

    async def weight_sum(self, ws: Weights) -> NDArray[np.floating]:
        """Total the weights beneath each node, as `TokenCharacterTrie.weight_sum` does."""
        return await self._submit(ws, self.trie.batch_weight_sum)

    async def weight_max(self, ws: Weights) -> NDArray[np.floating]:
        """Find the largest weight beneath each node, as `TokenCharacterTrie.weight_max` does."""
        return await self._submit(ws, self.trie.batch_weight_max)

    async def cleanup(self) -> None:
        """Let the calls queued on this loop finish. The trie remains usable."""
        await asyncio.sleep(0)

    async def _submit(self, ws: Weights, reduce: _BatchReduction) -> NDArray[np.floating]:
        request = _Request(snapshot(as_row(ws, len(self.trie.idx_to_leaf)), self.trie.device))
        key = (threading.get_ident(), reduce)
        queue = self._queues.setdefault(key, [])
        queue.append(request)
        try:
            await asyncio.sleep(0)
            # The first caller to wake reduces for all. Should that fail, the next one tries.
            if request.result is None:
                if self._queues.get(key) is queue:
                    del self._queues[key]
                for member, result in zip(queue, reduce([r.row for r in queue]), strict=True):
                    member.result = result
            assert request.result is not None
            return request.result
        finally:
            queue.remove(request)
            if not queue and self._queues.get(key) is queue:
                del self._queues[key]
