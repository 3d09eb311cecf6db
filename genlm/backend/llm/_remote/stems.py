"""Sends each stem to an engine once. After that, a job carries the stem's id and its own tip."""

import itertools
from collections.abc import Iterable

import msgspec

from .._seam.jobs import Job
from .._seam.recent import Recent
from .._seam.tokens import STEM_UNIT, TOKEN_BYTES, Tokens

NO_STEM = 0  # the id of the empty stem, which both sides always have


class StemChanges(msgspec.Struct, array_like=True, gc=False):
    """What an engine must be told along with some jobs."""

    new: list[tuple[int, int, bytes]] = []  # an id, the stem that it extends, and the added tokens
    forgotten: list[int] = []  # these jobs may still use them


class StemLedger:
    """The sender's record of the stems that one engine holds.

    Only the sender decides what is forgotten, so an id always means the same on both sides. The
    messages must arrive in order.
    """

    def __init__(self) -> None:
        self._changes = StemChanges()
        self._ids: Recent[int] = Recent(lambda ids: self._changes.forgotten.extend(ids))
        self._next_id = itertools.count(NO_STEM + 1)

    def take_stems(self, jobs: Iterable[Job]) -> StemChanges:
        """Replace the jobs' stems by ids."""
        for job in jobs:
            tokens = job.tokens
            if tokens.stem:
                job.stem_id = self._ids.get(tokens.stem) or self._add(tokens.stem)
                job.tokens = Tokens(b"", tokens.tip, tokens.length)
        changes, self._changes = self._changes, StemChanges()
        return changes

    def _add(self, stem: bytes) -> int:
        cut = len(stem) - STEM_UNIT * TOKEN_BYTES
        stem_id, base_id = next(self._next_id), self._ids.get(stem[:cut]) or NO_STEM
        self._changes.new.append((stem_id, base_id, stem if base_id == NO_STEM else stem[cut:]))
        self._ids.put(stem, stem_id, len(stem))
        return stem_id


class StemStore:
    """The stems that an engine has been sent."""

    def __init__(self) -> None:
        self._stems = {NO_STEM: b""}

    def restore_stems(self, jobs: Iterable[Job], changes: StemChanges) -> None:
        """Undo `StemLedger.take_stems`."""
        stems = self._stems
        for stem_id, base_id, added in changes.new:
            stems[stem_id] = stems[base_id] + added
        for job in jobs:
            if job.stem_id != NO_STEM:
                job.tokens = Tokens(stems[job.stem_id], job.tokens.tip, job.tokens.length)
        for stem_id in changes.forgotten:
            del stems[stem_id]
