"""One generation under a grammar, as its engine holds it.

Each of its steps reads the rows of a run of forced tokens, and then draws one token under a mask.
"""

import functools
from collections.abc import Iterator

import numpy as np

from ..._batch import Floats
from ..._grammars.matcher import Matcher
from ..._reduce.ops import Generate, GuidedStep
from ..._tokens import TOKEN_BYTES, pack, pack_one, unpack
from ..jobs import Job, Read
from .ending import UNFINISHED, Cause, Ending
from .stops import Place, Spellings, Stops

_NO_RESTS: frozenset[bytes] = frozenset()

Masks = dict[tuple[bytes, bytes], bytes]  # by grammar and tokens, for generations that are alike


class Guided:
    """The state of a generation under a grammar. It belongs to one thread at a time.

    For each step the engine calls `catch_up` and `plan`, then `make_mask` if the step draws, and
    then `take`. After a `MatcherError`, it may give it another matcher and repeat those calls.
    """

    def __init__(self, job: Job, read: Read, spellings: Spellings) -> None:
        op = read.op
        assert isinstance(op, Generate)
        self.job, self.read, self.op = job, read, op  # as they arrived
        self.context = job.tokens.truncated(read.end)  # up to the first token of the next step
        # The tokens for the matcher: those generated, and the planned step's forced ones.
        self.made = self.context.slice(read.end - op.so_far, read.end)
        self.matcher: Matcher | None = None
        self.step: GuidedStep | None = None
        self.mask: bytes | None = None
        self.error: str | None = None
        self.is_late = False  # its step began without the mask, so the draw does not count
        self.is_dropped = False
        self._answers: list[Floats] = []
        self._ending = UNFINISHED
        self._left = op.max_tokens  # how many tokens may still be generated
        self._forced = b""  # of the step that is being planned
        # At the planned draw: whether the text may end, and whether `read.mask` had tokens to ban.
        self._is_text_complete = self._has_options = False
        self._spellings, self._vocab = spellings, spellings.vocab
        self._stops = Stops(op.stop_ids, op.stop_strings, spellings)
        self._held: list[int] = []  # the tokens after `made`, which may be part of a stop
        if self.made and (count := self._stops.count_held(memoryview(self.made).cast("i"))):
            self._held = unpack(self.made)[-count:].tolist()
            self.made = self.made[: -count * TOKEN_BYTES]

    @property
    def key(self) -> tuple[bytes, bytes]:
        return self.op.grammar, self.made

    @property
    def answer(self) -> Floats:
        """The whole answer, once no step follows."""
        return np.concatenate([*self._answers, self._ending.to_row()])

    @property
    def goes_on(self) -> bool | None:
        """Whether a step is due after the planned one, or else is up to the caller.

        None if the text ends.
        """
        if self._ending is not UNFINISHED or self.matcher is None:
            return None
        return self._left > 1 and not self.op.is_streamed

    @property
    def forced_share(self) -> float:
        """How likely it is that forced tokens follow its draw, by the grammar's draws so far."""
        compilation = self.matcher and self.matcher.compilation
        return compilation.forced_runs / (compilation.draws + 1) if compilation else 0

    def catch_up(self) -> Iterator[None]:
        """Give the matcher the tokens that it lacks, one for each item. May set `error`."""
        assert self.matcher is not None
        for token in memoryview(self.made).cast("i")[self.matcher.length :]:
            if not self.matcher.take(token):
                self.error = self._rejection(self.matcher.length)
                return
            yield

    def plan(self) -> None:
        """Set `step`, which takes all the tokens that are forced from here. It may have none."""
        if self.step is not None:
            return
        follows_draw = bool(self.made)
        while self.error is None and (token := self._next_forced()) is not None:
            self._forced += self._append(token)
            for _ in self.catch_up():
                pass
        if self.error is None:
            self.step = GuidedStep.of(self.op, self._forced, self._left > 0)
            if follows_draw and self.matcher is not None:
                self.matcher.compilation.draws += 1
                self.matcher.compilation.forced_runs += bool(self._forced)
            self._forced = b""

    def next_job(self) -> Job:
        """The job for the planned step."""
        step, job = self.step, self.job
        assert step is not None
        tokens = self.context.extended(step.forced[: (step.span - 1) * TOKEN_BYTES])
        first = self.context.length - 1
        seed = self.read.seed + self.op.max_tokens - self._left
        reads = [Read(self.read.id, step, first, first + step.span, None, seed)]
        new = Job(tokens, job.adapter_id, first, reads, job.caller, False, self.op.steps)
        new.first_serial, new.streak = job.first_serial, job.streak
        return new

    def make_mask(self, known: Masks) -> None:
        if self.mask is not None or self.step is None or not self.step.draws:
            return
        matcher, key, size = self.matcher, self.key, -(-len(self._vocab) // 8)
        rests = _NO_RESTS
        if self._held:
            matcher, _, rests, _ = self._place()
            key = key[0], key[1] + pack(self._held)
        self._is_text_complete = matcher is not None and matcher.is_complete
        token = None if matcher is None else matcher.forced
        if matcher is None or not (token is None or self._is_banned(token)):  # within a stop string
            mask = np.zeros(size, np.uint8)
            if token is not None and token < self._spellings.readable:
                mask[token >> 3] = 1 << (token & 7)
        else:
            if (bits := known.get(key)) is None:
                bits = known[key] = matcher.mask()
            mask = np.frombuffer(bits, np.uint8, size)
        if self._is_text_complete:
            mask, rests = mask | self._stops.id_bits, rests | self._stops.strings
        if rests:
            mask = mask | self._spellings.beginning(rests, self.read.mask)
        if self.read.mask is not None:
            self._has_options = bool(mask.any())
            mask = mask & np.frombuffer(self.read.mask, np.uint8)
        self.mask = mask.tobytes()

    def take(self, answer: Floats) -> bool:
        """Record the planned step's answer, and return whether to plan another."""
        step, mask = self.step, self.mask
        assert step is not None
        self.step = self.mask = None
        if step.forced and -np.inf in (logprobs := answer[3::4].tolist()[: step.span - step.draws]):
            count = logprobs.index(-np.inf)
            self._answers.append(answer[: 4 * count])
            self._ending = Ending(Cause.RULED_OUT, needed=int(answer[4 * count]))
            self.matcher = None
            return False
        if step.draws and answer[-4] < 0:
            assert mask is not None
            self._answers.append(answer[:-4])
            self._ending = Ending(self._why_no_draw(mask))
            if self._ending.is_dead:
                self.matcher = None
            return False
        self._answers.append(answer)
        if not step.draws:
            return False
        self.context = self.context.extended(step.forced + self._append(int(answer[-4])))
        if self.op.is_streamed:
            self._left = 0
        # After the last token, an empty step is planned if that token may have ended the text.
        return self._left > 0 or bool(self._held) or not self._may_stop

    def _append(self, token: int) -> bytes:
        """Count a token as generated, and return it packed."""
        packed, stops = pack_one(token), self._stops
        if self._held or stops.strings or token in stops.ids:
            tokens = [*self._held, token]
            count = len(tokens) - stops.count_held(tokens)
            self.made += pack(tokens[:count])
            self._held = tokens[count:]
        else:
            self.made += packed
        self._left -= 1
        return packed

    def _next_forced(self) -> int | None:
        """The token to add without a draw, if any. May instead end it, or set `error`."""
        matcher, stops = self.matcher, self._stops
        if self._held:
            matcher, taken, rests, cut = self._place()
            if cut is not None:
                self._end(Cause.STOP, cut)
                return None
            if rests:
                return None
            if matcher is None:
                self.error = self._rejection(len(self.made) // TOKEN_BYTES + taken)
                return None
        assert matcher is not None
        if (token := matcher.forced) is None and matcher.must_end:
            if not self._may_stop:
                self._end(Cause.STOP)
            elif len(stops.ids) == 1 and not stops.strings:
                (token,) = stops.ids
        if token is None or not self._left:
            return None
        if token >= self._spellings.readable:
            self._end(Cause.UNSPELLED)
        elif not self._is_banned(token):
            return token
        elif not self._has_other_spelling(matcher):
            self._end(Cause.BANNED, needed=token)
        return None

    def _is_banned(self, token: int) -> bool:
        mask = self.read.mask
        is_readable = token < self._spellings.readable
        return mask is not None and is_readable and not mask[token >> 3] >> (token & 7) & 1

    def _has_other_spelling(self, matcher: Matcher) -> bool:
        """Whether the call allows any token that starts the text that is forced."""
        allowed = np.frombuffer(self.read.mask or b"", np.uint8)
        return bool((np.frombuffer(matcher.mask(), np.uint8, len(allowed)) & allowed).any())

    def _place(self) -> Place:
        assert self.matcher is not None
        return self._stops.place_after(self.matcher, self._held)

    def _end(self, cause: Cause, cut: int = 0, needed: int = -1) -> None:
        self._ending, self._left = Ending(cause, cut, needed), 0

    @functools.cached_property
    def _may_stop(self) -> bool:
        """Whether a stop may be allowed. If none is, a text finishes where it cannot go on."""
        stops = self._stops
        if self.read.mask is None or stops.strings:
            return bool(stops.ids or stops.strings)
        return bool((stops.id_bits & np.frombuffer(self.read.mask, np.uint8)).any())

    def _why_no_draw(self, mask: bytes) -> Cause:
        if np.unpackbits(np.frombuffer(mask, np.uint8), None, len(self._vocab), "little").any():
            return Cause.RULED_OUT
        if self._is_text_complete:
            return Cause.STOP
        return Cause.BANNED if self._has_options else Cause.UNSPELLED

    def _rejection(self, index: int) -> str:
        """Why the generated token at this index is refused."""
        tokens = [*unpack(self.made).tolist(), *self._held]
        token, is_given = tokens[index], index < self.op.so_far
        if is_given and token in self._stops.ids:
            if index < self.op.so_far - 1:
                return "so_far goes on after one of stop_ids; move that part to the prompt"
            return "so_far has an end token where the grammar's text is not complete"
        before = b"".join([self._vocab[i] for i in tokens[:index]])[-60:].decode(errors="replace")
        what = "so_far" if is_given else "a token that its own mask allowed"
        return (
            f"the grammar rejects {what}: token {index} (id {token}, "
            f"{bytes(self._vocab[token])!r}) cannot follow {before!r}"
        )
