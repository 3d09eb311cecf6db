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
    calls = [(potential, groups) for potential, paths in work if (groups := _distinct(paths))]
    results: list[object] = []
    token = is_blocking.set(False)  # a potential may run an event loop of its own
    try:
        for potential, groups in calls:
            results.append(potential([paths[0].to_particle() for paths in groups]))
    except BaseException:
        for coroutine in filter(inspect.iscoroutine, results):
            coroutine.close()
        raise
    finally:
        is_blocking.reset(token)
    if pending := {i: each for i, each in enumerate(results) if inspect.isawaitable(each)}:
        gathering = _gather(list(pending.values()))
        awaited = loop.run(gathering) if is_blocking.get() else await gathering
        for index, result in zip(pending, awaited, strict=True):
            results[index] = result
    for (_, groups), result in zip(calls, results, strict=True):
        for paths, value in zip(groups, _check_values(result, groups), strict=True):
            for path in paths:
                path.log_potential = value
                if value == -math.inf:
                    path.kill(_RULED_OUT)


def _distinct(paths: list[Path]) -> list[list[Path]]:
    """Those that have weight, grouped by their tokens."""
    groups: defaultdict[object, list[Path]] = defaultdict(list)
    for path in paths:
        if path.log_weight > -math.inf:
            groups[path.context].append(path)
    return list(groups.values())


async def _gather(awaitables: list[Awaitable[object]]) -> list[object]:
    """`asyncio.gather`, which also ends the others if one raises."""
    if len(awaitables) == 1:
        return [await awaitables[0]]
    futures = [asyncio.ensure_future(each) for each in awaitables]
    try:
        return await asyncio.gather(*futures)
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
