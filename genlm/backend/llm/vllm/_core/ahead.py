"""Keeps the device busy: computes each drawn token at once, and answers later queries from that.

A *guess* is the piece that computes a drawn token, before the host knows which token that is. Its
row stays on the device, and answers whoever asks about that context: a generation's next job or a
caller's next query. So stops, masks and resampling need no code here: they only decide which rows
are asked for. A batch that wants nothing but guessed rows is answered without jobs (`hits.py`).

This runs in the engine core's plain loop, because vLLM's async scheduling would sample before a
caller's query could arrive. As there, at most two passes are under way. A step that nothing can be
guessed after, such as one of whole rows, waits for its own answers.
"""

import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain

from ..._reduce.ops import DRAW_BYTES, Drawing, floats
from ..._schedule.backlog import Backlog, Result
from ..._schedule.engine import AnyBatch
from ..._schedule.jobs import Job, Piece, Read, as_piece, jobs_of, merge_jobs, op_types
from ..._schedule.snapshots import Key
from ..._tokens import each_appended
from .._messages import StepResult
from .guess import Claim, Guess
from .hits import HitResult, Hits, as_hits
from .placement import Placement
from .planner import Planner
from .uptake import PROVEN, Uptake

_KEPT_STEPS = 8  # how many later steps a step's rows may wait for their queries
_CHEAP_GUESSES = 32  # an accelerator computes this many tokens about as fast as one
_GUESSES_PER_ROW = 4  # past `_CHEAP_GUESSES`, the most that a caller gets per row, on average

_is_open, _key, _query_id, _source, _step = map(
    operator.attrgetter, ["is_open", "key", "query_id", "source", "step"]
)
_guess = operator.itemgetter(3)  # of a piece


