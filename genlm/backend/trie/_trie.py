"""The trie's structure and its reductions."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..tokenization import Token
from ._build import build_nodes
from ._draw import draw
from ._reduce import DeviceReducer, HostReducer, Op, Plan, make_plan
from ._weights import Row, Weights, as_row, snapshot, to_numpy

if TYPE_CHECKING:
    from graphviz import Digraph


class TokenCharacterTrie:
    """A prefix tree over a vocabulary, reducing token weights to float64 prefix weights.

    Nodes are integers, numbered children first. Every item ends in a leaf of its own, so tokens
    with equal bytes stay apart. Reductions may run in several threads at once.

    Args:
        decode: The vocabulary: tokens, or any hashable iterables of hashable symbols. Plain
            `bytes` are deprecated.

    Attributes:
        decode: The items supplied.
        device: Where reductions run.
        root: The root node, which has the largest number.
        children: For each node, a dict from symbol (an int for bytes) to child. The edge to an
            item's leaf has the key `(None, position_in_decode)`.
        word2leaf: The leaf of each item, keyed by `(plain_bytes, token_id)` for a token and by
            the item itself otherwise.
        idx_to_leaf: An `[items, 2]` array of `(position_in_decode, leaf)` pairs.

    Raises:
        ValueError: If two items have the same key in `word2leaf`.
    """

    device = "cpu"

    def __init__(self, decode: Sequence[Iterable[Hashable]]) -> None:
        if isinstance(decode, Iterator):
            decode = list(decode)
        if any(map(Token.is_plain_bytes, decode)):
            warnings.warn(
                "Passing plain bytes to a trie is deprecated; pass the Tokens from decode_vocab.",
                DeprecationWarning,
                stacklevel=2 if type(self) is TokenCharacterTrie else 3,
            )
        self.decode = decode
        self.children, leaves = build_nodes(decode)
        self.root = len(self.children) - 1
        self.idx_to_leaf = np.column_stack([np.arange(len(leaves)), np.array(leaves, np.intp)])
        self.word2leaf: dict[Any, int] = {}
        for item, leaf in zip(decode, leaves, strict=True):
            word = (item.byte_string, item.token_id) if isinstance(item, Token) else item
            if self.word2leaf.setdefault(word, leaf) != leaf:
                raise ValueError(f"Duplicate word in vocabulary: {item!r}")
        self._reducer = self._make_reducer(make_plan(self.children, leaves))

    @cached_property
    def leaf2word(self) -> dict[int, Hashable]:
        """The inverse of `word2leaf`."""
        return {leaf: word for word, leaf in self.word2leaf.items()}

    @cached_property
    def node2prefix(self) -> dict[int, list[Hashable]]:
        """The symbols on the path to each node. A leaf has the same prefix as its parent."""
        prefixes: dict[int, list[Hashable]] = {self.root: []}
        for node in range(self.root, -1, -1):
            prefix = prefixes[node]
            for symbol, child in self.children[node].items():
                prefixes[child] = [*prefix, symbol] if self.children[child] else [*prefix]
        return prefixes

    @cached_property
    def jump(self) -> list[NDArray[np.intp]]:
        """The children of each node, in ascending order."""
        return [np.fromiter(edges.values(), np.intp) for edges in self.children]

    @cached_property
    def ordering(self) -> NDArray[np.intp]:
        """The nodes that are not leaves, each after all of its descendants."""
        return np.delete(np.arange(len(self.children)), self.idx_to_leaf[:, 1])

    def weight_sum(self, ws: Weights) -> NDArray[np.floating]:
        """Total the weights of the items beneath each node.

        Args:
            ws: One weight per item: a list, a NumPy array, or a tensor on any device.

        Returns:
            An array indexed by node.

        Raises:
            ValueError: If there is not exactly one weight per item.
            TypeError: If the weights are not real numbers.
        """
        return self._reduce([ws], "sum")[0]

    def weight_max(self, ws: Weights) -> NDArray[np.floating]:
        """Find the largest weight among the items beneath each node.

        Args:
            ws: One weight per item, as for `weight_sum`. Weights may be negative or `-inf`.

        Returns:
            An array indexed by node.
        """
        return self._reduce([ws], "amax")[0]

    def batch_weight_sum(self, ws: Iterable[Weights]) -> NDArray[np.floating]:
        """Apply `weight_sum` to each row of a matrix or list, giving `[batch, nodes]`."""
        return self._reduce(ws, "sum")

    def batch_weight_max(self, ws: Iterable[Weights]) -> NDArray[np.floating]:
        """Apply `weight_max` to each row of a matrix or list, giving `[batch, nodes]`."""
        return self._reduce(ws, "amax")

    def visualize(self, ws: Weights | None = None) -> Digraph:
        """Draw the trie with Graphviz.

        Args:
            ws: One weight per node, such as the result of `weight_sum`, to label nodes with.

        Returns:
            A `graphviz.Digraph`.

        Raises:
            ImportError: If the `graphviz` package is not installed.
            ValueError: If there is not exactly one weight per node.
        """
        weights = None if ws is None else to_numpy(as_row(ws, len(self.children), "nodes"))
        return draw(self.children, self.leaf2word, weights)

    def _make_reducer(self, plan: Plan) -> HostReducer | DeviceReducer:
        return HostReducer(plan, np.float64)

    def _reduce(self, batch: Iterable[Weights], op: Op) -> NDArray[np.floating]:
        rows: Iterable[Row] = (as_row(ws, len(self.idx_to_leaf)) for ws in batch)
        if not isinstance(
            batch, list | tuple | np.ndarray | torch.Tensor
        ):  # a generator may refill one buffer
            rows = (snapshot(row, self.device) for row in rows)
        return self._reducer(list(rows), op)
