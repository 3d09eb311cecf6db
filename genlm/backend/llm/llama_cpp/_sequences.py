"""A record of which tokens and cells each of llama.cpp's sequences holds."""

import bisect
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._reduce.reduce import Indices
from .._schedule.snapshots import Key, PrefixMap
from .._tokens import TOKEN_BYTES, Tokens, common_length
from ._context import Context


@dataclass(eq=False)
class Sequence:
    id: int
    tokens: bytes
    cells: Indices  # our own numbers for them, which tell what sequences share
    used: int = 0  # the last step that extended or copied it
    favoured: bool = False  # by `cache_kv`
    is_snapshot: bool = False  # a recurrent state that later contexts are likely to start from

    @property
    def length(self) -> int:
        return len(self.tokens) // TOKEN_BYTES


class SequenceMatch(NamedTuple):
    """A context can start from the first `length` tokens of `source`."""

    source: Sequence | None
    length: int


def _key(tokens: bytes) -> Key:
    return None, Tokens.of(tokens)


class Sequences:
    """Our record of llama.cpp's sequences.

    Each method changes llama.cpp's cache too, except `append`, whose tokens the caller has already
    decoded.
    """

    def __init__(self, context: Context) -> None:
        self.evicted = 0  # tokens
        self._context = context
        self._sorted: list[Sequence] | None = None  # by tokens, until they change
        self._reset()

    def find(self, tokens: bytes) -> SequenceMatch:
        """Find the sequence that has the KV of the longest prefix of `tokens`."""
        if whole := self._by_tokens.values.get(_key(tokens)):
            return SequenceMatch(whole, whole.length)
        if not self._context.can_rewind:
            found = self._by_tokens.prefixes(*_key(tokens))
            return next(
                (SequenceMatch(source, length) for length, source in found), SequenceMatch(None, 0)
            )
        if self._sorted is None:
            self._sorted = sorted(self.live, key=lambda sequence: sequence.tokens)
        at = bisect.bisect(self._sorted, tokens, key=lambda sequence: sequence.tokens)
        # A neighbour in sorted order shares the most, but may have lost it to a sliding window.
        for candidates in (self._sorted[max(at - 1, 0) : at + 1], self._sorted):
            matches = [
                SequenceMatch(each, common_length(each.tokens, tokens)) for each in candidates
            ]
            if not (matches := [match for match in matches if match.length]):
                break
            usable = [match for match in matches if self._is_usable(match)]
            if usable and (len(usable) == len(matches) or candidates is self._sorted):
                return max(usable, key=lambda match: match.length)
        return SequenceMatch(None, 0)

    def fork(self, match: SequenceMatch) -> Sequence:
        """A new sequence that shares the matched tokens. An id must be free."""
        source, length = match
        new = Sequence(self.free_ids.pop(), b"", np.empty(0, dtype=np.int64))
        if source is not None and length:
            self._context.copy(source.id, new.id, None if length == source.length else length)
            new.tokens, new.cells = source.tokens[: length * TOKEN_BYTES], source.cells[:length]
            self._owners[new.cells] += 1
        self.live[new] = None
        return new

    def cut(self, old: Sequence, length: int) -> Sequence:
        """Replace a sequence by one with only its first tokens."""
        if length < old.length:
            self._context.truncate(old.id, length)
        self.evicted += self._forget(old, length)
        new = Sequence(old.id, old.tokens[: length * TOKEN_BYTES], old.cells[:length])
        self.live[new] = None
        return new

    def append(self, decoded: dict[Sequence, bytes]) -> None:
        """Record a step's tokens. Only now can a new sequence be found."""
        for sequence in decoded:  # or one could pass for the twin of another that has caught up
            self._unlist(sequence)
        for sequence, tokens in decoded.items():
            self._append(sequence, tokens)

    def _append(self, sequence: Sequence, tokens: bytes) -> None:
        count = len(tokens) // TOKEN_BYTES
        cells = self.free_cells[-count:]
        del self.free_cells[-count:]
        self._owners[cells] = 1
        sequence.tokens += tokens
        sequence.cells = np.concatenate([sequence.cells, cells])
        if twin := self._by_tokens.values.get(_key(sequence.tokens)):
            sequence.favoured |= twin.favoured
            self.remove(twin)
        self._by_tokens.add(_key(sequence.tokens), sequence)

    def remove(self, sequence: Sequence) -> int:
        """Returns how many cells that frees."""
        self._context.truncate(sequence.id, 0)
        self.free_ids.append(sequence.id)
        return self._forget(sequence, 0)

    def evict(self, sequence: Sequence) -> None:
        """Remove a sequence to make room for another."""
        freed = self.remove(sequence)
        self.evicted += freed if self._context.can_rewind else sequence.length

    def own_cells(self, sequence: Sequence) -> int:
        """How many cells would be freed with a sequence."""
        return int(np.count_nonzero(self._owners[sequence.cells] == 1))

    def clear(self, wipe: bool = False) -> None:
        self._context.clear(wipe)
        self._reset()

    def audit(self) -> None:
        """Assert that the records agree with each other and with llama.cpp."""
        lengths = dict.fromkeys(self.free_ids, 0) | {each.id: each.length for each in self.live}
        assert len(self.free_ids) + len(self.live) == self._context.sequences
        assert lengths == {i: self._context.length(i) for i in range(self._context.sequences)}
        assert set(self._by_tokens.values.values()) == set(self.live)
        owners = np.zeros_like(self._owners)
        for sequence in self.live:
            assert len(sequence.cells) == sequence.length
            owners[sequence.cells] += 1
        assert (owners == self._owners).all()
        assert sorted(self.free_cells) == np.flatnonzero(owners == 0).tolist()

    def _reset(self) -> None:
        self.live: dict[Sequence, None] = {}
        self.free_ids = list(reversed(range(self._context.sequences)))
        self.free_cells = list(range(self._context.cells))
        self._owners = np.zeros(self._context.cells, dtype=np.int16)  # how many each cell has
        self._by_tokens: PrefixMap[Sequence] = PrefixMap()
        self._sorted = None

    def _is_usable(self, match: SequenceMatch) -> bool:
        source, length = match
        assert source is not None
        return length == source.length or self._context.can_resume(source.id, length)

    def _forget(self, sequence: Sequence, kept: int) -> int:
        """Drop a sequence from the records, but for its first `kept` cells. Counts those freed."""
        self._unlist(sequence)
        del self.live[sequence]
        cells = sequence.cells[kept:]
        self._owners[cells] -= 1
        freed = cells[self._owners[cells] == 0].tolist()
        self.free_cells += freed
        return len(freed)

    def _unlist(self, sequence: Sequence) -> None:
        self._sorted = None
        if self._by_tokens.values.get(_key(sequence.tokens)) is sequence:
            self._by_tokens.remove(_key(sequence.tokens))
