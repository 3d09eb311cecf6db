"""Sends each prefix to an engine once. After that, a job carries the prefix's id and its own suffix."""

import itertools
from collections.abc import Iterable

import msgspec

from .._recent import Recent
from .._schedule.jobs import Job
from .._tokens import PREFIX_UNIT, TOKEN_BYTES, Tokens

NO_PREFIX = 0  # the id of the empty prefix, which both sides always have


class PrefixChanges(msgspec.Struct, array_like=True, gc=False):
    """What an engine must be told along with some jobs."""

    new: list[
        tuple[int, int, bytes]
    ] = []  # an id, the prefix that it extends, and the added tokens
    forgotten: list[int] = []  # these jobs may still use them


class PrefixLedger:
    """The sender's record of the prefixes that one engine holds.

    Only the sender decides what is forgotten, so an id always means the same on both sides. The
    messages must arrive in order.
    """

    def __init__(self) -> None:
        self._changes = PrefixChanges()
        self._ids: Recent[int] = Recent(lambda ids: self._changes.forgotten.extend(ids))
        self._next_id = itertools.count(NO_PREFIX + 1)

    def take_prefixes(self, jobs: Iterable[Job]) -> PrefixChanges:
        """Replace the jobs' prefixes by ids."""
        for job in jobs:
            tokens = job.tokens
            if tokens.prefix:
                job.prefix_id = self._ids.get(tokens.prefix) or self._add(tokens.prefix)
                job.tokens = Tokens(b"", tokens.suffix, tokens.length)
        changes, self._changes = self._changes, PrefixChanges()
        return changes

    def _add(self, prefix: bytes) -> int:
        cut = len(prefix) - PREFIX_UNIT * TOKEN_BYTES
        prefix_id, base_id = next(self._next_id), self._ids.get(prefix[:cut]) or NO_PREFIX
        self._changes.new.append(
            (prefix_id, base_id, prefix if base_id == NO_PREFIX else prefix[cut:])
        )
        self._ids.put(prefix, prefix_id, len(prefix))
        return prefix_id


class PrefixStore:
    """The prefixes that an engine has been sent."""

    def __init__(self) -> None:
        self._prefixes = {NO_PREFIX: b""}

    def restore_prefixes(self, jobs: Iterable[Job], changes: PrefixChanges) -> None:
        """Undo `PrefixLedger.take_prefixes`."""
        prefixes = self._prefixes
        for prefix_id, base_id, added in changes.new:
            prefixes[prefix_id] = prefixes[base_id] + added
        for job in jobs:
            if job.prefix_id != NO_PREFIX:
                job.tokens = Tokens(prefixes[job.prefix_id], job.tokens.suffix, job.tokens.length)
        for prefix_id in changes.forgotten:
            del prefixes[prefix_id]
