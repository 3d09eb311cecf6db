"""Calls the user's potentials, and puts their values into the weights."""

import asyncio
import inspect
import itertools
import math
from collections import defaultdict
from collections.abc import Awaitable, Iterable, Mapping

import numpy as np
import torch

from .._calls.blocking import is_blocking
from .._calls.validation import BOOLS, check_number
from .population import Path
from .settings import Potential
from .spare_loop import SpareLoop

_RULED_OUT = "the potential gave -inf"


async def apply_potentials(work: list[tuple[Potential, list[Path]]], loop: SpareLoop) -> None:
    """Call each potential on the distinct ones of its particles. Async ones run side by side."""
    calls = [_Call(each, groups) for each, paths in work if (groups := _distinct(paths))]
    try:
        token = is_blocking.set(False)  # a potential may run an event loop of its own
        try:
            for call in calls:
                call.start()
        finally:
            is_blocking.reset(token)
        if pending := [call for call in calls if call.pending is not None]:
            gathering = _gather(pending)
            if is_blocking.get():
                loop.run(gathering)
            else:
                await gathering
    finally:
        for call in calls:
            if inspect.iscoroutine(call.pending):
                call.pending.close()
    for call in calls:
        for paths, value in zip(call.groups, call.values, strict=True):
            for path in paths:
                path.log_potential = value
                if value == -math.inf:
                    path.kill(_RULED_OUT)


class _Call:
    """One call of a potential. Its values are copied at once, as the next may reuse their array."""

    def __init__(self, potential: Potential, groups: list[list[Path]]) -> None:
        self._potential, self.groups = potential, groups
        self._particles = [paths[0].to_particle() for paths in groups]
        self._given = self._particles.copy()
        self.pending: Awaitable[object] | None = None  # a result that nothing awaits yet
        self.values: list[float] = []

    def start(self) -> None:
        result = self._potential(self._given)
        if inspect.isawaitable(result):
            self.pending = result
        else:
            self._take(result)

    async def finish(self) -> None:
        pending, self.pending = self.pending, None
        assert pending is not None
        self._take(await pending)

    def _take(self, result: object) -> None:
        self.values = _check_values(result, self.groups)
        before, after = list(map(id, self._particles)), list(map(id, self._given))
        if before != after and set(before) == set(after):
            raise ValueError(
                "the potential reordered its list of particles, so its values may belong to "
                "others; sort a copy, and return the values in the order of the list as given"
            )


def _distinct(paths: list[Path]) -> list[list[Path]]:
    """Those that have weight, grouped by their tokens."""
    groups: defaultdict[object, list[Path]] = defaultdict(list)
    for path in paths:
        if path.log_weight > -math.inf:
            groups[path.context].append(path)
    return list(groups.values())


async def _gather(calls: list[_Call]) -> None:
    """Finish calls side by side, and end the others if one raises."""
    if len(calls) == 1:
        await calls[0].finish()
        return
    futures = [asyncio.ensure_future(call.finish()) for call in calls]
    try:
        await asyncio.gather(*futures)
    finally:
        for future in futures:
            future.cancel()


def _check_values(result: object, groups: list[list[Path]]) -> list[float]:
    count = len(groups)
    result = _plain(result)
    if not isinstance(result, Iterable) or isinstance(result, str | bytes | Mapping | set):
        raise TypeError(
            "the potential gets a list of particles, and must return a list with a log value for "
            f"each, not {type(result).__name__}"
        )
    values = list(itertools.islice(result, count + 1))
    if len(values) != count:
        found = f"{'at least ' if len(values) > count else ''}{len(values)}"
        raise ValueError(
            f"the potential returned {found} values for {count} particles; it gets each distinct "
            "particle once, and must return a log value for each"
        )
    return [_check_value(_plain(v), paths[0]) for v, paths in zip(values, groups, strict=True)]


def _check_value(value: object, path: Path) -> float:
    if isinstance(value, BOOLS):
        raise TypeError(
            "the potential must return log values, not booleans; "
            "give 0 to keep a particle, and -math.inf to rule it out"
        )
    number = check_number(value, "each value that the potential returns", lambda _: True, "")
    if not number < math.inf:
        raise ValueError(
            f"the potential returned {number} for the text {path.to_particle().text[-60:]!r}; "
            "it must return finite log values, or -inf to rule a particle out"
        )
    return number


def _plain(value: object) -> object:
    return value.tolist() if isinstance(value, np.ndarray | torch.Tensor) else value
