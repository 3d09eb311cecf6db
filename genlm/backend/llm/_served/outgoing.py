"""Turns a client's jobs into messages, and holds back what would pass the server's limits."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator

from .._reduce.ops import Drawing, Generate, ScoreWithMass
from .._schedule.engine import ModelInfo, Outcome
from .._schedule.jobs import Job, Read
from .._wire.blobs import BlobLedger
from .._wire.prefixes import PrefixLedger
from .protocol import MAX_MESSAGE, MAX_OPEN, MAX_QUERY, Submit, WireQuery, too_heavy, weight

_MESSAGE_BYTES = 8 << 20  # a message is ended once it may have this many
_QUERY_BYTES = 1 << 10  # more than a query has besides its prefix and the bytes of its op


class Outgoing:
    """A client's unanswered queries. Each has a job of its own here, as the server merges them."""

    def __init__(self, width: int, info: ModelInfo) -> None:
        self.pins: dict[int, str] = {}  # those that the server has not been told of
        self._width, self._info = width, info
        self._prefixes, self._blobs = PrefixLedger(), BlobLedger()
        self._held: deque[tuple[Job, int]] = deque()  # with its weight, as in `_sent`
        self._sent: dict[int, tuple[Read, int]] = {}  # by id
        self._sent_weight = 0

    def __len__(self) -> int:
        return len(self._held) + len(self._sent)

    @property
    def has_held(self) -> bool:
        return bool(self._held)

    def add(self, jobs: Iterable[Job]) -> list[Outcome]:
        """Queue the jobs' reads. Returns an error for each that is too large to send."""
        refused: list[Outcome] = []
        for job in jobs:
            for read in job.reads:
                tokens = job.tokens.truncated(read.end)
                size = weight(read.op, tokens.length, self._width, self._info)
                if size > MAX_QUERY:
                    refused.append((read.id, too_heavy(size)))
                    continue
                own = Job(tokens, job.adapter_id, read.position, [read], job.caller, job.isolated)
                if size > _MESSAGE_BYTES and _new_bytes(own, set()) > MAX_MESSAGE - _MESSAGE_BYTES:
                    refused.append((read.id, ValueError("this query is too large for a message")))
                else:
                    self._held.append((own, size))
        return refused

    def drop(self, read_ids: Collection[int]) -> list[int]:
        """Forget those of the reads that are held back, and return those that have been sent."""
        ids = set(read_ids)
        self._held = deque(each for each in self._held if each[0].reads[0].id not in ids)
        return [i for i in ids if i in self._sent]

    def finish(self, read_id: int) -> None:
        read, size = self._sent.pop(read_id)
        self._sent_weight -= size
        self._blobs.release(read)

    def messages(self) -> Iterator[Submit]:
        """The messages for as many held queries as the server has room for."""
        jobs: list[Job] = []
        seen: set[bytes] = set()
        size = 0
        while self._held and self._sent_weight + self._held[0][1] <= MAX_OPEN:
            job, its_weight = self._held.popleft()
            self._sent[job.reads[0].id] = job.reads[0], its_weight
            self._sent_weight += its_weight
            jobs.append(job)
            size += _new_bytes(job, seen)
            if size >= _MESSAGE_BYTES:
                yield self._message(jobs)
                jobs, seen, size = [], set(), 0
        if jobs:
            yield self._message(jobs)

    def _message(self, jobs: list[Job]) -> Submit:
        message = Submit(prefixes=self._prefixes.take_prefixes(jobs))
        for job in jobs:
            (read,), pin = job.reads, job.adapter_id
            if isinstance(read.op, Drawing | ScoreWithMass):
                self._blobs.take_blobs(read, message.blobs)
            if pin in self.pins:
                message.pins[pin] = self.pins.pop(pin)
            blob_ids = read.mask_id, read.bias_id, read.grammar_id
            where = read.id, job.caller, job.prefix_id, job.tokens.suffix
            message.queries.append(WireQuery(*where, read.op, *blob_ids, pin, job.isolated))  # type: ignore[arg-type]
        return message


def _new_bytes(job: Job, seen: set[bytes]) -> int:
    """The most that a job adds to a message. `seen` has the prefixes and blobs that are in it."""
    op = job.reads[0].op
    size, shared = _QUERY_BYTES, [job.tokens.prefix]
    if isinstance(op, Drawing):
        shared += op.mask or b"", op.bias or b""
        if isinstance(op, Generate):
            shared.append(op.grammar)
            size += len(op.stop_ids) + len(op.tail) + sum(len(each) + 5 for each in op.stop_strings)
    else:
        size += len(getattr(op, "targets", b"")) + len(getattr(op, "ids", b""))
        shared.append(getattr(op, "mask", None) or b"")
    for each in shared:
        if each not in seen:
            seen.add(each)
            size += len(each)
    return size
