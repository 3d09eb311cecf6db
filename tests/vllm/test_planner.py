"""The planner and its block tree, against a model of what the worker does with their steps."""

import itertools
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from genlm.backend.llm._batch import Answers
from genlm.backend.llm._reduce.ops import ROW, Generate
from genlm.backend.llm._schedule.backlog import Backlog
from genlm.backend.llm._schedule.jobs import Job, Piece
from genlm.backend.llm._schedule.steps import step_of
from genlm.backend.llm._tokens import unpack
from genlm.backend.llm.vllm._core.guess import Claim, Guess
from genlm.backend.llm.vllm._core.placement import Placement
from genlm.backend.llm.vllm._core.planner import Limits, Planner
from genlm.backend.llm.vllm._core.recurrent import RecurrentPlanner
from genlm.backend.llm.vllm._core.requests import Requests

from ..support.batches import job_of
from ..support.prefixes import forgetting_after, prefixes_of, python_calls, tokens_of

# For each group of layers, whether it is recurrent.
PLAIN, HYBRID, RECURRENT = [False], [True, False, True], [True]


class Machine:
    """A KV slot, or a state, holds its group, its adapter and the prefix that it is for."""

    def __init__(self, blocks=50, block_size=4, max_seqs=8, max_tokens=100, groups=PLAIN):
        self.size, self.groups = block_size, groups
        self.limits = Limits(max_seqs, max_tokens, adapters=1)
        ids = range(1, blocks + 1)
        self.planner = (
            RecurrentPlanner(ids, block_size, groups, self.limits)
            if any(groups)
            else Planner(ids, block_size, len(groups), self.limits)
        )
        self.backlog = Backlog()
        self.memory = {block: [None] * block_size for block in ids}
        self.requests, self.held = Requests(True), {}
        self.ids, self.answered = itertools.count(), set()

    def run(self, *jobs):
        """Jobs are (adapter, ids, first, ...). Returns each step's (tokens computed, copies)."""
        jobs = [
            Job(tokens_of(ids), adapter, first, [], *rest) for adapter, ids, first, *rest in jobs
        ]
        unread = {job: set(range(job.first, job.length)) for job in jobs}
        self.backlog.add(jobs)
        steps = []
        while self.backlog:
            assert len(steps) < 2 * sum(job.length for job in jobs), "no progress"
            pieces, copies = self.step()
            for job, start, end, _ in pieces:
                unread[job] -= set(range(start, end))
            steps.append((sum(p.end - p.start for p in pieces), len(copies)))
        assert not any(unread.values())
        return steps

    def step(self, guesses=None):
        """Every read that it completes draws token 1. Those that end go to `answered`.

        `guesses` has the token that each will turn out to be.
        """
        pieces, fresh, copies = self.planner.plan(self.backlog, list(guesses or ()))
        assert pieces or guesses is not None
        placed = {guess: token for guess, token in (guesses or {}).items() if guess.placement}
        jobs = [Job(g.tokens.appended(t), g.adapter_id, 0, []) for g, t in placed.items()]
        computed = pieces + [
            Piece(job, job.length - 1, job.length, guess.placement)
            for job, guess in zip(jobs, placed, strict=True)
        ]
        self.take_in(computed)
        self.execute([p._replace(kv=p.kv.tables()) for p in computed], fresh, copies)
        self.planner.resolve(list(placed), list(placed.values()))
        self.backlog.advance(pieces)
        step, jobs = step_of(pieces)
        answers = Answers(step.ids, [np.ones(4, np.float32).tobytes()] * len(jobs))
        self.answered.update(self.backlog.collect([(step, jobs, answers)]).ids)
        assert self.planner.lost_blocks() == 0
        for siblings in {
            id(b.parent): b.parent.children for b in self.planner._tree.blocks()
        }.values():
            for a, b in itertools.pairwise(siblings):
                assert a.tokens < b.tokens and not b.tokens.startswith(a.tokens)
        return pieces, copies

    def generate(self, prompts, length, adapter):
        """Add one batch, and return the ids of its queries."""
        op, caller = Generate(1, 0, 1, 0, None, length, b"", ()), next(self.ids)
        queries = {next(self.ids): ids for ids in prompts}
        self.backlog.add(job_of(ids, op, i, adapter, caller) for i, ids in queries.items())
        return set(queries)

    def extend(self, *contexts):
        return self.run(*[(0, ids, len(ids) - 1) for ids in contexts])

    def tokens_for(self, *contexts):
        return sum(computed for computed, _ in self.extend(*contexts))

    def take_in(self, pieces):
        """The runner holds each request's adapter, tokens, block tables and prompt length."""
        for request_id in self.requests.assign([piece.kv for piece in pieces], False):
            del self.held[request_id]
        for job, start, end, placement in pieces:
            ids, tables = unpack(job.tokens.slice(0, end)).tolist(), placement.tables()
            if placement.added:
                _, held_ids, held_tables, _ = self.held[placement.request_id]
                assert len(held_ids) == start
                held_ids.append(ids[-1])
                gained = () if placement.last is placement.parent.last else placement.gained()
                for table, blocks in zip(held_tables, gained, strict=False):
                    table += blocks
            else:
                assert placement.request_id not in self.held
                self.held[placement.request_id] = job.adapter_id, ids, [*map(list, tables)], end
            assert self.held[placement.request_id] == (
                job.adapter_id,
                ids,
                tables,
                end - placement.added,
            )
        assert len(self.held) == len(pieces)

    def execute(self, pieces, fresh, copies):
        assert len(pieces) <= self.limits.sequences
        assert sum(p.end - p.start for p in pieces) <= self.limits.tokens
        assert len({p.job.adapter_id for p in pieces} - {0}) <= self.limits.adapters
        written = [*fresh, *(target for _, target in copies)]
        assert len(set(written)) == len(written)
        assert not set(written) & {source for source, _ in copies}
        for block in fresh:
            self.memory[block] = [None] * self.size
        for source, target in copies:
            self.memory[target] = self.memory[source].copy()
        for job, start, end, tables in pieces:
            for group, table in enumerate(tables):
                if self.groups[group]:
                    (block,) = table
                    assert self.memory[block][0] == (
                        self.value(group, job, start) if start else None
                    )
                    self.memory[block][0] = self.value(group, job, end)
                else:
                    assert len(table) == -(-end // self.size)
        for piece in pieces:
            for position, block, value in self.slots(piece):
                if position >= piece.start:
                    block[position % self.size] = value
        for piece in pieces:
            for position, block, value in self.slots(piece):
                assert block[position % self.size] == value
        for a, b in itertools.permutations(pieces, 2):
            assert not (a.job.isolated and set(a.kv[0]) & set(b.kv[0]))

    def value(self, group, job, length):
        return group, job.adapter_id, unpack(job.tokens.packed())[:length].tolist()

    def slots(self, piece):
        for group, table in enumerate(piece.kv):
            for position in () if self.groups[group] else range(piece.end):
                block = self.memory[table[position // self.size]]
                yield position, block, self.value(group, piece.job, position + 1)


def guess_after(job, placement, claim):
    return Guess(job.adapter_id, job.tokens, placement, 0, claim, job=job)


# The ids share bytes, so that a match in the middle of a token would show.
TOKENS = st.lists(st.sampled_from([1, 257, 65537]), max_size=14)
MOVES = st.tuples(
    st.integers(0, 50), st.integers(0, 12), TOKENS, st.integers(0, 2), st.integers(0, 9)
)


@pytest.fixture(scope="module", autouse=True)
def short_prefixes():
    """So that short contexts have anchors, some inside a block and some at its edge."""
    with prefixes_of(6), forgetting_after(20):
        yield


@pytest.mark.parametrize("groups", [PLAIN, [False, False], HYBRID, RECURRENT])
@settings(max_examples=150)
@given(
    batches=st.lists(st.lists(MOVES, min_size=1, max_size=7), min_size=2, max_size=8),
    blocks=st.integers(1, 14),
    block_size=st.sampled_from([1, 4, 12]),
    max_seqs=st.integers(1, 6),
    max_tokens=st.sampled_from([1, 3, 7, 100]),
)
@pytest.mark.slow
def test_every_token_sees_its_own_prefix(groups, batches, blocks, block_size, max_seqs, max_tokens):
    """The pool is only just large enough for the longest context."""
    attention, states = groups.count(False), groups.count(True)
    pool = blocks * attention + (2 * states + attention if states else 0)
    machine, known = Machine(pool, block_size, max_seqs, max_tokens, groups), [[1]]
    for batch in batches:
        jobs = []
        for parent, cut, tail, adapter, inner in batch:
            base = known[-1 - parent % len(known)]
            ids = (base[: max(1, len(base) - max(0, cut - 6))] + tail)[: blocks * block_size]
            known.append(ids)
            first = max(0, len(ids) - 1 - max(0, inner - 5) ** 2)
            jobs.append((adapter, ids, first, parent % 2, parent == 7))
        machine.run(*jobs)
        if batch[0][0] == 9:
            machine.planner.discard(Job(tokens_of(known[-1]), jobs[-1][0], 0, []))


@pytest.mark.parametrize("groups", [PLAIN, [False, False], HYBRID, RECURRENT])
@pytest.mark.parametrize("block_size", [1, 3, 8])
@pytest.mark.parametrize("blocks", [8, 24, 400])
def test_guesses_see_their_own_prefix_and_spoil_no_other(groups, block_size, blocks):
    """They fork, repeat each other, and are adopted late, after evictions, or never."""
    rng, attention, states = random.Random(blocks), groups.count(False), groups.count(True)
    machine = Machine(blocks * attention + 6 * states, block_size, 6, 12, groups)
    planner, longest = machine.planner, min(blocks * block_size - 1, 20)
    known, sources, open_guesses, adopted = [[1]], [], [], 0
    for _ in range(300):
        for guess in [guess for guess in open_guesses if rng.random() < 0.6]:
            open_guesses.remove(guess)
            known.append(unpack(guess.key[1].packed()).tolist())
            if rng.random() < 0.2:
                planner.abandon([guess])
                continue
            planner.adopt([guess])
            if placement := guess.placement:
                sources.append((Job(guess.key[1], guess.adapter_id, 0, []), placement))
                adopted += 1
        for _ in range(0 if machine.backlog else rng.choice([0, 0, 1, 3])):
            ids = rng.choice(known[-6:])
            ids = [*ids[: rng.choice([2, longest - 3, longest - 3])], *[rng.choice([1, 257])] * 2]
            ids = ids[: len(ids) - rng.randint(0, 2)]
            machine.backlog.add([Job(tokens_of(ids), rng.choice([0, 0, 1]), len(ids) - 1, [])])
        guesses = {
            guess_after(job, placement, rng.choice(list(Claim))): rng.choice([1, 257])
            for job, placement in rng.choices(sources[-5:], k=4 * bool(sources))
            if job.length < longest
        }
        pieces, _ = machine.step(guesses)
        sources += [(job, placement) for job, _, end, placement in pieces if end == job.length]
        open_guesses += [guess for guess in guesses if guess.placement]
    assert adopted > 30


@pytest.mark.parametrize("groups", [PLAIN, HYBRID])
def test_a_hoped_for_guess_costs_other_contexts_nothing(groups):
    def tokens_computed(claim):
        machine = Machine(12 + 12 * any(groups), groups=groups)
        contexts, total = [[n] for n in range(3)], 0
        for step in range(6):
            machine.backlog.add([Job(tokens_of(ids), 0, len(ids) - 1, []) for ids in contexts])
            pieces, _ = machine.step()
            total += sum(piece.end - piece.start for piece in pieces)
            if claim is not None:
                machine.step({guess_after(p.job, p.kv, claim): 99 for p in pieces})
            contexts = [[*ids, step] for ids in contexts]
        return total, machine.tokens_for(*[[*ids[:4], 7] for ids in contexts])

    assert tokens_computed(Claim.HOPED) == tokens_computed(None)


def test_only_a_likely_guess_evicts_and_only_a_due_one_takes_a_jobs_seat():
    for claim in Claim:
        machine = Machine(blocks=2)
        machine.extend([2])
        machine.backlog.add([Job(tokens_of([1] * 4), 0, 3, [])])
        (piece,), _ = machine.step()
        machine.step({(guess := guess_after(piece.job, piece.kv, claim)): 1})
        assert (guess.placement is not None) == (claim >= Claim.LIKELY)

        machine = Machine(max_seqs=1)
        machine.backlog.add([Job(tokens_of([1]), 0, 0, [])])
        (piece,), _ = machine.step()
        machine.backlog.add([Job(tokens_of([2] * 30), 0, 29, [], steps=99)])
        pieces, _ = machine.step({(guess := guess_after(piece.job, piece.kv, claim)): 1})
        assert (guess.placement is not None) == (not pieces) == (claim is Claim.DUE)


@pytest.mark.parametrize("groups", [PLAIN, HYBRID, RECURRENT])
@given(st.lists(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 2)), min_size=1, max_size=8)))
def test_with_room_an_extension_computes_one_token(groups, generations):
    machine, known = Machine(blocks=2000, groups=groups), [[5, 5]]
    machine.extend(*known)
    for generation in generations:
        children = [[*known[-1 - parent % len(known)], token] for parent, token in generation]
        assert [computed for computed, _ in machine.extend(*children)] == [len(children)]
        known += children


