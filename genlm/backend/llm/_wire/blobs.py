"""Sends each *blob* to an engine once: the bytes of a mask, a bias or a grammar."""

import itertools
from collections import Counter, OrderedDict

import msgspec

from .._reduce.ops import Drawing, Generate, ScoreWithMass
from .._schedule.jobs import Read

BlobChanges = dict[int, bytes | None]  # new blobs by id; None tells the engine to drop one

_KEPT, _KEPT_BYTES = 256, 32 << 20  # besides those in use


class BlobLedger:
    """The sender's record of the blobs that one engine holds."""

    def __init__(self) -> None:
        self._ids: OrderedDict[bytes, int] = OrderedDict()  # least recently used first
        self._uses: Counter[int] = Counter()  # by reads in flight
        self._sizes: dict[int, int] = {}  # by id
        self._unused_bytes = 0
        self._next_id = itertools.count()

    def take_blobs(self, read: Read, changes: BlobChanges) -> None:
        """Replace the blobs of a read's op by ids. What to tell the engine goes in `changes`."""
        op = read.op
        assert isinstance(op, Drawing | ScoreWithMass)
        if op.mask is not None:
            read.mask_id = self._acquire(op.mask, changes)
            op = msgspec.structs.replace(op, mask=None)
        if isinstance(op, Drawing) and op.bias is not None:
            read.bias_id = self._acquire(op.bias, changes)
            op = msgspec.structs.replace(op, bias=None)
        if type(op) is Generate and op.grammar:
            read.grammar_id = self._acquire(op.grammar, changes)
            op = msgspec.structs.replace(op, grammar=b"")
        read.op = op

    def release(self, read: Read) -> None:
        for blob_id in read.mask_id, read.bias_id, read.grammar_id:
            if blob_id is not None:
                self._uses[blob_id] -= 1
                if not self._uses[blob_id]:
                    del self._uses[blob_id]
                    self._unused_bytes += self._sizes[blob_id]

    def _acquire(self, blob: bytes, changes: BlobChanges) -> int:
        if blob not in self._ids:
            while len(self._ids) >= _KEPT + len(self._uses) or self._unused_bytes > _KEPT_BYTES:
                unused = next(b for b, i in self._ids.items() if i not in self._uses)
                self._unused_bytes -= self._sizes.pop(self._ids[unused])
                changes[self._ids.pop(unused)] = None
            self._ids[blob] = next(self._next_id)
            changes[self._ids[blob]], self._sizes[self._ids[blob]] = blob, len(blob)
        elif self._ids[blob] not in self._uses:
            self._unused_bytes -= len(blob)
        self._ids.move_to_end(blob)
        self._uses[self._ids[blob]] += 1
        return self._ids[blob]


class BlobStore(dict[int, bytes]):
    """The blobs that a process has been sent, by id."""

    def apply(self, changes: BlobChanges) -> None:
        for blob_id, blob in changes.items():
            if blob is None:
                self.pop(blob_id, None)
            else:
                self[blob_id] = blob

    def find(self, blob_id: int | None) -> bytes | None:
        return None if blob_id is None else self[blob_id]
