"""The images and soft prompts that a runner holds, and where they stand in a context."""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from .._inputs import FIRST_INPUT_ID, Input
from .._reduce.reduce import Indices
from .._tokens import Tokens, unpack


class InputKind(NamedTuple):
    """What an input asks of a model besides reading its embeddings. By default, nothing."""

    axes: int = 0  # of its M-RoPE positions
    is_two_way: bool = False

    @staticmethod
    def of(each: Input) -> "InputKind":
        return InputKind(0 if each.positions is None else len(each.positions), each.is_two_way)


class Run(NamedTuple):
    """An image with its own positions or attention, at positions `start` to `end - 1`."""

    start: int
    end: int
    image: Input


Runs = Sequence[Run]  # of one context, in order


class HeldInputs:
    """Inputs by their ids.

    Attributes:
        kinds: How many there are of each kind. It is empty if none is held.
    """

    def __init__(self, inputs: Iterable[Input] = ()) -> None:
        self._by_first: dict[int, Input] = {}
        self.kinds: Counter[InputKind] = Counter()
        self.add(inputs)

    def add(self, inputs: Iterable[Input]) -> None:
        for each in inputs:
            self._by_first[each.ids.start] = each
            self.kinds[InputKind.of(each)] += 1
        vars(self).pop("_firsts", None)

    def remove(self, ids: range) -> None:
        if (removed := self._by_first.pop(ids.start, None)) is not None:
            self.kinds -= Counter([InputKind.of(removed)])
            vars(self).pop("_firsts", None)

    def embeddings(self, ids: Indices) -> torch.Tensor:
        """[ids, embedding size]"""
        firsts = self._first_of(ids)
        cuts = np.flatnonzero(np.diff(firsts)) + 1
        owners = map(self._by_first.__getitem__, firsts[[0, *cuts]].tolist())
        pairs = zip(owners, np.split(ids, cuts), strict=True)
        return torch.cat([each.embeddings[part - each.ids.start] for each, part in pairs])

    def kinds_in(self, context: Tokens) -> set[InputKind]:
        ids = unpack(context.packed())
        firsts = set(self._first_of(ids[ids >= FIRST_INPUT_ID]).tolist())
        return {InputKind.of(self._by_first[first]) for first in firsts}

    def runs(self, context: Tokens) -> Runs:
        """The context's images, but for those that differ from text only by their embeddings."""
        if not any(map(any, self.kinds)):
            return ()
        ids = unpack(context.packed())
        places = np.flatnonzero(ids >= FIRST_INPUT_ID)
        starts = places[self._first_of(ids[places]) == ids[places]].tolist()
        found = ((start, self._by_first[int(ids[start])]) for start in starts)
        return [Run(at, at + len(each.ids), each) for at, each in found if any(InputKind.of(each))]

    @functools.cached_property
    def _firsts(self) -> Indices:
        return np.array(sorted(self._by_first), dtype=np.int64)

    def _first_of(self, ids: np.ndarray) -> Indices:
        return self._firsts[np.searchsorted(self._firsts, ids, side="right") - 1]


def two_way(runs: Runs) -> list[Run]:
    return [run for run in runs if run.image.is_two_way]


def nearest_ends(runs: Runs, end: int) -> tuple[int, int]:
    """The last place up to `end`, and the first from it, where a piece may end.

    None ends inside a two-way image. One may start there, since the KV before it has seen it all.
    """
    inside = ((run.start, run.end) for run in two_way(runs) if run.start < end < run.end)
    return next(inside, (end, end))


def reach(runs: Runs, positions: Indices) -> Indices:
    """The last position that each of these attends to."""
    for start, end, _ in two_way(runs):
        positions = np.where((start <= positions) & (positions < end), end - 1, positions)
    return positions


def rope_positions(runs: Runs, positions: Indices, axes: int) -> Indices:
    """M-RoPE's [axes, positions] for these positions of a context."""
    result, shift = np.tile(positions, (axes, 1)), 0
    for start, end, image in runs:
        if (own := image.positions) is not None:
            inside = (start <= positions) & (positions < end)
            result[:, inside] = start + shift + own[:, positions[inside] - start]
            shift += int(own.max()) + 1 - (end - start)
            result[:, positions >= end] = positions[positions >= end] + shift
    return result
