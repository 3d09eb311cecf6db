"""Drawing a trie with Graphviz."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ._build import Edges

if TYPE_CHECKING:
    from graphviz import Digraph


def draw(
    children: Sequence[Edges],
    leaf2word: Mapping[int, Hashable],
    weights: NDArray[np.floating] | None,
) -> Digraph:
    """Return a `graphviz.Digraph` with a box for each item and an ellipse for each prefix."""
    try:
        import graphviz
    except ImportError as error:
        raise ImportError("Drawing a trie needs graphviz: pip install graphviz") from error

    graph = graphviz.Digraph(graph_attr={"rankdir": "LR"})
    for node, edges in enumerate(children):
        is_leaf = node in leaf2word
        label = repr(leaf2word[node]) if is_leaf else str(node)
        if weights is not None:
            label += f": {weights[node]:.4g}"
        graph.node(str(node), graphviz.escape(label), shape="box" if is_leaf else "ellipse")
        for symbol, child in edges.items():
            label = "" if child in leaf2word else _symbol_label(symbol)
            graph.edge(str(node), str(child), graphviz.escape(label))
    return graph


def _symbol_label(symbol: Hashable) -> str:
    if isinstance(symbol, int) and 0 <= symbol < 256:
        return repr(bytes([symbol]))
    return repr(symbol)