class RunAhead:
    """Makes an engine's guesses, and knows which of their rows the workers hold.

    For each step, call `answer`, `guesses` and `launched`. Call `take_result` when it returns.

    Args:
        max_length: The most tokens that a context may have.
        max_rows: How many rows may stay on the device while a later step runs.
        seats: How many sequences a step may hold. Each piece or guess takes one *seat*.
    """

    def __init__(
        self, backlog: Backlog, planner: Planner, max_length: int, max_rows: int, seats: int
    ) -> None:
        self._uptake = Uptake()
        self.number = 0  # of the last step that ran the model
        self._backlog, self._planner = backlog, planner
        self._max_length, self._max_rows, self._seats = max_length, max_rows, seats
        self._rows: dict[Key, Guess] = {}  # the guesses whose rows the workers hold, by context
        # By number, oldest first: how many rows a step has, guessed or not, and its guesses.
        self._kept: dict[int, tuple[int, Sequence[Guess]]] = {}
        self._newest_job = 0  # the serial of the last job that was looked up in `_rows`
        # What guesses may follow: fully scheduled jobs with unread answers, and where their KV is.
        self._sources: list[tuple[Job, Placement]] = []
        self._hits: list[Hits] = []  # until a step reads them
        self._unresolved: Sequence[Guess] = ()  # launched, but the host lacks their tokens
        self._is_late = False  # the last queries for guessed rows came after the device was done
        self._postponed: list[Guess] = []  # for the next step, unless a message comes first
        # The results since guesses were last launched, and the ids of the queries that they ended.
        self._results: list[Result] = []
        self._hit_results: list[HitResult] = []
        self._ended: set[int] = set()

    @property
    def has_postponed(self) -> bool:
        return bool(self._postponed)

    @property
    def kept_steps(self) -> list[int]:
        return list(self._kept)

    def take_batches(self, batches: Sequence[AnyBatch]) -> list[Job]:
        """Take in a message's batches. Return their jobs, or none if all the batches are hits."""
        if self._postponed:  # the message may ask for their rows, or unload their adapter
            self._postponed, self._is_late = [], False
            self._expect(())
        hits = list(filter(None, [as_hits(batch, self._rows) for batch in batches]))
        if len(hits) < len(batches):  # all become jobs, since the others may merge with them
            self._uptake.rate_jobs(jobs := jobs_of(batches), self._rows)
            return jobs
        self._uptake.rate_hits(hits)
        self._hits += hits
        return []

    def give_up_hits(self) -> list[Job]:
        """Turn the hits that no step has read into jobs, which can be dropped or computed anew."""
        hits, self._hits = self._hits, []
        return merge_jobs([job for each in hits for job in each.jobs()])

    def answer(self) -> tuple[list[Piece[Guess]], list[Hits]]:
        """Return the pieces and hits that guessed rows answer, and adopt those guesses."""
        hits, self._hits = self._hits, []
        pieces = self._guessed_pieces() if self._rows else []
        asked = dict.fromkeys(chain.from_iterable([each.guesses for each in hits]))
        if not (asked or pieces):
            return [], []
        work, keys = self._backlog.work, list(map(_key, asked))
        work.tokens_reused += sum([guess.tokens.length for guess in asked])
        self._backlog.watch.note_finished(keys, work.tokens_evicted)
        asked.update(dict.fromkeys(map(_guess, pieces)))
        adopted = list(filter(_is_open, asked))
        self._planner.adopt(adopted)
        self._sources += [
            (job, guess.placement)
            for job, _, end, guess in pieces
            if guess.placement is not None and end == job.tokens.length
        ]
        self._backlog.skip(pieces)
        # The draws that a caller has passed over must not evict other contexts.
        for number in set(map(_step, adopted)):
            if others := [g for g in filter(_is_open, self._kept[number][1]) if g.loose]:
                chosen_from = {guess.source for guess in adopted}
                self._planner.demote([guess for guess in others if guess.source in chosen_from])
        return pieces, hits

    def guesses(self, hits: Sequence[Hits]) -> list[Guess]:
        """Return the guesses for this step: those after running draws, and after `hits`' draws.

        If the device was already idle when the last queries came, the guesses are *postponed* by a
        step. The answers then go out first, and the guesses are launched while the callers work.
        """
        sources, self._sources = self._sources, []
        if self._postponed:
            guesses, self._postponed = self._postponed, []
            return guesses
        guesses = self._guesses_after(sources, hits)
        if self._is_late and not self._backlog and Claim.DUE not in [g.claim for g in guesses]:
            self._postponed, guesses = guesses, []
        return guesses

    def will_guess_after(self, pieces: Sequence[Piece[Placement]]) -> bool:
        draws = any(issubclass(kind, Drawing) for kind in op_types([p[0] for p in pieces]))
        return draws and bool(self._guesses_after(_ends(pieces)))

    def launched(self, pieces: Sequence[Piece[Placement]], guesses: Sequence[Guess]) -> None:
        """Take note of a step that overlaps the last."""
        self.count_step()
        self._sources, self._unresolved = _ends(pieces), guesses
        if guesses:
            self._kept[self.number] = len(pieces) + len(guesses), guesses

    def count_step(self) -> None:
        """Count a new step, and drop the kept rows that are too old, used up or over the limit."""
        self.number += 1
        room = self._max_rows
        for number, (size, guesses) in reversed(list(self._kept.items())):
            if size <= room and self.number - number <= _KEPT_STEPS and any(map(_is_open, guesses)):
                room -= size
            else:
                self._drop(self._kept.pop(number)[1])

    def take_result(
        self,
        result: StepResult,
        results: Iterable[Result],
        hit_results: Iterable[HitResult],
        ended: list[int],
    ) -> None:
        """Learn the tokens of the last step's guesses, and of the draws that have `ended`."""
        if result.is_late is not None:
            self._is_late = result.is_late
        guesses, self._unresolved = self._unresolved, ()
        self._results += results
        self._hit_results += hit_results
        self._ended.update(ended)
        if not self._postponed:
            self._expect(guesses)
        if not guesses:
            return
        self._planner.resolve(guesses, result.fed_tokens)
        needless, number = [], self.number
        for guess in guesses:
            guess.step = number
            if (twin := self._rows.setdefault(guess.key, guess)) is guess:
                continue
            if twin.step == number:
                needless.append(guess)
            else:
                needless.append(twin)
                self._rows[guess.key] = guess
        self._drop(needless)

    def forget(self) -> None:
        """Drop all guessed rows, and make no guess from the draws that are under way."""
        for _, guesses in self._kept.values():
            self._drop(guesses)
        self._kept, self._sources, self._postponed = {}, [], []

    def _expect(self, guesses: Sequence[Guess]) -> None:
        """Tell `Uptake` which contexts callers may ask about next, apart from guessed ones."""
        results, ended = self._results, self._ended.difference(map(_query_id, guesses))
        hit_results, self._results, self._hit_results = self._hit_results, [], []
        self._ended = set()
        if not ended:
            return
        results += [(h.step(), h.jobs(), answers) for h, answers in hit_results if h.draws]
        last = {
            query_id: (job, value)
            for step, jobs, answers in results
            for query_id, op, job, value in zip(
                step.ids, step.ops, jobs, answers.values, strict=True
            )
            if isinstance(op, Drawing) and query_id in ended
        }.values()
        if last:
            draws = b"".join([bytes(value[-DRAW_BYTES:]) for _, value in last])
            tokens = floats(draws)[::4].astype(int)
            contexts = each_appended([job.tokens for job, _ in last], tokens.tolist())
            pairs = zip(last, contexts, strict=True)
            self._uptake.expect({(job.adapter_id, made): job.streak for (job, _), made in pairs})

    def _guessed_pieces(self) -> list[Piece[Guess]]:
        """Return a one-token piece for each new job whose first wanted row has been guessed."""
        pieces: list[Piece[Guess]] = []
        for job in self._backlog.newer_than(self._newest_job):
            self._newest_job, tokens, end = job.serial, job.tokens, job.first + 1
            key = job.adapter_id, tokens if end == tokens.length else tokens.truncated(end)
            # `cache_kv` wants the KV state itself, which a guess may have lost.
            if (guess := self._rows.get(key)) is not None and not (job.isolated or job.favoured):
                pieces.append(as_piece((job, job.first, end, guess)))
        return pieces

    def _guesses_after(
        self, sources: Iterable[tuple[Job, Placement]], hits: Iterable[Hits] = ()
    ) -> list[Guess]:
        """Make a guess, with its claim, for each draw whose token is likely to be continued."""
        draws = [
            (job, placement, read)
            for job, placement in sources
            if not job.isolated and job.tokens.length < self._max_length
            for read in (job.reads if len(job.reads) == 1 else _distinct_last_reads(job))
        ]
        verdicts = self._backlog.goes_on([read for _, _, read in draws])
        (hoped, likely, due), has_credit = Claim, self._uptake.has_credit
        by_caller: defaultdict[int, list[Guess]] = defaultdict(list)
        for (job, placement, read), goes_on in zip(draws, verdicts, strict=True):
            claim = due if goes_on else likely if job.streak >= PROVEN else hoped
            if goes_on is not None and (has_credit or claim is not hoped):
                by_caller[job.caller].append(
                    Guess(job.adapter_id, job.tokens, placement, read.id, claim, job.streak, job)
                )
        for each in hits:
            if each.streak >= PROVEN or has_credit:
                claim = likely if each.streak >= PROVEN else hoped
                by_caller[each.batch.caller] += each.next_guesses(claim, self._max_length)
        return [guess for own in by_caller.values() if not self._is_crowded(own) for guess in own]

    def _is_crowded(self, guesses: Sequence[Guess]) -> bool:
        """Whether a caller draws so many tokens from each row that it should get no guesses.

        Such draws are mostly equal, or candidates of which few are kept. As jobs they then take far
        fewer seats than as guesses. Guessing only some would cost the rest a further step.
        """
        count, rows = len(guesses), len(set(map(_source, guesses)))
        return count > max(_CHEAP_GUESSES, _GUESSES_PER_ROW * rows) or rows < self._seats < count

    def _drop(self, guesses: Sequence[Guess]) -> None:
        """Forget the rows of some guesses. Those that nobody has asked for are wasted."""
        for guess in guesses:
            if (twin := self._rows.pop(guess.key, guess)) is not guess:
                self._rows[guess.key] = twin
        wasted = list(filter(_is_open, guesses))
        for guess in wasted:
            guess.is_open = False
        self._planner.abandon(wasted)
        self._backlog.work.guesses_wasted += len(wasted)


def _ends(pieces: Iterable[Piece[Placement]]) -> list[tuple[Job, Placement]]:
    return [(job, placement) for job, _, end, placement in pieces if end == job.tokens.length]


def _distinct_last_reads(job: Job) -> Iterable[Read]:
    """The reads of a job's last row, with only one of those that must draw the same token."""
    reads: dict[object, Read] = {}
    for read in job.reads:
        op = read.op
        if isinstance(op, Drawing) and read.end == job.tokens.length:
            reads.setdefault((op, read.mask, op.temperature and read.seed), read)
    return reads.values()
