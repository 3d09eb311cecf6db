"""An engine's unfinished jobs: the order to serve them in, and their answers so far."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import msgspec
import numpy as np

from .._grammars.vocabulary import TokenizerFacts
from .._reduce.ops import Answer, AnyOp, Draw, Generate
from .._reduce.reduce import Part
from .grammars.guided import Guided
from .grammars.guides import Guides
from .grammars.stops import Spellings
from .jobs import Job, Piece, Progress, Read, merge_jobs
from .order import FairOrder
from .work import ShortageWatch, StepCounts, Work

USUAL_STEP_TOKENS = 512
_MOMENT = 0.002  # seconds

Ended = tuple[int, Answer | ValueError]  # a read's id, and its answer or why its grammar failed


class _Open(msgspec.Struct, gc=False):
    """A read that has not had its whole answer."""

    job: Job
    read: Read
    earlier: list[Answer]  # for a generation, the answers of its earlier steps
    values: Answer | None = None  # of an answer that comes in several parts
    filled: int = 0

    @property
    def steps(self) -> int:
        return len(self.earlier) + self.read.op.steps

    def gather(self, part: Part) -> Answer | None:
        """Add one of several parts, and return the answer if it is now whole."""
        if self.values is None:
            self.values = np.empty(part.size, np.float32)
        self.values[part.offset : part.offset + len(part.values)] = part.values
        self.filled += len(part.values)
        return self.values if self.filled >= part.size else None

    def next_job(self, token: int, op: AnyOp) -> Job:
        """The job for a generation's next token."""
        job, position = self.job, self.read.position + 1
        return Job(
            job.tokens.truncated(position).appended(token),
            job.adapter_id,
            position,
            [msgspec.structs.replace(self.read, position=position, op=op)],
            job.caller,
            steps=self.steps,
            progress=job.progress,
        )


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
        self._open: dict[int, _Open] = {}  # by read id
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
        return [*itertools.takewhile(lambda job: job.serial > serial, reversed(self._jobs))][::-1]

    def goes_on(self, read: Read) -> bool | None:
        """Whether the engine itself goes on from the token that a running read is about to give.

        False if that is up to the caller. None if no step of one token is likely to follow.
        """
        if read.id not in self._open:
            return None
        if type(op := read.op) is Generate:
            return op.max_tokens > 1
        if type(op) is Draw:
            return False
        guided = self._guided.get(read.id)
        return None if guided is None else guided.goes_on

    def set_vocabulary(self, vocab: Sequence[bytes], facts: TokenizerFacts | None) -> None:
        """Stop strings need `vocab`, and grammars need both. What is empty or None stays."""
        self._guides.vocab = vocab or self._guides.vocab
        self._guides.facts = facts or self._guides.facts

    def submit(self, jobs: Sequence[Job]) -> None:
        """Add a caller's jobs. Call `collect` before the next step."""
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
        """Add jobs. A read whose id is open already starts afresh in its new job."""
        for job in jobs:
            job.serial = next(self._serials)
            job.progress = Progress(job.progress.age or job.serial, job.progress.streak)
            self._jobs[job] = None
            for read in job.reads:
                before = self._open.get(read.id)
                self._open[read.id] = _Open(job, read, before.earlier if before else [])

    def drop(self, read_ids: Collection[int]) -> list[int]:
        """Close these reads, and return the ids of those that were open.

        Their jobs are shortened or removed, so that nothing is computed for them alone.
        """
        closed = {i: self._open.pop(i).job for i in read_ids if i in self._open}
        for job in self._jobs.keys() & closed.values():
            job.reads = [r for r in job.reads if r.id in self._open and r.end > job.first]
            first = max(job.first, min((read.position for read in job.reads), default=job.length))
            if first >= job.length:
                del self._jobs[job]
                continue
            job.tokens = job.tokens.truncated(max(read.end for read in job.reads))
            job.first, job.progress.cost = first, None
        guided = [i for i in read_ids if i in self._guided]
        for read_id in guided:
            self._guided.pop(read_id).is_dropped = True
        return [*closed, *(i for i in guided if i not in closed)]

    def fail(self, jobs: Collection[Job]) -> list[int]:
        """Close all the reads of these jobs, and return the ids of those that were open."""
        return self.drop([entry.read.id for entry in self._open_in(jobs)])

    def separate(self, job: Job, isolated: bool) -> None:
        """Start each open read of a job again, in a job of its own."""
        self._jobs.pop(job, None)
        self.add(
            Job(
                job.tokens.truncated(e.read.end),
                job.adapter_id,
                e.read.position,
                [e.read],
                job.caller,
                isolated,
                e.steps,
                progress=job.progress,
            )
            for e in self._open_in([job])
        )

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

        A job that costs more than `budget`, the tokens of a step, is not short. `stand_ins` are
        sorted in among them, to keep the places of generations whose next token is not known yet.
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
        self.watch.note_finished(pieces, work.tokens_evicted)
        for job, start, end, _ in pieces:
            work.tokens_reused += start
            job.first = job.progress.done = end
            if end == job.tokens.length:
                del self._jobs[job]

    def advance(self, pieces: Sequence[Piece], evicted: int = 0, guesses: int = 0) -> StepCounts:
        """Record that a step computes these pieces. Any tokens that they skip count as reused.

        `evicted` is how many tokens have lost their KV state since the last step. Besides the
        pieces, the step computes one token for each of its `guesses`.
        """
        work, waiting = self.work, max(0, len(self._jobs) - len(pieces))
        before = work.tokens_evicted
        work.shortages += self.watch.is_short(pieces, before, before + evicted)
        computed, reused, contexts = guesses, 0, len(pieces) + guesses
        oldest = self._order.oldest
        for job, start, end, _ in pieces:
            progress = job.progress
            if job is oldest:
                self._order.oldest_advances(start, end)
            computed += end - start
            if start > progress.done:
                reused += start - progress.done
            if end > progress.done:
                progress.done = end
            if end > job.first:
                job.first = end
            progress.cost = job.tokens.length - end
            if progress.cost <= 0:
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

    def masks(self, read_ids: Iterable[int]) -> dict[int, bytes]:
        """The masks of a running step's draws under grammars, by read id.

        A mask that is not ready in time is empty. That step of its generation is then run again.
        """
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

    def collect(self, parts: Iterable[Part] = ()) -> list[Ended]:
        """Take in a step's parts, and return the read id and answer of each read that is finished.

        A generation that has not ended gets a new job for its next token. Answers share no memory
        with `parts`.
        """
        answers: list[Ended] = []
        following: list[Job] = []
        siblings: list[Job] = []  # these may be equal: they follow from one job, or from a grammar
        callers = set()
        for part in parts:
            entry = self._open.get(part.read_id)
            if entry is None or entry.job.serial != part.serial:
                continue
            values = part.values.copy() if len(part.values) == part.size else entry.gather(part)
            if values is None:
                continue
            if (guided := self._guided.get(part.read_id)) is not None:
                del self._open[part.read_id]
                if guided.is_late or guided.take(values):
                    self._guides.advance(guided)
                else:
                    callers.add(entry.job.caller)
                    answers.append(self._end_guided(guided))
                continue
            if (step := entry.read.op.follow(values, self._guides.vocab)) is not None:
                (siblings if len(entry.job.reads) > 1 else following).append(entry.next_job(*step))
                entry.earlier.append(values)
                continue
            del self._open[part.read_id]
            callers.add(entry.job.caller)
            whole = np.concatenate([*entry.earlier, values]) if entry.earlier else values
            answers.append((part.read_id, whole))
        for guided in self._guides.take_ready():
            if guided.read.id not in self._guided:
                continue
            if guided.error is None and guided.step is not None and guided.step.span:
                guided.is_late = False
                siblings.append(guided.next_job())
            else:
                callers.add(guided.job.caller)
                answers.append(self._end_guided(guided))
        self._order.answered(callers)
        self.add(following + merge_jobs(siblings))
        return answers

    def _end_guided(self, guided: Guided) -> Ended:
        read_id = guided.read.id
        del self._guided[read_id]
        if guided.error is not None:
            return read_id, ValueError(guided.error)
        self._guides.remember(guided)
        return read_id, guided.answer

    def _open_in(self, jobs: Collection[Job]) -> list[_Open]:
        return [entry for entry in self._open.values() if entry.job in jobs] if jobs else []
