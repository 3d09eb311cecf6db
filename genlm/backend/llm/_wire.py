"""The codec for batches and answers, between a caller and vLLM's engine core or a server.

Large values are *blobs*: a context's prefix, a mask, a bias or a grammar. Each is sent once, and
after that only its id.
"""

import builtins
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import msgspec
import numpy as np

from . import errors
from ._batch import Adapter, Batch
from ._recent import Recent
from ._reduce.ops import CallersOp, Op
from ._tokens import PREFIX_UNIT, TOKEN_BYTES, Tokens

T = TypeVar("T")

NO_BLOB = 0  # the id of the empty blob, which both sides always have
_PERIOD_BYTES = 16 << 20  # a receiver holds up to twice this, besides prefixes
_ENTRY_BYTES = 256  # what a blob counts for, besides its content

# The errors that arrive as their own class; others become `BackendError`. Subclasses come first.
_ERRORS: dict[str, type[Exception]] = {
    **{name: getattr(builtins, name) for name in ("ValueError", "TypeError")},
    **{name: getattr(builtins, name) for name in ("PermissionError", "OSError")},
    **{name: getattr(errors, name) for name in ("NonFiniteError", "EngineDeadError")},
    "BackendError": errors.BackendError,
}


class WireBatch(msgspec.Struct, array_like=True, gc=False):
    """A `Batch` with ids in place of its blobs."""

    ids: list[int]
    prefix_ids: list[int]
    suffixes: list[bytes]
    ops: list[tuple[CallersOp, dict[str, int]]]  # each distinct op, with its blob ids by field
    op_indices: list[int]
    mask_ids: list[int]
    seeds: list[int]
    adapter_id: int = 0
    isolated: bool = False
    caller: int = 0


class Packet(msgspec.Struct, array_like=True, gc=False):
    """Some batches, and the changes to the blobs that their receiver holds."""

    batches: list[WireBatch] = []
    new: list[tuple[int, int, bytes]] = []  # an id, the blob that it extends, and the added bytes
    forgotten: list[int] = []  # ids of blobs to drop, once these batches have been decoded


class Encoder:
    """Makes the packets for one receiver, which must get them in order.

    Only the sender decides what is forgotten, so an id always means the same on both sides.
    """

    def __init__(self) -> None:
        self._packet = Packet()
        # The ids of the blobs that the receiver holds. Masks may be new in every step.
        self._prefixes: Recent[int] = Recent(self._forget)
        self._others: Recent[int] = Recent(self._forget, _PERIOD_BYTES)
        self._next_id = itertools.count(NO_BLOB + 1)

    def encode(self, batches: Iterable[Batch[Op[object]]]) -> Packet:
        for batch in batches:
            prefixes = [context.prefix for context in batch.contexts]
            ops = dict(zip(dict.fromkeys(batch.ops), itertools.count()))
            wire = WireBatch(
                batch.ids,
                self._ids_of(prefixes, PREFIX_UNIT * TOKEN_BYTES),
                [context.suffix for context in batch.contexts],
                list(map(self._without_blobs, ops)),  # type: ignore[arg-type]
                list(map(ops.__getitem__, batch.ops)),
                self._ids_of(batch.masks),
                batch.seeds,
                batch.adapter_id,
                batch.isolated,
                batch.caller,
            )
            self._packet.batches.append(wire)
        packet, self._packet = self._packet, Packet()
        return packet

    def _forget(self, ids: Iterable[int]) -> None:
        self._packet.forgotten += ids

    def _without_blobs(self, op: Op[object]) -> tuple[Op[object], dict[str, int]]:
        names = [name for name in op.blob_fields if getattr(op, name)]
        if not names:
            return op, {}
        ids = self._ids_of([getattr(op, name) for name in names])
        bare = msgspec.structs.replace(op, **dict.fromkeys(names, b""))
        return bare, dict(zip(names, ids, strict=True))

    def _ids_of(self, blobs: Sequence[bytes | None], growth: int = 0) -> list[int]:
        """Return each blob's id, and add to the packet the blobs that the receiver lacks.

        `growth` is given for prefixes. If the receiver holds all but the last `growth` bytes of a
        new prefix, only those are sent.
        """
        distinct = list(filter(None, dict.fromkeys(blobs)))
        if not distinct:
            return [NO_BLOB] * len(blobs)
        held = self._prefixes if growth else self._others
        ids: dict[bytes | None, int] = held.get_all(distinct)
        if new := [blob for blob in distinct if blob not in ids]:
            shorter = [blob[:-growth] for blob in new]
            bases = held.get_all(shorter) if growth else {}
            for blob, base in zip(new, map(bases.get, shorter), strict=True):
                ids[blob] = blob_id = next(self._next_id)
                self._packet.new.append(
                    (blob_id, base or NO_BLOB, blob[-growth:] if base else blob)
                )
            held.put_all([(blob, ids[blob], len(blob)) for blob in new])
        return list(map(ids.get, blobs, itertools.repeat(NO_BLOB)))


