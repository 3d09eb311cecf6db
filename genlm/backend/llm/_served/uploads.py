"""Sends a server adapters and new weights, as the bytes of safetensors and JSON files."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from safetensors.torch import save

from .._batch import Adapter
from .._calls.adapters import AdapterRegistry, check_name
from .._checkpoints.weights.folder import Folder
from .._checkpoints.weights.pairs import Tensors, WeightSource, copy_pairs
from .._schedule.engine import SavedAdapter
from .engine import RemoteEngine
from .protocol import MAX_NAME, FileKind, Pin

PIECE_BYTES = 8 << 20
_SHARD_BYTES = 64 << 20

Files = Iterable[tuple[FileKind, bytes]]


@dataclass(eq=False)
class _Pinned(Adapter):
    name: str | None = None


class RemoteAdapters(AdapterRegistry):
    """A client's adapters, which the server holds by name. Each call gets a pin of its own."""

    def __init__(self, engine: RemoteEngine) -> None:
        super().__init__(engine)
        self._remote = engine

    def find(self, name: str | None) -> Adapter | None:
        return None if name is None else self._pin(Pin(_sendable(name)))

    def with_inputs(self, found: Adapter | None, ids: list[tuple[int, int]]) -> Adapter:
        """A pin in place of what `find` gave, which also stands for the inputs with these ids."""
        return self._pin(Pin(found.name if isinstance(found, _Pinned) else None, ids))

    def add(self, saved: SavedAdapter, name: str) -> None:
        name = _sendable(name)
        config, tensors = json.dumps(saved.config).encode(), _saved(saved.tensors)
        with uploaded(self._remote, [("adapter_config", config), ("adapter", tensors)]):
            self._remote.request("add_lora", name=name)

    def remove(self, name: str) -> None:
        self._remote.request("remove_lora", name=_sendable(name))

    def _pin(self, meaning: Pin) -> Adapter:
        adapter = _Pinned(next(self._ids), name=meaning.adapter)
        self._remote.pin(adapter.id, meaning)
        self._unload_when_unused(adapter)
        return adapter


def weight_files(source: WeightSource) -> Iterator[tuple[FileKind, bytes]]:
    """A checkpoint has a config, if only an empty one, so the server knows it must be whole."""
    if isinstance(source, str | os.PathLike):
        folder = Folder(source)
        yield "config", json.dumps(folder.config).encode()
        yield from _shards(folder.tensors)
        folder.check_unchanged()
    else:
        yield from _shards(copy_pairs(source, lambda name: True))


@contextlib.contextmanager
def uploaded(engine: RemoteEngine, files: Files) -> Iterator[None]:
    """Send files for the request that the block makes. After any failure the server drops them."""
    with engine.uploading:
        try:
            for number, (kind, content) in enumerate(files):
                for offset in range(0, len(content), PIECE_BYTES):
                    data = content[offset : offset + PIECE_BYTES]
                    engine.request("upload", kind=kind, number=number, offset=offset, data=data)
            yield
        except BaseException:
            engine.request_without_waiting("discard_upload")
            raise


def _sendable(name: object) -> str:
    """A lone surrogate raises a `ValueError` here, and would end the connection later."""
    return check_name(name).encode().decode()[:MAX_NAME]


def _shards(tensors: Tensors) -> Iterator[tuple[FileKind, bytes]]:
    ends = itertools.accumulate(tensor.nbytes for tensor in tensors.values())
    numbers = {name: end // _SHARD_BYTES for name, end in zip(tensors, ends, strict=True)}
    for _, names in itertools.groupby(tensors, numbers.__getitem__):
        yield "shard", _saved({name: tensors[name] for name in names})


def _saved(tensors: Tensors) -> bytes:
    """Each is copied first, since safetensors refuses tensors that share memory."""
    plain = torch.contiguous_format
    return save({k: v.clone(memory_format=plain) for k, v in tensors.items()}, {"format": "pt"})
