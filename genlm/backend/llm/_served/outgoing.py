"""Turns a client's batches into messages, and holds back what would pass the server's limits."""

import itertools
from collections import deque
from collections.abc import Collection, Iterable, Iterator

import msgspec

from .._schedule.engine import AnyBatch, ModelInfo
from .._wire import Encoder
from .protocol import MAX_MESSAGE, MAX_OPEN, MAX_QUERY, Pin, Submit, too_heavy, weight

_MESSAGE_BYTES = 8 << 20  # a message is ended once it may have this many
_QUERY_BYTES = 1 << 10  # more than a query has besides its prefix, its mask and its op's bytes

Held = tuple[AnyBatch, int, int]  # a query's batch, its index there, and its weight


class Outgoing:
    """A client's unanswered queries."""

    def __init__(self, width: int, info: ModelInfo) -> None:
        self.pins: dict[int, Pin] = {}  # those that the server has not been told of
        self._width, self._info = width, info
        self._encoder = Encoder()
        self._held: deque[Held] = deque()
        self._sent: dict[int, int] = {}  # the weights, by id
        self._sent_weight = 0

    def __len__(self) -> int:
        return len(self._held) + len(self._sent)

    @property
    def has_held(self) -> bool:
        return bool(self._held)

    def add(self, batches: Iterable[AnyBatch]) -> dict[int, Exception]:
        """Queue the batches' queries. Returns an error for each that is too large to send."""
        refused: dict[int, Exception] = {}
        for batch in batches:
            for index, query_id in enumerate(batch.ids):
                op, mask, length = (
                    batch.ops[index],
                    batch.masks[index],
                    batch.contexts[index].length,
                )
                size = weight(op, mask, length, self._width, self._info)
                if size > MAX_QUERY:
                    refused[query_id] = too_heavy(size)
                elif (
                    size > _MESSAGE_BYTES
                    and _new_bytes(batch, index, set()) > MAX_MESSAGE - _MESSAGE_BYTES
                ):
                    refused[query_id] = ValueError("this query is too large for a message")
                else:
                    self._held.append((batch, index, size))
        return refused

    def drop(self, ids: Collection[int]) -> list[int]:
        """Forget those of the queries that are held back, and return those that have been sent."""
        ids = set(ids)
        self._held = deque(each for each in self._held if each[0].ids[each[1]] not in ids)
        return [i for i in ids if i in self._sent]

    def finish(self, ids: Iterable[int]) -> None:
        self._sent_weight -= sum(map(self._sent.pop, ids, itertools.repeat(0)))

    def messages(self) -> Iterator[Submit]:
        """The messages for as many held queries as the server has room for."""
        while self._has_room:
            shares: list[tuple[AnyBatch, list[int]]] = []
            seen: set[object] = set()
            size = 0
            while self._has_room and size < _MESSAGE_BYTES:
                batch, index, its_weight = self._held.popleft()
                self._sent[batch.ids[index]] = its_weight
                self._sent_weight += its_weight
                if not shares or shares[-1][0] is not batch:
                    shares.append((batch, []))
                shares[-1][1].append(index)
                size += _new_bytes(batch, index, seen)
            packet = self._encoder.encode(batch.take(indices) for batch, indices in shares)
            pins = self.pins.keys() & {batch.adapter_id for batch, _ in shares}
            yield Submit(packet, {pin: self.pins.pop(pin) for pin in pins})

    @property
    def _has_room(self) -> bool:
        return bool(self._held) and self._sent_weight + self._held[0][2] <= MAX_OPEN


def _new_bytes(batch: AnyBatch, index: int, seen: set[object]) -> int:
    """The most that a query adds to a message. `seen` has the blobs that are in it."""
    op, size = batch.ops[index], _QUERY_BYTES
    blobs = [batch.contexts[index].prefix, batch.masks[index]]
    if (key := (id(batch), op)) not in seen:
        seen.add(key)
        blobs += (getattr(op, name) for name in op.blob_fields)
        bare = msgspec.structs.replace(op, **dict.fromkeys(op.blob_fields, b""))
        size += len(msgspec.msgpack.encode(bare))
    for blob in blobs:
        if blob and blob not in seen:
            seen.add(blob)
            size += len(blob)
    return size
