"""Reads the `(name, tensor)` pairs that a trainer gives, and copies each tensor as it comes."""

import collections
import itertools
import os
import time
from collections.abc import Callable, Iterable, Mapping

import torch

from ..._reduce.transfer import exclusive

Pairs = Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]]
WeightSource = str | os.PathLike[str] | Pairs
Tensors = dict[str, torch.Tensor]

_USAGE = "give a checkpoint folder, or (name, tensor) pairs such as model.named_parameters()"
_MAX_PAIRS = 1 << 18  # far above real use; it is there so that an endless generator is refused
_RANK_WAIT_SECONDS = 30.0


def copy_pairs(pairs: Pairs, is_wanted: Callable[[str], bool], device_bytes: int = 0) -> Tensors:
    """Copies of the wanted tensors, since a generator may change each after it has yielded it.

    Copies stay on their accelerator until they take `device_bytes`; the others go to the host.
    """
    if not isinstance(pairs, Iterable):
        raise TypeError(f"new weights can't come from a {type(pairs).__name__}; {_USAGE}")
    items = iter(pairs.items() if isinstance(pairs, Mapping) else pairs)
    copies: Tensors = {}
    count = 0
    try:
        for count, pair in enumerate(items, 1):
            if count > _MAX_PAIRS:
                raise ValueError(f"more than {_MAX_PAIRS:,} weights were given")
            name, tensor = _unpack(pair)
            if name in copies:
                raise ValueError(f"the weight {name!r} is given twice")
            if is_wanted(name):
                tensor = _whole(name, tensor.detach())
                device_bytes -= tensor.nbytes
                with exclusive(tensor.device):
                    device = tensor.device if device_bytes >= 0 else "cpu"
                    copies[name] = tensor.to(device, copy=True)
    except (TypeError, ValueError):
        # The generator may have more to do, such as unmerging its trainer's adapter.
        collections.deque(itertools.islice(items, _MAX_PAIRS), maxlen=0)
        raise
    if not count:
        raise ValueError(f"no weights were given; {_USAGE}")
    return copies


def _unpack(pair: object) -> tuple[str, torch.Tensor]:
    match pair:
        case (str() as name, torch.Tensor() as tensor):
            if hasattr(tensor, "ds_id") and not tensor.numel():
                raise ValueError(
                    f"{name!r} is partitioned by DeepSpeed; yield each weight inside "
                    "deepspeed.zero.GatheredParameters"
                )
            return name, tensor
        case (str() as name, other):
            raise TypeError(f"{name!r} must be a torch tensor, not a {type(other).__name__}")
        case _:
            raise TypeError(f"new weights can't be a {type(pair).__name__}; {_USAGE}")


def _whole(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """The tensor with all its values. A DTensor, as FSDP2 has, is gathered from its ranks."""
    if tensor.is_meta or tensor.layout != torch.strided:
        raise ValueError(f"the weight {name!r} must be a dense tensor with values")
    if not hasattr(tensor, "full_tensor"):
        return tensor
    from torch.distributed.tensor import DTensor

    assert isinstance(tensor, DTensor)
    if not all(placement.is_replicate() for placement in tensor.placements):
        ranks = tensor.device_mesh.mesh.flatten().tolist()
        if len(ranks) > 1 and not _all_arrive(ranks):
            raise ValueError(
                f"{name!r} is sharded over {len(ranks)} ranks, and the others did not make "
                f"this call within {_RANK_WAIT_SECONDS:g} s. Call it on every rank, or have "
                "every rank call full_tensor() on each weight and give the results"
            )
    return tensor.full_tensor()


def _all_arrive(ranks: list[int]) -> bool:
    """Wait for these ranks to get here too. A gather that some never join would hang."""
    store = torch.distributed.distributed_c10d._get_default_store()
    key, deadline = f"genlm-gather-{hash(tuple(ranks))}", time.monotonic() + _RANK_WAIT_SECONDS
    arrived = store.add(key, 1)  # over all gathers so far
    needed = -(-arrived // len(ranks)) * len(ranks)
    try:
        while arrived < needed and time.monotonic() < deadline:
            time.sleep(0.001)
            arrived = store.add(key, 0)
    finally:
        if arrived < needed:
            store.add(key, -1)
    return bool(arrived >= needed)
