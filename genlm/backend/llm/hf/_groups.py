"""Splits a packed step into groups of tokens that attend together.

One mask over the whole step would make unrelated contexts pay for each other's keys. One call per
context would read a shared prompt once for each.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from .._local.inputs import two_way
from .._local.network import Branch, shared_length, visibility
from .._reduce.reduce import Indices
from .._reduce.transfer import upload

# Costs, in scores of one query against one key: reading a key, and one more attention call.
_READ_COST = 8
_CALL_COST_CPU = 8_000
_CALL_COST_ACCELERATOR = 200_000
_FOLD_UP_TO = 128  # tokens


class Window(NamedTuple):
    """A layer's limit on how far back it looks. Models pass it on in place of a mask."""

    size: int | None = None
    allows: Callable[..., torch.Tensor] | None = None  # (batch, head, query, key positions)


class Prompts(NamedTuple):
    """`count` equally long contexts that start in this step, and so need no pool or mask."""

    start: int
    stop: int
    count: int  # type: ignore[assignment]


class Masked(NamedTuple):
    start: int
    stop: int
    keys: slice | torch.Tensor  # of the pool
    mask: torch.Tensor | None  # additive: [tokens, keys], or [tokens * fold, keys]
    fold: int  # query heads that are laid out as extra tokens of their key head


def make_groups(
    branches: list[Branch], window: Window, repeats: int, like: torch.Tensor, fused: bool
) -> list[Prompts | Masked]:
    """Group a step's branches, each group for one attention call.

    `repeats` query heads share each key head. Groups of `Prompts` are made only for `fused`
    attention.
    """
    call_cost = _CALL_COST_CPU if like.device.type == "cpu" else _CALL_COST_ACCELERATOR
    groups: list[Prompts | Masked] = []
    start = 0
    for members in _cluster(branches, call_cost):
        stop = start + sum(len(branch.positions) for branch in members)
        length = len(members[0].path)
        whole = all(len(b.positions) == len(b.path) == length for b in members)
        if fused and whole and length <= (window.size or length) and _is_causal(members):
            last = groups[-1] if groups else None
            if isinstance(last, Prompts) and last.stop - last.start == last.count * length:
                groups[-1] = Prompts(last.start, stop, last.count + len(members))
            else:
                groups.append(Prompts(start, stop, len(members)))
        else:
            fold = repeats if stop - start <= _FOLD_UP_TO else 1
            groups.append(Masked(start, stop, *_keys_and_mask(members, window, fold, like), fold))
        start = stop
    return groups


def _is_causal(members: list[Branch]) -> bool:
    return not any(two_way(branch.runs) for branch in members if branch.runs)


def _cluster(branches: list[Branch], call_cost: int) -> Iterator[list[Branch]]:
    """Grow each group until its masked-out scores cost more than starting another would."""
    members: list[Branch] = []
    queries = keys = useful = 0
    for branch in branches:
        count, length = len(branch.positions), len(branch.path)
        shared = 0
        if members:
            # Branches come sorted, so the last one shares the most.
            shared = shared_length(members[-1].path, branch.path)
            waste = (queries + count) * (keys + length - shared) - useful - count * length
            if waste > call_cost + _READ_COST * shared:
                yield members
                members, queries, keys, useful, shared = [], 0, 0, 0, 0
        members.append(branch)
        queries += count
        keys += length - shared
        useful += count * length
    yield members


def _keys_and_mask(
    members: list[Branch], window: Window, fold: int, like: torch.Tensor
) -> tuple[slice | torch.Tensor, torch.Tensor | None]:
    slots, depths, visible = visibility(members)
    positions = np.concatenate([branch.positions for branch in members])[:, None]
    allows = window.allows if positions.max() >= (window.size or 0) else None
    if allows is not None:
        visible &= depths > positions - (window.size or 0)
        read = visible.any(axis=0)
        slots, depths, visible = slots[read], depths[read], visible[:, read]
    keys = as_index(slots, like.device)
    if allows is None and visible.all():
        return keys, None
    hidden = upload(~visible, like.device)
    if allows is not None:  # a chunk may allow less than a window. This stays on the device.
        zero = torch.zeros((), dtype=torch.int64, device=like.device)
        query, key = upload(positions, like.device), upload(depths, like.device)
        # A window limits only how far back a two-way image looks.
        hidden |= ~allows(zero, zero, query, key if _is_causal(members) else key.minimum(query))
    mask = like.new_zeros(len(hidden), fold, hidden.shape[1])
    return keys, mask.masked_fill_(hidden[:, None], -torch.inf).flatten(0, 1)


def as_index(slots: Indices, device: torch.device) -> slice | torch.Tensor:
    """A slice if the slots are consecutive, since that needs no gather."""
    if (np.diff(slots) == 1).all():
        return slice(int(slots[0]), int(slots[-1]) + 1)
    return upload(slots, device)
