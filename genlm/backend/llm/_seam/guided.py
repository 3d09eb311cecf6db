"""One generation under a grammar, as its engine holds it.

Each of its steps reads the rows of a run of forced tokens, and then draws one token under a mask.
"""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from .._grammars.matcher import JSON_SOURCE, Matcher
from .._grammars.old_schemas import has_disguised_key
from .jobs import Job, Read
from .ops import NO_DRAW, Answer, Generate, GuidedStep
from .tokens import TOKEN_BYTES, pack_one, unpack

Masks = dict[tuple[bytes, bytes], bytes]  # by grammar and tokens, for generations that are alike


class Guided:
    """The state of a generation under a grammar. It belongs to one thread at a time.

    For each step the engine calls `catch_up` and `plan`, then `make_mask` if the step draws, and
    then `take`. After a `MatcherError`, it may give it another matcher and repeat those calls.
    """

    def __init__(self, job: Job, read: Read, vocab: Sequence[bytes], readable: int) -> None:
        op = read.op
        assert isinstance(op, Generate)
        self.job, self.read, self.op = job, read, op  # as they arrived
        self.context = job.tokens.prefix(read.end)  # up to the first token of the next step
        # The tokens that the grammar covers: those generated, and the planned step's forced ones.
        self.made = self.context.slice(read.end - op.so_far, read.end)
        self.matcher: Matcher | None = None
        self.step: GuidedStep | None = None
        self.mask: bytes | None = None
        self.error: str | None = None
        self.is_late = False  # its step began without the mask, so the draw does not count
        self.is_dropped = False
        self.answers: list[Answer] = []
        self._rest: Generate | None = op if op.max_tokens else None  # what is left after `made`
        self._forced = b""  # of the step that is being planned
        self._vocab, self._readable = vocab, readable
        self._ends, self._end_bits = _as_set_and_bits(op.stop_ids, len(vocab))
        self._has_json = op.grammar.startswith(JSON_SOURCE) or b"%json" in op.grammar
        self._has_end_token = bool(op.so_far) and self.context.last in self._ends
        if self._has_end_token:
            self.made = self.made[:-TOKEN_BYTES]

    @property
    def key(self) -> tuple[bytes, bytes]:
        return self.op.grammar, self.made

    def catch_up(self) -> Iterator[None]:
        """Give the matcher the tokens that it lacks, one for each item. May set `error`."""
        assert self.matcher is not None
        for token in memoryview(self.made).cast("i")[self.matcher.length :]:
            if not self.matcher.take(token):
                self.error = self._rejection(token)
                return
            yield
        if self._has_end_token and not self._is_complete():
            self.error = "so_far has an end token where the grammar's text is not complete"

    def plan(self) -> None:
        """Set `step`, which takes all the tokens that are forced from here."""
        assert self.matcher is not None
        if self.step is not None or self.error is not None:
            return
        while self._rest is not None and (token := self._next_forced()) is not None:
            if token >= self._readable or not self._is_allowed(token):
                self.mask = bytes(-(-len(self._vocab) // 8))  # a dead end
                break
            if token not in self._ends and not self.matcher.take(token):
                self.error = self._rejection(token)
                return
            self._forced += self._append(token)
        self.step = GuidedStep.of(self._rest or self.op, self._forced, self._rest is not None)
        self._forced = b""

    def next_job(self) -> Job:
        """The job for the planned step."""
        step, job = self.step, self.job
        assert step is not None
        tokens = self.context.extended(step.forced[: (step.span - 1) * TOKEN_BYTES])
        first = self.context.length - 1
        reads = [Read(self.read.id, first, step, bias_id=self.read.bias_id)]
        steps = self.op.steps
        return Job(
            tokens, job.adapter_id, first, reads, job.lane, steps=steps, progress=job.progress
        )

    def make_mask(self, known: Masks) -> None:
        assert self.matcher is not None
        if self.mask is not None or self.step is None or not self.step.draws:
            return
        is_complete = self._is_complete()
        if (bits := known.get(self.key)) is None:
            bits = known[self.key] = self.matcher.mask()
        ends = self._end_bits
        mask = np.frombuffer(bits, np.uint8, len(ends))
        mask = mask | ends if is_complete else mask & ~ends
        if self.op.mask is not None:
            mask &= np.frombuffer(self.op.mask, np.uint8)
        self.mask = mask.tobytes()

    def take(self, answer: Answer) -> bool:
        """Record the planned step's answer, and return whether another step follows."""
        step = self.step
        assert step is not None
        self.step = self.mask = None
        if step.forced and -np.inf in (logprobs := answer[3::4].tolist()):
            self.answers += answer[: 4 * logprobs.index(-np.inf)], NO_DRAW
            self.matcher = None
            return False
        self.answers.append(answer)
        if not step.draws:
            return False
        if (token := int(answer[-4])) < 0:
            self.matcher = None
            return False
        self.context = self.context.extended(step.forced + self._append(token))
        return self._rest is not None and not self.op.is_streamed

    def _append(self, token: int) -> bytes:
        """Count a token as generated, and return it packed."""
        assert self._rest is not None
        packed = pack_one(token)
        if token not in self._ends:
            self.made += packed
        self._rest = self._rest.after(token, self._vocab)
        return packed

    def _next_forced(self) -> int | None:
        assert self.matcher is not None
        token = self.matcher.forced
        if token is None and len(self._ends) == 1 and self.matcher.must_end:
            (token,) = self._ends
        return token

    def _is_allowed(self, token: int) -> bool:
        op = self.op
        if token in self._ends and not self._is_complete():
            return False
        return op.mask is None or bool(op.mask[token >> 3] >> (token & 7) & 1)

    def _is_complete(self) -> bool:
        assert self.matcher is not None
        if not self.matcher.is_complete:
            return False
        return not (self._has_json and has_disguised_key(self._text()))

    def _text(self) -> bytes:
        """The text that the matcher has taken."""
        assert self.matcher is not None
        return b"".join([self._vocab[i] for i in unpack(self.made)[: self.matcher.length].tolist()])

    def _rejection(self, token: int) -> str:
        assert self.matcher is not None
        index, before = self.matcher.length, self._text()[-60:].decode(errors="replace")
        what = "so_far" if index < self.op.so_far else "a token that its own mask allowed"
        return (
            f"the grammar rejects {what}: token {index} (id {token}, "
            f"{bytes(self._vocab[token])!r}) cannot follow {before!r}"
        )


@functools.lru_cache(maxsize=64)
def _as_set_and_bits(ids: bytes, width: int) -> tuple[frozenset[int], NDArray[np.uint8]]:
    mask = np.zeros(width, np.bool_)
    mask[unpack(ids)] = True
    return frozenset(unpack(ids).tolist()), np.packbits(mask, bitorder="little")