@pytest.mark.parametrize("groups", [PLAIN, [False, False], HYBRID, RECURRENT])
def test_extensions_go_on_in_their_requests(groups):
    machine = Machine(200, groups=groups)
    machine.extend([1], [2])
    for length in range(2, 11):
        before = set(machine.held)
        machine.extend([2] * length, [1] * length)
        assert machine.held.keys() == before


@pytest.mark.parametrize("groups", [PLAIN, HYBRID, RECURRENT])
def test_the_calls_in_a_step_do_not_grow_with_length(groups):
    def calls_per_step(length):
        """Over forks, the edges of blocks and the end of a prefix."""
        machine, rng = Machine(9000, 16, 8, 1 << 20, groups), random.Random(0)
        contexts, counts = [tokens_of([1] * length)] * 8, []

        def step():
            pieces, _, _ = machine.planner.plan(machine.backlog)
            machine.requests.assign([piece.kv for piece in pieces], False)
            for piece in pieces:
                assert piece.kv.added or piece.kv.tables()
            machine.backlog.advance(pieces)

        for n in range(140):
            contexts = rng.choices(contexts, k=8) if n % 5 == 4 else contexts
            contexts = [c.appended(i) for i, c in enumerate(contexts)]
            machine.backlog.add([Job(c, 0, c.length - 1, []) for c in contexts])
            counts.append(0)
            while machine.backlog:
                counts[-1] += python_calls(step)
        return counts[5:]

    with prefixes_of(128), forgetting_after(10_000):
        assert calls_per_step(300) == calls_per_step(300 + 128 * 60)


