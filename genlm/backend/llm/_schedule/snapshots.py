"""Where to take snapshots of a state that cannot be rewound, and how to find them again."""

import functools
import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import Generic, TypeVar

from .._tokens import Tokens, common_length
from .jobs import Job

T = TypeVar("T")
Key = tuple[Hashable, Tokens]  # whose tokens they are, such as an adapter id, and the tokens

MIN_SAVING = 8  # split a step for a snapshot only if that saves this many tokens
_BACKTRACKS = (4096, 512, 64)  # how far before a context's end to leave snapshots


class PrefixMap(Generic[T]):
    """A map from token sequences that can also find the stored prefixes of a sequence."""

    def __init__(self) -> None:
        self.values: dict[Key, T] = {}
        self._lengths: Counter[int] = Counter()

    def add(self, key: Key, value: T) -> None:
        if key not in self.values:
            self._lengths[key[1].length] += 1
        self.values[key] = value

    def remove(self, key: Key) -> T:
        length = key[1].length
        self._lengths[length] -= 1
        if not self._lengths[length]:
            del self._lengths[length]
        return self.values.pop(key)

    def prefixes(self, owner: Hashable, tokens: Tokens) -> Iterator[tuple[int, T]]:
        """The length and value of each stored prefix of `tokens`, longest first."""
        if (owner, tokens) in self.values:  # the usual case needs no search
            yield tokens.length, self.values[owner, tokens]
        for length in sorted((n for n in self._lengths if n < tokens.length), reverse=True):
            if (key := (owner, tokens.truncated(length))) in self.values:
                yield length, self.values[key]


class SnapshotPoints:
    """Chooses where each job's piece of one step ends, which is where a snapshot is taken.

    A recurrent state can't be rewound. So if jobs share a prefix, one of them pauses where they
    part, and the others start from its snapshot in the next step.
    """

    def __init__(self, jobs: Iterable[Job]) -> None:
        self._jobs = jobs
        self._claimed: set[Key] = set()

    def choose(self, job: Job, start: int, known: int | None = None) -> int | None:
        """Where a piece from `start` should end, or None to wait for another job's snapshot.

        `known` is how many leading tokens the job shares with an earlier sequence. Give it if
        snapshots are small. More are then taken, where scores, forks and backtracks may start.
        """
        if job.isolated or job.first - start < MIN_SAVING:
            return job.length
        shared = self._fork_points.prefixes(job.adapter_id, job.tokens.truncated(job.first))
        forks = [length for length, _ in shared if length - start >= MIN_SAVING]
        if forks:
            key = job.adapter_id, job.tokens.truncated(forks[-1])
            if key in self._claimed:
                return None
            self._claimed.add(key)
        points = [*forks, job.length]
        if known is not None:
            points += [n for n in (known, job.first) if n - start >= 2 * MIN_SAVING]
            points += [
                job.first - n for n in _BACKTRACKS if job.first - n - start >= _BACKTRACKS[-1]
            ]
        elif job.favoured or job.first < job.length - 1:
            points.append(job.first)
        return min(points)

    @functools.cached_property
    def _fork_points(self) -> PrefixMap[None]:
        """The prefixes at which jobs part. In sorted order, neighbours show them all."""
        points: PrefixMap[None] = PrefixMap()
        packed = {job: job.tokens.packed() for job in self._jobs if not job.isolated}
        for a, b in itertools.pairwise(sorted(packed, key=lambda j: (j.adapter_id, packed[j]))):
            if a.adapter_id == b.adapter_id:
                length = min(common_length(packed[a], packed[b]), a.first, b.first)
                points.add((a.adapter_id, a.tokens.truncated(length)), None)
        return points