class Decoder:
    """Decodes one `Encoder`'s packets. For each, call `keep`, then `decode`, then `forget`.

    What is malformed raises `ValueError`. Ids and settings are not checked against any model.
    """

    def __init__(self, max_bytes: float = math.inf) -> None:
        self.blobs = {NO_BLOB: b""}
        self._room = max_bytes

    def keep(self, packet: Packet) -> None:
        """Store the packet's new blobs."""
        blobs = self.blobs
        for blob_id, base_id, added in packet.new:
            if blob_id in blobs or base_id not in blobs:
                raise ValueError("a blob is malformed")
            self._room -= len(blobs[base_id]) + len(added) + _ENTRY_BYTES
            if self._room < 0:
                raise ValueError("it keeps too much in blobs")
            blobs[blob_id] = blobs[base_id] + added

    def decode(self, wire: WireBatch) -> Batch[Op[object]]:
        numbers = wire.ids, wire.prefix_ids, wire.op_indices, wire.mask_ids, wire.seeds
        if set(map(len, numbers)) != {len(wire.suffixes)}:
            raise ValueError("the batch's fields differ in length")
        find = self.blobs.__getitem__
        try:
            prefixes = list(map(find, wire.prefix_ids))
            masks = [mask or None for mask in map(find, wire.mask_ids)]
            distinct = list(itertools.starmap(self._with_blobs, wire.ops))
            ops = list(map(distinct.__getitem__, wire.op_indices))
        except LookupError:
            raise ValueError("a prefix, op, mask, bias or grammar was never sent") from None
        sizes = map(operator.add, map(len, prefixes), map(len, wire.suffixes))
        lengths = [size // TOKEN_BYTES for size in sizes]
        contexts = list(map(Tokens, prefixes, wire.suffixes, lengths))
        adapter = Adapter(wire.adapter_id) if wire.adapter_id else None
        return Batch(
            contexts, ops, masks, wire.seeds, adapter, wire.isolated, wire.ids, wire.caller
        )

    def forget(self, packet: Packet) -> None:
        for blob_id in filter(None, packet.forgotten):
            if (blob := self.blobs.pop(blob_id, None)) is not None:
                self._room += len(blob) + _ENTRY_BYTES

    def _with_blobs(self, op: Op[object], ids: dict[str, int]) -> Op[object]:
        if not ids:
            return op
        if not ids.keys() <= set(op.blob_fields):
            raise ValueError("an op has no such blob")
        return msgspec.structs.replace(op, **{name: self.blobs[i] for name, i in ids.items()})


def _plain(value: object) -> object:
    """Convert an answer or an error to a type that msgpack can encode."""
    if isinstance(value, np.ndarray):
        return np.ascontiguousarray(value).data
    if not isinstance(value, Exception):
        raise NotImplementedError(f"a {type(value).__name__} cannot be sent")
    name = next((name for name, kind in _ERRORS.items() if isinstance(value, kind)), None)
    message = str(value) if name else f"the server's model raised {type(value).__name__}: {value}"
    return name, message.encode(errors="replace").decode()


def _error(_: type, plain: tuple[str, str]) -> Exception:
    name, message = plain
    return _ERRORS.get(name, errors.BackendError)(message)


def encode(message: object) -> bytes:
    """A message, which may hold a `Packet` or `Answers`, as msgpack."""
    return msgspec.msgpack.encode(message, enc_hook=_plain)


def decoder(kind: type[T]) -> Callable[[bytes], T]:
    """The function that undoes `encode` for messages of this type."""
    return msgspec.msgpack.Decoder(kind, dec_hook=_error).decode