@pytest.mark.parametrize(
    ("may_go_on", "has_rows", "order", "added"),
    [(True, 1, [1, 2], 1), (True, 0, [2, 1], 1), (True, 1, [2, 1], 0), (False, 1, [1, 2], 0)],
)
def test_requests_go_on_only_where_whole_rows_stay_in_order(may_go_on, has_rows, order, added):
    requests, places = Requests(may_go_on), {}
    for ids in [1, 2], order:
        places = {i: Placement(RECURRENT, None, None, (i,), places.get(i)) for i in ids}
        requests.assign(list(places.values()), has_rows)
    assert [placement.added for placement in places.values()] == [added] * 2


@pytest.mark.parametrize("groups", [HYBRID, RECURRENT])
def test_recurrent_layers_compute_each_shared_stretch_of_a_cold_batch_once(groups):
    machine, prompt = Machine(200, 64, max_tokens=64, groups=groups), list(range(200))
    questions = [[*prompt, *[n] * 20] for n in (1, 2)]
    answers = [[*question, *[n] * 5] for question in questions for n in (3, 4, 5)]
    assert machine.tokens_for(*answers) == 200 + 2 * 20 + 6 * 5


@pytest.mark.parametrize("groups", [HYBRID, RECURRENT])
def test_scores_and_backtracks_resume_from_a_nearby_snapshot(groups):
    machine, context = Machine(200, 544, max_tokens=2048, groups=groups), list(range(900))
    machine.extend(context)
    scores = [(0, context + [n] * 9, 899) for n in range(8)]
    assert machine.run(*scores)[0][0] == 80
    assert [machine.tokens_for(context[:n]) for n in (897, 897, 450, 450)] == [62, 1, 63, 1]


