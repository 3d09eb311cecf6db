"""Snapshots of a model's own cache object, one per context, under a byte budget."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from ..._schedule.snapshots import Key, PrefixMap
from ..._tokens import Tokens
from ..network import ArrayLike, Network, UnsupportedModelError


class State(NamedTuple):
    """A cache of one context. It is never written to."""

    skeleton: object  # the cache object, with `_HOLE` for each of the arrays
    arrays: list[ArrayLike]
    layout: Hashable  # states can be batched if this is equal
    nbytes: int


_HOLE = object()


def _rebuild(value: Any, leaf: Callable[[object], object]) -> object:
    """A copy of a cache object, with `leaf` applied to whatever is not a container."""
    if type(value) in (list, tuple):
        return type(value)(_rebuild(item, leaf) for item in value)
    if type(value) is dict:
        return {key: _rebuild(item, leaf) for key, item in value.items()}
    if any("Cache" in base.__name__ for base in type(value).__mro__):
        duplicate = copy.copy(value)
        vars(duplicate).update(_rebuild(vars(value), leaf))
        return duplicate
    return leaf(value)


def split_cache(network: Network, cache: object) -> list[State]:
    columns: list[list[ArrayLike]] = []
    layout: list[Hashable] = []

    def take(value: object) -> object:
        if isinstance(value, int):
            layout.append(value)
        if not isinstance(value, network.array_type) or len(value.shape) < 2:
            return value
        layout.append(tuple(value.shape[1:]))
        columns.append(network.separate(value))
        return _HOLE

    skeleton = _rebuild(cache, take)
    if not columns:
        raise UnsupportedModelError("it returns no cache")
    nbytes = sum(column[0].nbytes for column in columns)
    return [State(skeleton, list(row), tuple(layout), nbytes) for row in zip(*columns, strict=True)]


def join_states(network: Network, states: list[State]) -> object:
    joined = (
        network.join(list(column)) for column in zip(*(s.arrays for s in states), strict=True)
    )
    return _rebuild(states[0].skeleton, lambda value: next(joined) if value is _HOLE else value)


class StateStore:
    """Snapshots under a byte budget. The least recently used are evicted first.

    Those that `cache_kv` asked for, the *favoured* ones, are evicted last while they take at most
    half of the budget.
    """

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.evicted = 0  # the tokens of the contexts whose states had no room
        self.clear()

    def clear(self) -> None:
        self.nbytes = 0
        self._states: PrefixMap[State] = PrefixMap()
        self._by_use: OrderedDict[Key, None] = OrderedDict()
        self._favoured: dict[Key, int] = {}  # to bytes, oldest first

    def longest(self, adapter_id: int, tokens: Tokens) -> tuple[int, State | None]:
        """The length of the longest stored prefix of `tokens`, and the state after it."""
        for length, state in self._states.prefixes(adapter_id, tokens):
            self._by_use.move_to_end((adapter_id, tokens.truncated(length)))
            return length, state
        return 0, None

    def put(self, key: Key, state: State, favoured: bool) -> None:
        if state.nbytes > self.budget:
            self.evicted += key[1].length
            return
        if key in self._by_use:
            favoured |= key in self._favoured
            self._remove(key)
        while self.nbytes + state.nbytes > self.budget:
            ordinary = (other for other in self._by_use if other not in self._favoured)
            victim = next(ordinary, next(iter(self._by_use)))
            self.evicted += victim[1].length
            self._remove(victim)
        self._states.add(key, state)
        self._by_use[key] = None
        self.nbytes += state.nbytes
        if favoured:
            self._favoured[key] = state.nbytes
            while sum(self._favoured.values()) > self.budget // 2:
                del self._favoured[next(iter(self._favoured))]

    def discard(self, adapter_id: int, tokens: Tokens) -> None:
        """Forget the states after the prefixes of `tokens`."""
        for length, _ in list(self._states.prefixes(adapter_id, tokens)):
            self._remove((adapter_id, tokens.truncated(length)))

    def drop(self, adapter_id: int) -> None:
        for key in [key for key in self._by_use if key[0] == adapter_id]:
            self._remove(key)

    def _remove(self, key: Key) -> None:
        self.nbytes -= self._states.remove(key).nbytes
        self._favoured.pop(key, None)
        del self._by_use[key]
