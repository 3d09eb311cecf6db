"""Turning a vocabulary into numbered nodes."""

from collections.abc import Hashable, Iterable
from typing import TypeAlias

Edges: TypeAlias = dict[Hashable, int]


def build_nodes(items: Iterable[Iterable[Hashable]]) -> tuple[list[Edges], list[int]]:
    """Return each node's edges and each item's leaf, with nodes numbered in post-order."""
    nodes, leaves = _insert(items)

    # Pre-order from the last child, reversed. A loop, since an item may be very long.
    order, stack = [], [0]
    while stack:
        node = stack.pop()
        order.append(node)
        stack.extend(nodes[node].values())
    order.reverse()

    number = [0] * len(nodes)
    for new, old in enumerate(order):
        number[old] = new
    for edges in nodes:
        for symbol, child in edges.items():
            edges[symbol] = number[child]
    return [nodes[old] for old in order], [number[leaf] for leaf in leaves]


def _insert(items: Iterable[Iterable[Hashable]]) -> tuple[list[Edges], list[int]]:
    nodes: list[Edges] = [{}]
    leaves: list[int] = []
    for position, item in enumerate(items):
        edges = nodes[0]
        for symbol in (*item, (None, position)):
            node = edges.setdefault(symbol, len(nodes))
            if node == len(nodes):
                nodes.append({})
            edges = nodes[node]
        leaves.append(node)
    if any(nodes[leaf] for leaf in leaves):
        raise ValueError("Symbols of the form (None, position) are reserved for edges to leaves")
    return nodes, leaves