CRAMPED = pytest.mark.parametrize(
    "room",
    [{"max_seqs": 1}, {"max_seqs": 4}, {"max_tokens": 8}, {"blocks": 16}, {"max_seqs": 99}],
    ids=["one seat", "seats", "tokens", "KV", "adapter slots alone"],
)


@CRAMPED
@pytest.mark.parametrize("groups", [PLAIN, HYBRID])
@pytest.mark.parametrize("length", [1, 12, 30], ids=["a batch", "short rollouts", "long rollouts"])
@pytest.mark.parametrize("adapter", [1, 2])
def test_a_short_call_is_in_one_of_the_next_two_steps(room, groups, length, adapter):
    machine = Machine(**{"blocks": 400, "groups": groups} | room)
    if length == 1:
        machine.generate([[n] for n in range(1000)], length, adapter=1)
    for n in range(16 if length > 1 else 0):
        machine.generate([[n]], length, adapter=1)
    machine.step()
    for n in range(100, 104):
        short = machine.generate([[n] * 7], 1, adapter)
        machine.step()
        if not short <= machine.answered:
            machine.step()
        assert short <= machine.answered


@CRAMPED
@pytest.mark.parametrize("groups", [PLAIN, HYBRID])
def test_the_oldest_job_ends_though_short_calls_keep_taking_its_room(room, groups):
    machine = Machine(**{"blocks": 400, "groups": groups, "max_tokens": 16} | room)
    oldest = machine.generate([[0] * 42], 2, adapter=1)
    for step in range(40):
        machine.step()
        machine.generate([[step + 1, n] for n in range(20)], 1, adapter=2)
    assert oldest <= machine.answered


