"""An engine's unfinished jobs: the order to serve them in, and their answers so far."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from .._batch import Answer, Answers
from .._grammars.vocabulary import TokenizerFacts
from .._reduce.ops import Draw, Generate, GuidedStep, Warm, floats
from .._reduce.reduce import AnyStep
from .._tokens import TOKEN_BYTES, each_appended, pack_each
from .grammars.guided import Guided
from .grammars.guides import Guides
from .grammars.stops import Spellings
from .jobs import Job, Piece, Read, merge_jobs
from .order import FairOrder
from .work import ShortageWatch, StepCounts, Work, finished_by

USUAL_STEP_TOKENS = 512
_LIKELY = 0.5  # if forced tokens are likelier than this after a draw, no guess follows it
_MOMENT = 0.002  # seconds that an idle engine waits for a grammar

Result = tuple[AnyStep, list[Job], Answers[Answer]]  # as from `step_of`, and from its `Reduction`


def failed_jobs(results: Iterable[Result]) -> set[Job]:
    """The jobs in which a query has an error."""
    return {
        job
        for step, jobs, answers in results
        if answers.errors
        for query_id, job in zip(step.ids, jobs, strict=True)
        if query_id in answers.errors
    }


class Backlog:
    """Holds the jobs that still have tokens to compute, and the reads that lack an answer.

    A job leaves as soon as its last token is in a step. Its reads stay open until that step ends.
    A generation under a grammar has a job only while its next step is planned.
    """

    def __init__(self) -> None:
        self.work = Work()
        self.watch = ShortageWatch()
        self._guides = Guides()
        self._guided: dict[int, Guided] = {}  # by read id
        self._spellings: Spellings | None = None
        self._jobs: dict[Job, None] = {}  # oldest first
        self._serials = itertools.count(1)
        self._order = FairOrder()
        self._open: dict[int, tuple[Job, Read]] = {}  # by read id
        self._reused_by_last_step = 0  # the total in `work`. Between steps, `skip` adds to that.

    def __len__(self) -> int:
        return len(self._jobs)

    def __iter__(self) -> Iterator[Job]:
        return iter(self._jobs)

    def __contains__(self, job: Job) -> bool:
        return job in self._jobs

    @property
    def open_reads(self) -> int:
        return len(self._open.keys() | self._guided.keys())

    @property
    def has_grammars(self) -> bool:
        return bool(self._guided)

    @property
    def awaits_grammars(self) -> bool:
        """Whether `collect` has to be called again, even if there is no step."""
        return self._guides.has_work

    @property
    def leader(self) -> Job | None:
        """The first job of the last `in_fair_order`, if the step must take that one."""
        return self._order.leader

    def newer_than(self, serial: int) -> list[Job]:
        """The jobs that came after the one with this serial, oldest first."""
        return [job for job in self._jobs if job.serial > serial]

    def goes_on(self, reads: Iterable[Read]) -> list[bool | None]:
        """Say for each running read who will ask for the row after the token that it draws.

        True means the engine itself, for a generation. False means the caller, if it chooses to.
        None means that no step of one token is likely to follow, so a guess would be wasted.
        """
        verdicts: list[bool | None] = []
        # By caller: the forced runs to expect in its next call, and where its verdicts are.
        runs: defaultdict[int, float] = defaultdict(float)
        places: list[tuple[int, int]] = []
        for read in reads:
            if read.id not in self._open:
                verdicts.append(None)
            elif type(op := read.op) is Generate:
                verdicts.append(len(read.parts) + 1 < op.max_tokens)
            elif (guided := self._guided.get(read.id)) is not None:
                goes_on, share = guided.goes_on, guided.forced_share
                if goes_on is False:
                    runs[guided.job.caller] += share
                    places.append((guided.job.caller, len(verdicts)))
                verdicts.append(None if share > _LIKELY else goes_on)
            else:
                verdicts.append(False if type(op) is Draw else None)
        # Forced tokens need a step of their own, and a call waits for all of its generations.
        for caller, place in places:
            if runs[caller] > _LIKELY:
                verdicts[place] = None
        return verdicts

    def set_vocabulary(self, vocab: Sequence[bytes], facts: TokenizerFacts | None) -> None:
        """Set what stop strings and grammars need. An empty or None argument changes nothing."""
        self._guides.vocab = vocab or self._guides.vocab
        self._guides.facts = facts or self._guides.facts

    def submit(self, jobs: Sequence[Job]) -> None:
        """Add new jobs, and start their grammars. Call `collect` before the next step."""
        self.add(jobs)
        if (facts := self._guides.facts) is None:
            return
        self._spellings = self._spellings or Spellings(self._guides.vocab, facts.readable)
        started = {
            read.id: Guided(job, read, self._spellings)
            for job in jobs
            for read in job.reads
            if type(read.op) is Generate and read.op.grammar
        }
        self.drop(started)
        self._guided |= started
        for guided in started.values():
            self._guides.advance(guided)

    def add(self, jobs: Iterable[Job]) -> None:
        """Add jobs. A read whose id is open already leaves its earlier job."""
        for job in jobs:
            job.serial = next(self._serials)
            job.first_serial = job.first_serial or job.serial
            self._jobs[job] = None
            for read in job.reads:
                self._open[read.id] = job, read

    def add_running(self, jobs: Iterable[Job]) -> None:
        """Open the reads of jobs that need no step, since a running one reads their rows."""
        self._open.update({read.id: (job, read) for job in jobs for read in job.reads})

    def answered(self, callers: Iterable[int]) -> None:
        """Take note that these callers have got answers that needed no job."""
        self._order.answered(callers)

    def drop(self, read_ids: Collection[int]) -> list[int]:
        """Close these reads, and return the ids of those that were open.

        Their jobs are shortened or removed, so that nothing is computed for them alone.
        """
        closed = {i: self._open.pop(i)[0] for i in read_ids if i in self._open}
        for job in self._jobs.keys() & closed.values():
            job.reads = [r for r in job.reads if r.id in self._open and r.end > job.first]
            first = max(job.first, min((read.position for read in job.reads), default=job.length))
            if first >= job.length:
                del self._jobs[job]
                continue
            job.tokens = job.tokens.truncated(max(read.end for read in job.reads))
            job.first, job.cost = first, None
            job.favoured = any(type(read.op) is Warm for read in job.reads)
        guided = [i for i in read_ids if i in self._guided]
        for read_id in guided:
            self._guided.pop(read_id).is_dropped = True
        return [*closed, *(i for i in guided if i not in closed)]

    def fail(self, jobs: Collection[Job]) -> list[int]:
        """Close all the reads of these jobs, and return the ids of those that were open."""
        return self.drop([read.id for read in self._open_in(jobs)])

    def separate(self, job: Job, isolated: bool) -> None:
        """Start each open read of a job again, in a job of its own."""
        self._jobs.pop(job, None)
        for read in self._open_in([job]):
            if type(op := read.op) is not Generate:
                read.parts, read.filled = [], 0
            own = Job(job.tokens.truncated(read.end), job.adapter_id, read.position, [read])
            own.caller, own.isolated, own.steps = job.caller, isolated, op.steps
            own.favoured, own.first_serial, own.streak = (
                type(op) is Warm,
                job.first_serial,
                job.streak,
            )
            self.add([own])

    def after_nan(self, jobs: Collection[Job]) -> list[int]:
        """Retry the reads of jobs that gave NaN, each in an isolated job.

        The NaN may have come from another context's KV. If a job was isolated already, its reads
        are closed instead, and their ids are returned.
        """
        for job in jobs:
            if not job.isolated:
                self.separate(job, isolated=True)
        return self.fail(jobs)

    def in_fair_order(
        self,
        estimate_cost: Callable[[Job], int],
        budget: int = USUAL_STEP_TOKENS,
        stand_ins: Collection[Job] = (),
    ) -> list[Job]:
        """The jobs, in the order in which the next step should take them. Ask once for each step.

        `budget` is how many tokens a step holds. `stand_ins` are dummy jobs that are sorted in with
        the others, to keep the places of generations whose next token is not known yet.
        """
        if not self._jobs:
            self._order.rest()
            return list(stand_ins)
        for job in stand_ins:
            job.serial = next(self._serials)
        return self._order.arrange([*self._jobs, *stand_ins], estimate_cost, budget)

    def skip(self, pieces: Sequence[Piece]) -> None:
        """Record that these pieces need no step, since they were computed ahead as guesses."""
        work = self.work
        self.watch.note_finished(finished_by(pieces), work.tokens_evicted)
        for job, start, end, _ in pieces:
            work.tokens_reused += start
            job.first = job.done = end
            if end == job.tokens.length:
                del self._jobs[job]

    def advance(self, pieces: Sequence[Piece], evicted: int = 0, guesses: int = 0) -> StepCounts:
        """Record that a step computes these pieces. Any tokens that they skip count as reused.

        `evicted` is how many tokens have lost their KV state since the last step. Besides the
        pieces, the step computes one token for each of its `guesses`.
        """
        work, waiting = self.work, max(0, len(self._jobs) - len(pieces))
        before = work.tokens_evicted
        work.shortages += self.watch.note_step(pieces, before, before + evicted)
        computed, reused, contexts = guesses, 0, len(pieces) + guesses
        oldest = self._order.oldest
        for job, start, end, _ in pieces:
            if job is oldest:
                self._order.oldest_advances(start, end)
            computed += end - start
            if start > job.done:
                reused += start - job.done
            if end > job.done:
                job.done = end
            if end > job.first:
                job.first = end
            job.cost = job.tokens.length - end
            if job.cost <= 0:
                self._jobs.pop(job, None)
        self._order.count_tokens(computed)
        work.forward_steps += bool(contexts)
        work.guesses += guesses
        work.tokens_computed += computed
        work.tokens_reused += reused
        work.tokens_evicted += evicted
        if contexts:
            reused = work.tokens_reused - self._reused_by_last_step
            self._reused_by_last_step = work.tokens_reused
        return StepCounts(work.forward_steps, contexts, waiting, computed, reused, evicted)

    def masks(self, steps: Iterable[AnyStep]) -> dict[int, bytes]:
        """The masks of running steps' draws under grammars, by id.

        A mask that is not ready in time is empty. That step of its generation is then run again.
        """
        read_ids = [
            step.ids[i]
            for step in steps
            for i, op in enumerate(step.ops)
            if type(op) is GuidedStep
            and (step.offsets[i] + step.sizes[i]) * TOKEN_BYTES > len(op.forced)
        ]
        if not read_ids:
            return {}
        masks = dict.fromkeys(read_ids, bytes(-(-len(self._guides.vocab) // 8)))
        generations = [self._guided[i] for i in masks if i in self._guided]
        self._guides.make_masks(generations)
        for guided in generations:
            if (mask := guided.mask) is None or guided.is_late:
                guided.is_late = True
            else:
                masks[guided.read.id] = mask
        return masks

    def wait_for_grammars(self) -> None:
        """Wait a moment, if there is nothing to do until a grammar is ready."""
        if not self._jobs:
            self._guides.wait(_MOMENT)

    def clear_caches(self) -> None:
        """Forget the compiled grammars, and which contexts have been computed."""
        self._guides.forget()
        self.watch.clear()

    def collect(self, results: Iterable[Result] = ()) -> Answers[Answer]:
        """Take in the results of a step, earlier positions first, and return the finished queries.

        A generation that has not ended gets a new job for its next token. A query whose grammar
        has failed gets a `ValueError`. The errors in `results` are left to the engine.
        """
        ended: Answers[Answer] = Answers()
        callers = set()
        generating: list[tuple[Job, Read]] = []
        for step, jobs, answers in results:
            for query_id, job, size, value in zip(
                step.ids, jobs, step.sizes, answers.values, strict=True
            ):
                entry = self._open.get(query_id)
                if entry is None or entry[0] is not job or query_id in answers.errors:
                    continue
                read = entry[1]
                if type(read.op) is Generate:
                    read.parts.append(value)
                    generating.append(entry)
                    continue
                if size < (span := read.end - read.position):
                    read.parts.append(value)
                    read.filled += size
                    if read.filled < span:
                        continue
                    value = b"".join(read.parts)
                del self._open[query_id]
                if (guided := self._guided.get(query_id)) is None:
                    ended.ids.append(query_id)
                    ended.values.append(value)
                    callers.add(job.caller)
                elif guided.is_late or guided.take(floats(value)):
                    self._guides.advance(guided)
                else:
                    callers.add(job.caller)
                    self._end_guided(guided, ended)
        following, siblings = self._go_on(generating, ended, callers) if generating else ([], [])
        for guided in self._guides.take_ready():
            if guided.read.id not in self._guided:
                continue
            if guided.error is None and guided.step is not None and guided.step.span:
                guided.is_late = False
                siblings.append(guided.next_job())
            else:
                callers.add(guided.job.caller)
                self._end_guided(guided, ended)
        self._order.answered(callers)
        self.add(following + merge_jobs(siblings))
        return ended

    def _go_on(
        self, generating: list[tuple[Job, Read]], ended: Answers[Answer], callers: set[int]
    ) -> tuple[list[Job], list[Job]]:
        """End each generation, or make the job for the token that it has just drawn.

        Returns two lists of jobs. Those in the second come from shared jobs, and may need merging.
        """
        draws = floats(b"".join([read.parts[-1] for _, read in generating]))
        tokens = draws[::4].astype(int).tolist()
        contexts = [
            job.tokens if read.end == job.tokens.length else job.tokens.truncated(read.end)
            for job, read in generating
        ]
        following: tuple[list[Job], list[Job]] = [], []
        for (job, read), token, packed, context in zip(
            generating, tokens, pack_each(tokens), each_appended(contexts, tokens), strict=True
        ):
            op, parts, tail, at = read.op, read.parts, None, read.end
            assert type(op) is Generate
            # The search for bytes is quick, but may match across two ids.
            has_ended = token < 0 or (packed in op.stop_ids and op.is_stop_id(token))
            if op.stop_strings and not has_ended:
                tail = (op.tail if read.tail is None else read.tail) + self._guides.vocab[token]
                has_ended = any(map(tail.__contains__, op.stop_strings))
                tail = tail[-max(map(len, op.stop_strings)) :]
            if has_ended or len(parts) == op.max_tokens:
                del self._open[read.id]
                ended.ids.append(read.id)
                ended.values.append(b"".join(parts))
                callers.add(job.caller)
                continue
            reads = [Read(read.id, op, at, at + 1, read.mask, read.seed + 1, parts, tail)]
            new = Job(context, job.adapter_id, at, reads, job.caller, False, op.max_tokens)
            new.first_serial, new.streak = job.first_serial, job.streak
            following[len(job.reads) > 1].append(new)
        return following

    def _end_guided(self, guided: Guided, ended: Answers[Answer]) -> None:
        query_id = guided.read.id
        del self._guided[query_id]
        if guided.error is not None:
            ended.errors[query_id] = ValueError(guided.error)
            return
        self._guides.remember(guided)
        ended.ids.append(query_id)
        ended.values.append(guided.answer.tobytes())

    def _open_in(self, jobs: Collection[Job]) -> list[Read]:
        return [read for job, read in self._open.values() if job in jobs] if jobs else []