def test_an_oldest_job_that_needs_all_the_kv_is_not_evicted_for_ever():
    machine = Machine(blocks=16, max_seqs=99, max_tokens=8)
    oldest = machine.generate([[0] * 64], 1, adapter=0)
    for step in range(60):
        machine.step()
        machine.generate([[100 + 8 * step + n] for n in range(8)], 1, adapter=0)
    assert oldest <= machine.answered


@pytest.mark.parametrize("seed", range(8))
def test_no_piece_ends_inside_a_two_way_image(seed):
    """Contexts fill the pool, and part from each other where an image starts."""
    rng, images = random.Random(seed), [range(100, 106), range(106, 113), range(120, 129)]
    machine = Machine(blocks=6, max_tokens=rng.choice([9, 12, 30]))
    machine.planner.two_way.ids, execute = images, machine.execute

    def check(pieces, *others):
        for job, _, end, _ in pieces:
            (last,) = unpack(job.tokens.slice(end - 1, end))
            assert not any(last in image[:-1] for image in images)
        execute(pieces, *others)

    def context():
        ids = []
        while len(ids + (part := list(rng.choice([*images, [1], [1, 2, 3]])))) <= 24:
            ids += part
        return ids

    machine.execute = check
    for _ in range(30):
        machine.extend(*[context() for _ in range(rng.randint(1, 4))])


def test_a_two_way_image_gets_the_block_that_it_would_have_forked_from():
    machine = Machine(blocks=2)
    machine.planner.two_way.ids = [range(100, 107)]
    machine.extend([1, 2])
    machine.backlog.add([job_of([1, *range(100, 107)], ROW, 0)])
    assert any(machine.step({})[0] for _ in range(2)) and not machine.backlog


def test_a_discarded_sequence_is_recomputed_and_others_are_not():
    machine, bad, other = Machine(groups=HYBRID), [1] * 6, [2] * 6
    machine.extend(bad, other)
    machine.planner.discard(Job(tokens_of(bad), 0, 0, []))
    assert (machine.tokens_for([*bad, 3]), machine.tokens_for([*other, 3])) == (7, 1)


def test_a_fork_advances_when_there_is_no_room_to_copy():
    machine = Machine(blocks=1, max_tokens=1)
    machine.extend([1, 2, 3])
    assert machine.extend([1, 2, 4]) == [(1, 0)] * 3


def test_a_cut_piece_whose_closest_block_was_evicted_keeps_the_tree_in_order():
    machine = Machine(blocks=2, max_tokens=2)
    machine.extend([1, 2, 0]), machine.extend([1, 2, 3, 9])
    jobs = [job_of([1, 2, 0], ROW, 1), job_of([1, 2, 3, 4], ROW, 2)]
    machine.backlog.add(jobs)
    machine.step()
    machine.backlog.drop([1, 2])
    for ids in [1], [1, 7], [5], [1, 2, 0]:
        assert machine.tokens_for(ids) <= len(ids)


def test_only_forks_are_copied():
    machine = Machine()
    machine.extend([1, 2])
    assert machine.extend([1, 2, 3]) == [(1, 0)]
    assert machine.extend([1, 2, 3, 4], [1, 2, 3, 5], [1, 2, 3, 6]) == [(3, 2)]
    assert machine.extend([1, 2, 3, 4, 7], [1, 2, 3, 4, 8]) == [(2, 0)]  # at a block's edge
    assert machine.extend([1, 2]) == [(1, 0)]


def test_a_fork_waits_for_its_source_only_when_that_saves_work():
    long, short = list(range(12)), [20, 21]
    assert Machine(block_size=16).extend([*long, 1], [*long, 2]) == [(13, 0), (1, 1)]
    assert Machine(block_size=16).extend([*short, 1], [*short, 2]) == [(6, 0)]


def test_the_least_recently_used_goes_first():
    machine = Machine(blocks=3)
    machine.extend([1, 1]), machine.extend([2, 2]), machine.extend([3, 3])
    machine.extend([1, 1, 1]), machine.extend([4, 4])
    assert machine.extend([1, 1, 1, 1], [3, 3, 3]) == [(2, 0)]
    assert machine.extend([2, 2, 2]) == [(3, 0)]
    machine.planner.clear()
    assert machine.extend([2, 2, 2]) == [(3, 0)]


def test_the_audit_notices_a_lost_block():
    machine = Machine()
    machine.extend([1, 2, 3, 4, 5])
    machine.planner._pool._idle.popitem(last=False)
    assert machine.planner.lost_blocks() == 1
